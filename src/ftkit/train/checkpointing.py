"""When a run saves: on its schedule, in the background, and at once when it is told to stop.

The state changes only inside `Checkpointer.changing`. So after a signal the monitor's thread can save what the last
update left, while the main thread is still in a step that will never be applied.
"""

import contextlib
import dataclasses
import gc
import shlex
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.distributed.tensor import DTensor

from ftkit.checkpoint.adapter_files import companion_files
from ftkit.checkpoint.writer import Snapshot, Writer, take_snapshot
from ftkit.config.manifest import Manifest
from ftkit.config.resume_defaults import dotted_keys
from ftkit.data.images.processor import Processor
from ftkit.errors import UserError
from ftkit.runtime import log
from ftkit.train.resume.changes import as_recorded, planned_values
from ftkit.train.run import Run
from ftkit.train.trainer import Trainer

_SAVE_AFTER_FAILURE = 20  # seconds that a failing run waits for a save which is under way
_CATCHING_UP = 60  # seconds for a rank to finish an update that another has finished


class Checkpointer:
    """Saves a run's checkpoints, in a background thread. Every rank must make each call."""

    def __init__(self, run: Run, trainer: Trainer, tokenizer: Any) -> None:
        self.run, self.plan, self.trainer = run, trainer.plan, trainer
        config, plan, model = run.config, trainer.plan, trainer.network.model
        self._planned = planned_values(plan, run.world.size)
        self._recorded = as_recorded(config, run.checkpoint)
        self._latest: Path | None = None if run.checkpoint is None else run.checkpoint.folder
        self._saved = dataclasses.replace(trainer.progress)
        self._saved_at = time.monotonic()
        with run.output.writing():
            files = companion_files(model, config, tokenizer, run.record) if run.output.writes else {}
            files |= Processor(config, tokenizer).files() if run.output.writes else {}
        keep_last, group = config.checkpoint.keep_last, run.world.saving_group
        self._writer = Writer(run.output.folder, model, files, keep_last, group, run.output.check_owned)
        self._saving: threading.Thread | None = None
        self._fault: Exception | None = None
        self._turn = threading.Condition()
        self._kept: Snapshot | None = None
        self._changes = 0  # counts the same on every rank
        self._halt_after: int | None = None

    @property
    def is_finished(self) -> bool:
        """Whether the run has done all its steps, or has stopped early."""
        progress = self.trainer.progress
        return progress.step >= self.plan.steps or progress.is_out_of_patience(self.run.config.eval.patience)

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Wrap the training: set the folder up, catch signals, and at the end publish the last adapter."""
        run, progress = self.run, self.trainer.progress
        if not self.is_finished and run.output.writes:
            self._check_space()
        run.output.begin(self._recorded, self.plan, run.checkpoint, keeps_best=progress.best_step is not None)
        run.world.monitor.on_stop(self._stop)
        run.world.barrier()
        with run.world.monitor.catching_signals(), _short_collections():
            try:
                yield
            except Exception:
                if self._saving is not None and self._halt_after is None:
                    self._saving.join(_SAVE_AFTER_FAILURE)
                raise
            with self.changing():
                self._finish_saving()
                assert self._latest is not None
                run.output.publish_adapter(self._latest)

    def _check_space(self) -> None:
        """Refuse a disk without room for one checkpoint: the adapter, its optimizer state and the objective's."""
        weights = sum(each.numel() * each.element_size() for each in self.trainer.trainable.parameters.values())
        needed = weights * (2 if self.run.config.optimizer.name == "sgd" else 3)
        needed += sum(each.numel() * each.element_size() for each in self.trainer.objective.state_dict().values())
        usage = shutil.disk_usage(self.run.output.folder)
        if usage.total and usage.free < needed:  # some mounts report no size at all
            raise UserError(
                f"output_dir={self.run.output.folder} has {usage.free / 2**20:,.1f} MiB of disk space left, and a "
                f"checkpoint takes over {needed / 2**20:,.1f} MiB. Free some space, or choose another folder."
            )

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Wrap a change to the state. No collective may run inside: a rank that is stopped would never join it."""
        self.run.world.monitor.check()
        with self._turn:
            if self._halt_after is None or self._changes < self._halt_after:
                yield
                self._changes += 1
                self._turn.notify_all()
                return
        self.run.world.monitor.wait_for_outcome()

    def minutes_are_up(self) -> bool:
        """Return whether a timed save is due by this rank's clock. The ranks must agree before they act on it."""
        minutes = self.run.config.checkpoint.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def save_if_due(self, minutes_are_up: bool) -> None:
        """Start a save after the last step, on the schedule, or after a new best validation."""
        progress, every = self.trainer.progress, self.run.config.checkpoint.every_steps
        scheduled = self.is_finished or (every is not None and progress.step % every == 0)
        if (minutes_are_up or scheduled or progress.best_step == progress.step) and self._is_unsaved():
            with self.changing():
                self._start_saving()

    def keep_last_step(self) -> None:
        """Copy the state before a step with several updates changes it.

        A stop in the middle of that step saves this.
        """
        self._kept = self._snapshot() if self._is_unsaved() else None

    def _is_unsaved(self) -> bool:
        progress = self.trainer.progress
        return (progress.step, progress.validated_step) != (self._saved.step, self._saved.validated_step)

    def _start_saving(self) -> None:
        """Copy the state, and write it in a background thread."""
        self._finish_saving()  # one at a time: they share a process group, and each holds a copy of the state
        self._saved, self._saved_at = dataclasses.replace(self.trainer.progress), time.monotonic()
        is_mid_step = self._kept is not None and self._kept.manifest.progress == self._saved
        snapshot = self._kept if self._kept and is_mid_step else self._snapshot()
        self._saving = threading.Thread(target=self._write, args=(snapshot,), name="ftkit-save", daemon=True)
        self._saving.start()

    def _snapshot(self) -> Snapshot:
        """Copy this rank's part of the training state to the host."""
        run, trainer = self.run, self.trainer
        manifest = Manifest(
            dataclasses.replace(trainer.progress), dotted_keys(self._recorded), self._planned, run.fingerprints
        )
        state = trainer.objective.state_dict()
        if run.world.rank:  # rank 0 writes a plain tensor, since a stop may find some ranks a step further than others
            state = {name: each if isinstance(each, DTensor) else each.new_empty(0) for name, each in state.items()}
        return take_snapshot(manifest, run.output.metrics, trainer.trainable, state)

    def _write(self, snapshot: Snapshot) -> None:
        """Write a snapshot. It runs in the saving thread, whose failure ends the run."""
        try:
            self._latest = self._writer.write(snapshot)
        except Exception as error:
            self._fault = error
            self.run.world.monitor.report(error)

    def _finish_saving(self) -> None:
        """Wait for the save that is under way, and raise its error if it had one."""
        if self._saving is not None:
            self._saving.join()
        if self._fault is not None:
            raise self._fault

    def _stop(self) -> str:
        """Save the last finished step after a signal, and say how to continue. It runs in the monitor's thread.

        Ranks may be one update apart, and those behind need no other rank to catch up.
        """
        log.info("Stopping, and saving the last finished step.")
        with self._turn:
            self._halt_after = self.run.world.monitor.largest(self._changes)
            if not self._turn.wait_for(lambda: self._changes == self._halt_after, _CATCHING_UP):
                raise TimeoutError("The run was told to stop, but this rank never finished its update.")
            if self._is_unsaved():
                self._start_saving()
            self._finish_saving()
        again = shlex.join([f"output_dir={self.run.output.folder}", "resume=auto"])
        if self._latest is None:
            return f"No step had finished, so there was nothing to save. To start again, add {again}"
        if self._latest.resolve().parent.parent != self.run.output.folder.resolve():
            again = shlex.quote(f"resume={self._latest}") + " and another output_dir"
        return f"Step {self._saved.step} is saved in {self._latest}. To continue, repeat the command with {again}"


@contextlib.contextmanager
def _short_collections() -> Iterator[None]:
    """Freeze the garbage collector's old objects. A save sets it off, and it would halt all threads to walk them."""
    gc.collect(1)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
