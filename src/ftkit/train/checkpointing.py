"""When a run saves: on its schedule, in the background, and at once when it is told to stop.

The state changes only inside `Checkpointer.changing`. So after a signal the watch's thread can save what the last
update left, while the main thread is still in a step that will never be applied.
"""

import contextlib
import dataclasses
import gc
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ftkit.checkpoint.adapter_files import companion_files
from ftkit.checkpoint.stored import load_memory, load_optimizer
from ftkit.checkpoint.writer import Snapshot, Writer, take_snapshot
from ftkit.config.manifest import Manifest
from ftkit.config.resume_defaults import dotted_keys
from ftkit.data.images.processor import Processor
from ftkit.errors import UserError
from ftkit.objectives.objective import Remembers
from ftkit.plan.plan import Plan
from ftkit.runtime import log
from ftkit.train.optimizer import scheduled_rate
from ftkit.train.resuming import as_recorded, loss_changed, state_changes
from ftkit.train.run import Run
from ftkit.train.state import TrainState

_SAVE_AFTER_FAILURE = 20  # seconds that a failing run waits for a save which is under way
_CATCHING_UP = 60  # seconds for a rank to finish an update that another has finished


class Checkpointer:
    """Creating it restores the state from the run's checkpoint, if there is one. Every rank must do all of this."""

    def __init__(self, run: Run, plan: Plan, state: TrainState, tokenizer: Any) -> None:
        self.run, self.plan, self.state = run, plan, state
        config, model = run.config, state.network.model
        self._planned = {
            "steps": plan.steps,
            "warmup_steps": plan.warmup_steps,
            "dtype": str(plan.dtype).removeprefix("torch."),
            "ranks": run.world.size,
        }
        self._recorded = as_recorded(config, run.checkpoint)
        self._latest: Path | None = None
        if run.checkpoint is not None:
            self._restore()
        self._saved = dataclasses.replace(state.progress)
        self._saved_at = time.monotonic()
        with run.output.writing():
            files = companion_files(model, config, tokenizer) if run.output.writes else {}
            files |= Processor(config, tokenizer).files() if run.output.writes else {}
        self._writer = Writer(run.output.folder, model, files, config.checkpoint.keep_last, run.world.saving_group)
        self._saving: threading.Thread | None = None
        self._fault: Exception | None = None
        self._turn = threading.Condition()
        self._changes = 0  # counts the same on every rank
        self._halt_after: int | None = None

    def _restore(self) -> None:
        config, checkpoint = self.run.config, self.run.checkpoint
        assert checkpoint is not None
        load_optimizer(checkpoint.folder, self.state.optimizer, self.state.parameters)
        if isinstance(objective := self.state.objective, Remembers):
            with objective.memory() as tensors:
                stored = load_memory(checkpoint.folder, tensors)
            objective.recall(stored)
        self._latest = checkpoint.folder
        progress = self.state.progress = dataclasses.replace(checkpoint.manifest.progress)
        state_changes(config, checkpoint, self._planned, scheduled_rate(config, self.plan, progress.step))
        new_data = checkpoint.manifest.fingerprints.get("validation data") != self.run.fingerprints["validation data"]
        if new_data or loss_changed(config, checkpoint):
            subject = "the validation data" if new_data else "the objective"
            log.info(f"  Changed: {subject}. Its earlier losses do not compare with the coming ones.")
            progress.best_step = progress.best_loss = None

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Around the training. When that ends well, the last checkpoint's adapter becomes the run's."""
        run, progress = self.run, self.state.progress
        if progress.step < self.plan.steps and run.output.writes:
            self._check_space()
        run.output.begin(self._recorded, self.plan, run.checkpoint)
        run.world.watch.on_stop(self._stop)
        run.world.wait_for_all()
        with run.world.watch.catching_signals(), _short_collections():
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
        weights = sum(each.numel() * each.element_size() for each in self.state.parameters.values())
        needed = weights * (2 if self.run.config.optimizer.name == "sgd" else 3)
        needed += weights * isinstance(self.state.objective, Remembers)
        usage = shutil.disk_usage(self.run.output.folder)
        if usage.total and usage.free < needed:  # some mounts report no size at all
            raise UserError(
                f"output_dir={self.run.output.folder} has {usage.free / 2**20:,.1f} MiB of disk space left, and a "
                f"checkpoint takes over {needed / 2**20:,.1f} MiB. Free some space, or choose another folder."
            )

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """No collective may run inside: a rank that has been stopped would never join it."""
        self.run.world.watch.check()
        with self._turn:
            if self._halt_after is None or self._changes < self._halt_after:
                yield
                self._changes += 1
                self._turn.notify_all()
                return
        self.run.world.watch.await_verdict()

    def minutes_are_up(self) -> bool:
        """By this rank's clock, so the ranks must agree on it before they act."""
        minutes = self.run.config.checkpoint.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def save_if_due(self, minutes_are_up: bool) -> None:
        progress, every = self.state.progress, self.run.config.checkpoint.every_steps
        scheduled = progress.step == self.plan.steps or (every is not None and progress.step % every == 0)
        if (minutes_are_up or scheduled or progress.best_step == progress.step) and self._is_unsaved():
            with self.changing():
                self._start_saving()

    def _is_unsaved(self) -> bool:
        progress = self.state.progress
        return (progress.step, progress.validated_step) != (self._saved.step, self._saved.validated_step)

    def _start_saving(self) -> None:
        self._finish_saving()  # one at a time: they share a process group, and each holds a copy of the state
        run, state = self.run, self.state
        self._saved, self._saved_at = dataclasses.replace(state.progress), time.monotonic()
        manifest = Manifest(self._saved, dotted_keys(self._recorded), self._planned, run.fingerprints)
        with state.objective.memory() if isinstance(state.objective, Remembers) else contextlib.nullcontext() as memory:
            snapshot = take_snapshot(manifest, run.output.metrics, state.parameters, state.optimizer, memory)
        self._saving = threading.Thread(target=self._write, args=(snapshot,), name="ftkit-save", daemon=True)
        self._saving.start()

    def _write(self, snapshot: Snapshot) -> None:
        try:
            self._latest = self._writer.write(snapshot)
        except Exception as error:
            self._fault = error
            self.run.world.watch.report(error)

    def _finish_saving(self) -> None:
        if self._saving is not None:
            self._saving.join()
        if self._fault is not None:
            raise self._fault

    def _stop(self) -> str:
        """In the watch's thread. Ranks may be one update apart, and those behind need no other rank to catch up."""
        log.info("Stopping, and saving the last finished step.")
        with self._turn:
            self._halt_after = self.run.world.watch.largest(self._changes)
            if not self._turn.wait_for(lambda: self._changes == self._halt_after, _CATCHING_UP):
                raise TimeoutError("The run was told to stop, but this rank never finished its update.")
            if self._is_unsaved():
                self._start_saving()
            self._finish_saving()
        again = f"output_dir={self.run.output.folder} resume=auto"
        if self._latest is None:
            return f"No step had finished, so there was nothing to save. To start again, add {again}"
        if self._latest.resolve().parent.parent != self.run.output.folder.resolve():
            again = f"resume={self._latest} and another output_dir"
        return f"Step {self._saved.step} is saved in {self._latest}. To continue, repeat the command with {again}"


@contextlib.contextmanager
def _short_collections() -> Iterator[None]:
    """A save's many small objects set off Python's collector, which would halt all threads to walk every library."""
    gc.collect(1)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
