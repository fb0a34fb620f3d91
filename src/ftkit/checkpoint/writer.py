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
from ftkit.parallel.trainable import Trainable
from ftkit.runtime.job_progress import record_progress
from ftkit.runtime.messages import all_gather_values


@dataclass(frozen=True)
class Snapshot:
    """One rank's share of a checkpoint, in host memory."""

    manifest: Manifest
    metrics: list[str]
    weights: dict[str, Shard]
    optimizer: dict[str, Shard]
    objective: dict[str, Shard] = dataclasses.field(default_factory=dict)


@torch.no_grad()
def take_snapshot(
    manifest: Manifest,
    metrics: list[str],
    trainable: Trainable,
    objective: Mapping[str, Tensor] | None = None,
) -> Snapshot:
    """Copy this rank's share of the state to the host, with no collective. A step may be running meanwhile."""
    devices = set()

    def on_host(tensor: Tensor) -> Tensor:
        devices.add(tensor.device)
        return tensor.to("cpu", copy=True, non_blocking=True, memory_format=torch.contiguous_format)

    weights, learned = {}, {}
    for name, parameter in trainable.parameters.items():
        place, rows = Shard.of(parameter), trainable.own_rows(name)
        weights[name] = place.rows(rows, on_host(place.rows(rows).values))
        optimizer = trainable.optimizer_of(name)
        first = optimizer.rows[name].start
        for kind, value in optimizer.state_of(name).items() if optimizer.has_state(name) else ():
            if kind == "step":
                learned[f"{name}.{kind}"] = Shard.of(on_host(value))
            else:
                learned[f"{name}.{kind}"] = place.rows(rows, on_host(value[rows.start - first : rows.stop - first]))
    memory = {name: Shard.of(each) for name, each in (objective or {}).items()}
    memory = {name: shard._replace(values=on_host(shard.values)) for name, shard in memory.items()}
    for device in devices - {torch.device("cpu")}:
        torch.accelerator.current_stream(device).synchronize()
    return Snapshot(manifest, list(metrics), weights, learned, memory)


@dataclass(frozen=True)
class Writer:
    """Writes snapshots as checkpoints, together with the other ranks."""

    run: Path
    model: nn.Module
    adapter_files: Mapping[str, bytes]  # all of an adapter folder but its weights; only rank 0 needs them
    keep_last: int | None
    group: Any  # a gloo group that nothing else uses
    check_owned: Callable[[], None]  # raises once the path `run` leads to another run's folder

    def write(self, snapshot: Snapshot) -> Path:
        """Write a checkpoint, and return its folder.

        Every rank must call it. All return when the checkpoint is whole, or all raise.
        """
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
                self.check_owned()
                shutil.rmtree(aside, ignore_errors=True)
            raise UserError(
                f"Cannot write the checkpoint {target}: {error}. The earlier checkpoints are whole. "
                f"Mend the folder or free some space, then continue with output_dir={self.run} resume=auto."
            ) from error
        progress = snapshot.manifest.progress
        record_progress(f"train {self.run}", progress.step + progress.validated_step)
        return target

    def _on_rank_0(self, action: Callable[[], None]) -> None:
        """Run `action` on rank 0, and raise its error on every rank."""
        fault = None
        if dist.get_rank(self.group) == 0:
            try:
                self.check_owned()
                action()
            except (OSError, SafetensorError, UserError) as error:
                fault = (isinstance(error, UserError), str(error))
        if (fault := all_gather_values(fault, self.group)[0]) is not None:
            is_user_error, message = fault
            raise UserError(message) if is_user_error else OSError(message)

    def _complete(self, snapshot: Snapshot, target: Path) -> None:
        """On rank 0, turn the weights' shards into an adapter, add the manifest, and give the folder its name."""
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
        self.check_owned()
        if target.exists() and not is_whole(target):
            folders.set_aside(target, "damaged")
        folders.commit(target)
        self.check_owned()  # syncing takes a while, and what follows replaces and deletes
        if is_best:
            folders.publish(target / "best", self.run / "best")
        if self.keep_last is not None:
            prune(self.run, progress.step, self.keep_last)
