"""A run's folder, apart from its checkpoints. Rank 0 writes it."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ftkit.checkpoint import folders
from ftkit.checkpoint.adapter_files import WEIGHTS_FILE
from ftkit.checkpoint.stored import METRICS_FILE, Checkpoint, file_checksum, is_whole
from ftkit.config.compose import to_yaml
from ftkit.config.manifest import checkpoints_in
from ftkit.config.schema import Config
from ftkit.errors import UserError
from ftkit.plan.plan import Plan
from ftkit.runtime import log
from ftkit.runtime.device import GIB


@dataclass(frozen=True)
class Output:
    folder: Path
    writes: bool
    metrics: list[str] = field(default_factory=list)  # the lines of the file, which each checkpoint carries

    def begin(self, config: Config, plan: Plan, checkpoint: Checkpoint | None) -> None:
        """Only from here on does the folder change, so a start that fails can be repeated as it was typed."""
        if not self.writes:
            return
        step = checkpoint.manifest.progress.step if checkpoint else 0
        choices = {key: {"value": value, "reason": reason} for key, value, reason in plan.choices}
        summary = {"parallel": dataclasses.asdict(plan.layout), "estimated_memory_gib": round(plan.memory / GIB, 2)}
        with self.writing():
            if step < plan.steps or not (self.folder / "config.yaml").exists():
                self._replace("plan.json", json.dumps(choices | summary, indent=2) + "\n")
                # Without these two, the file repeats the run in a new folder.
                self._replace("config.yaml", to_yaml(dataclasses.replace(config, output_dir=None, resume=None)))
            self._go_back_to(checkpoint, step)

    def _go_back_to(self, checkpoint: Checkpoint | None, step: int) -> None:
        later = [each for number, each in checkpoints_in(self.folder).items() if number > step and is_whole(each)]
        if (adapter := self.folder / "adapter").exists() and not (checkpoint and _same(checkpoint.folder, adapter)):
            later.append(adapter)
        for folder in later:
            log.warn(f"{folder} is not from step {step}, and is kept as {folders.set_aside(folder, 'superseded')}")
        if checkpoint is not None:
            self.metrics[:] = (checkpoint.folder / METRICS_FILE).read_text().splitlines(keepends=True)
            if (checkpoint.folder / "best").is_dir() and not _same(checkpoint.folder, self.folder / "best"):
                folders.publish(checkpoint.folder / "best", self.folder / "best")
        self._replace(METRICS_FILE, "".join(self.metrics))

    def _replace(self, name: str, text: str) -> None:
        file = self.folder / name
        if not file.exists() or file.read_bytes() != text.encode():
            folders.aside(file).write_bytes(text.encode())
            folders.aside(file).replace(file)

    def append_metrics(self, line: Mapping[str, float]) -> None:
        if self.writes:
            self.metrics.append(json.dumps(line) + "\n")
            with self.writing(), open(self.folder / METRICS_FILE, "a") as file:
                file.write(self.metrics[-1])

    def publish_adapter(self, checkpoint: Path) -> None:
        if self.writes:
            with self.writing():
                if not _same(checkpoint, self.folder / "adapter"):
                    folders.publish(checkpoint / "adapter", self.folder / "adapter")

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"Cannot write to output_dir={self.folder}: {error}") from error


def _same(checkpoint: Path, adapter: Path) -> bool:
    """Whether `adapter` has the weights of the checkpoint's folder of that name."""
    ours, theirs = adapter / WEIGHTS_FILE, checkpoint / adapter.name / WEIGHTS_FILE
    return ours.is_file() and file_checksum(ours) == file_checksum(theirs)
