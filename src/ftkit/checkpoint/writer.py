"""Writing a checkpoint: a quick copy to host memory, then the slow part, which any one thread may do."""

import dataclasses
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch import Tensor, nn

from ftkit.adapters.peft_format import to_peft
from ftkit.checkpoint import folders
from ftkit.checkpoint.adapter_files import write_adapter
from ftkit.checkpoint.sharded_files import Shard, ShardReader, write_shards
from ftkit.checkpoint.stored import METRICS_FILE, file_checksum, is_whole, prune
from ftkit.config.manifest import MANIFEST_FILE, Manifest, checkpoint_name, manifest_text
from ftkit.errors import UserError
from ftkit.parallel.shard_optimizer import ShardOptimizer


@dataclass(frozen=True)
class Snapshot:
    manifest: Manifest
    metrics: list[str]
    weights: dict[str, Shard]
    optimizer: dict[str, Shard]
    objective: dict[str, Shard] = dataclasses.field(default_factory=dict)


@torch.no_grad()
def take_snapshot(
    manifest: Manifest,
    metrics: list[str],
    parameters: Mapping[str, nn.Parameter],
    optimizer: ShardOptimizer,
    objective: Mapping[str, Tensor] | None = None,
) -> Snapshot:
    """Copies of this rank's shards, with no collective. A forward or backward pass may be running meanwhile."""
    devices = set()

    def on_host(tensor: Tensor) -> Tensor:
        devices.add(tensor.device)
        return tensor.to("cpu", copy=True, non_blocking=True, memory_format=torch.contiguous_format)

    weights, learned = {}, {}
    for name, parameter in parameters.items():
        place = Shard.of(parameter)
        weights[name] = place._replace(values=on_host(place.values))
        for kind, value in optimizer.state_of(parameter).items():
            shard = place if value.ndim else Shard.of(value)  # a count of steps is no shard of the parameter
            learned[f"{name}.{kind}"] = shard._replace(values=on_host(value))
    memory = {name: Shard.of(each) for name, each in (objective or {}).items()}
    memory = {name: shard._replace(values=on_host(shard.values)) for name, shard in memory.items()}
    for device in devices - {torch.device("cpu")}:
        torch.accelerator.current_stream(device).synchronize()
    return Snapshot(manifest, list(metrics), weights, learned, memory)


@dataclass(frozen=True)
class Writer:
    run: Path
    model: nn.Module
    adapter_files: Mapping[str, bytes]  # all of an adapter folder but its weights; only rank 0 needs them
    keep_last: int | None
    group: Any  # a gloo group that nothing else uses

    def write(self, snapshot: Snapshot) -> Path:
        """Every rank must call it. All return when the checkpoint is whole, or all raise."""
        target = self.run / "checkpoints" / checkpoint_name(snapshot.manifest.progress.step)
        aside = folders.aside(target)
        try:
            self._on_rank_0(lambda: aside.mkdir(parents=True))
            write_shards(aside / "weights", snapshot.weights, self.group)
            for name, shards in (("optimizer", snapshot.optimizer), ("objective", snapshot.objective)):
                if shards:
                    write_shards(aside / name, shards, self.group)
            self._on_rank_0(lambda: self._complete(snapshot, target))
        except (OSError, SafetensorError) as error:
            if dist.get_rank(self.group) == 0:
                shutil.rmtree(aside, ignore_errors=True)
            raise UserError(
                f"Cannot write the checkpoint {target}: {error}. The earlier checkpoints are whole. "
                f"Mend the folder or free some space, then continue with output_dir={self.run} resume=auto."
            ) from error
        return target

    def _on_rank_0(self, action: Callable[[], None]) -> None:
        fault: list[Exception | None] = [None]
        if dist.get_rank(self.group) == 0:
            try:
                action()
            except (OSError, SafetensorError) as error:
                fault[0] = OSError(str(error))
            except UserError as error:
                fault[0] = error
        dist.broadcast_object_list(fault, src=0, group=self.group)
        if fault[0] is not None:
            raise fault[0]

    def _complete(self, snapshot: Snapshot, target: Path) -> None:
        aside, progress = folders.aside(target), snapshot.manifest.progress
        whole = {name: each.values.new_empty(each.whole_shape) for name, each in snapshot.weights.items()}
        ShardReader(aside / "weights").read_into({name: Shard.of(tensor) for name, tensor in whole.items()})
        shutil.rmtree(aside / "weights")
        write_adapter(aside / "adapter", to_peft(self.model, whole), self.adapter_files)
        (aside / METRICS_FILE).write_text("".join(snapshot.metrics))
        is_best = progress.best_step == progress.step
        if progress.best_step and (best := aside / "adapter" if is_best else self.run / "best").is_dir():
            folders.copy(best, aside / "best")

        files = sorted(each for each in aside.rglob("*") if each.is_file())
        checksums = {each.relative_to(aside).as_posix(): file_checksum(each) for each in files}
        (aside / MANIFEST_FILE).write_text(manifest_text(dataclasses.replace(snapshot.manifest, files=checksums)))
        if target.exists() and not is_whole(target):
            folders.set_aside(target, "damaged")
        folders.commit(target)
        if is_best:
            folders.publish(target / "best", self.run / "best")
        if self.keep_last is not None:
            prune(self.run, progress.step, self.keep_last)
