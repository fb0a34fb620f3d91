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

OWNER_PREFIX = ".owner-"


@dataclass(frozen=True)
class Output:
    """The files of a run's folder: its config, plan, metrics and published adapter."""

    folder: Path
    writes: bool
    metrics: list[str] = field(default_factory=list)  # the lines of the file, which each checkpoint carries
    marker: Path | None = None  # a file with a random name, which is there for as long as the folder is this run's

    def begin(self, config: Config, plan: Plan, checkpoint: Checkpoint | None, keeps_best: bool) -> None:
        """Write the config and the plan, and put the folder into the state of the checkpoint that the run starts from.

        Only from here on does the folder change, so a start that fails can be repeated as it was typed. `keeps_best` is
        whether the checkpoint's best adapter still counts, as its loss compares with the coming ones.
        """
        if not self.writes:
            return
        step = checkpoint.manifest.progress.step if checkpoint else 0
        has_stopped = checkpoint is not None and checkpoint.manifest.progress.is_out_of_patience(config.eval.patience)
        trains = step < plan.steps and not has_stopped
        choices = {key: {"value": value, "reason": reason} for key, value, reason in plan.choices}
        summary = {"parallel": dataclasses.asdict(plan.layout), "estimated_memory_gib": round(plan.memory / GIB, 2)}
        with self.writing():
            for marker in set(self.folder.glob(f"{OWNER_PREFIX}*")) - {self.marker}:
                marker.unlink(missing_ok=True)
            if trains or not (self.folder / "config.yaml").exists():
                self._replace("plan.json", json.dumps(choices | summary, indent=2) + "\n")
                # Without these two, the file repeats the run in a new folder.
                self._replace("config.yaml", to_yaml(dataclasses.replace(config, output_dir=None, resume=None)))
            self._go_back_to(checkpoint, step, trains, keeps_best)

    def _go_back_to(self, checkpoint: Checkpoint | None, step: int, trains: bool, keeps_best: bool) -> None:
        """Put the folder into the state of `step`. Whatever the run has published is set aside, never deleted."""
        adapter, best = self.folder / "adapter", self.folder / "best"
        has_finished = checkpoint is not None and (checkpoint.manifest.is_final or _same(checkpoint.folder, adapter))
        for number, later in checkpoints_in(self.folder).items():
            if number > step and is_whole(later):
                _set_aside(later)
        if checkpoint is None or not _same(checkpoint.folder, adapter):
            _set_aside(adapter)
        is_current = checkpoint is not None and _same(checkpoint.folder, best)
        if not is_current or (trains and (has_finished or not keeps_best)):
            _set_aside(best)
        if checkpoint is not None:
            self.metrics[:] = (checkpoint.folder / METRICS_FILE).read_text().splitlines(keepends=True)
            if (keeps_best or not trains) and (checkpoint.folder / "best").is_dir() and not best.exists():
                folders.publish(checkpoint.folder / "best", best)
        self._replace(METRICS_FILE, "".join(self.metrics))

    def _replace(self, name: str, text: str) -> None:
        """Replace a file atomically, unless it has this text already."""
        file = self.folder / name
        if not file.exists() or file.read_bytes() != text.encode():
            folders.aside(file).write_bytes(text.encode())
            folders.aside(file).replace(file)

    def append_metrics(self, line: Mapping[str, float]) -> None:
        """Append a line to `metrics.jsonl`."""
        if self.writes:
            self.metrics.append(json.dumps(line) + "\n")
            with self.writing(), open(self.folder / METRICS_FILE, "a") as file:
                file.write(self.metrics[-1])

    def publish_adapter(self, checkpoint: Path) -> None:
        """Copy a checkpoint's adapter to `adapter/`. A different one that was there is set aside."""
        if self.writes:
            with self.writing():
                if not _same(checkpoint, self.folder / "adapter"):
                    _set_aside(self.folder / "adapter")
                    folders.publish(checkpoint / "adapter", self.folder / "adapter")

    def check_owned(self) -> None:
        """Stop the run if its folder's path no longer leads to its own folder. Any thread may call it."""
        if self.marker is not None and not self.marker.exists():
            raise UserError(
                f"output_dir={self.folder} has been moved, deleted or taken over by another run, so this run writes "
                "nothing more there. To continue it, repeat the command with the folder's new path and resume=auto."
            )

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Wrap a write to the folder: check that it is still this run's, and turn an `OSError` into a `UserError`."""
        try:
            self.check_owned()
            yield
        except OSError as error:
            raise UserError(f"Cannot write to output_dir={self.folder}: {error}") from error


def _set_aside(folder: Path) -> None:
    if folder.exists():
        log.info(f"The earlier {folder} is kept as {folders.set_aside(folder, 'superseded')}")


def _same(checkpoint: Path, adapter: Path) -> bool:
    """Return whether `adapter` has the weights of the checkpoint's folder of that name."""
    ours, theirs = adapter / WEIGHTS_FILE, checkpoint / adapter.name / WEIGHTS_FILE
    return ours.is_file() and theirs.is_file() and file_checksum(ours) == file_checksum(theirs)
