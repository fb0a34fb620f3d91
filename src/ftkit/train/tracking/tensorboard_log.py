"""TensorBoard's event file, written by a thread that follows the run's files."""

import contextlib
import itertools
import re
import threading
import time
from pathlib import Path
from typing import Any

from ftkit.runtime import log
from ftkit.train.tracking.lines import METRICS_FILE, SAMPLES_FILE, Follower, Line

_SUFFIX = ".ftkit"
_POLL = 1.0  # seconds


class TensorBoardLog:
    """A thread that copies a run's metrics and samples into an event file.

    Each start writes the whole history anew, so a resumed run has each step once, whichever folder it is in.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._ended = folder, threading.Event()
        self._thread = threading.Thread(target=self._run, name="ftkit-tensorboard", daemon=True)
        self._thread.start()

    def close(self, finished: bool) -> None:
        self._ended.set()
        self._thread.join(None if finished else 1.0)

    def _run(self) -> None:
        try:
            self._follow()
        except Exception as error:
            log.warn(f"TensorBoard gets nothing more, and the run goes on: {error}")

    def _follow(self) -> None:
        """Replace the earlier event files, and write each new line until the run has ended."""
        from torch.utils.tensorboard import SummaryWriter

        for earlier in (self._folder / "tensorboard").glob(f"events.out.tfevents.*{_SUFFIX}"):
            earlier.unlink()
        with contextlib.ExitStack() as stack:
            # `purge_step` tells a TensorBoard that is running to forget the earlier file.
            writer = SummaryWriter(self._folder.absolute() / "tensorboard", purge_step=0, filename_suffix=_SUFFIX)
            stack.callback(writer.close)
            stack.callback((metrics := Follower(self._folder / METRICS_FILE)).close)
            stack.callback((samples := Follower(self._folder / SAMPLES_FILE)).close)
            ended = False
            while not ended:
                ended = self._ended.wait(_POLL)
                _write_metrics(writer, metrics.new_lines())
                for step, lines in itertools.groupby(samples.new_lines(), lambda line: line["step"]):
                    writer.add_text("samples", "\n\n".join(map(_markdown, lines)), step)
                writer.flush()


def _write_metrics(writer: Any, lines: list[Line]) -> None:
    """Write each number as a scalar, with wall times worked back from the steps' durations."""
    clock = time.time() - sum(line.get("step_seconds", 0) for line in lines)
    for line in lines:
        clock += line.get("step_seconds", 0)
        for name, value in line.items():
            if name != "step" and isinstance(value, int | float):
                writer.add_scalar(name, value, line["step"], walltime=clock)


def _markdown(sample: Line) -> str:
    """Format a sample as indented blocks, which TensorBoard's Markdown renderer leaves alone."""
    blocks = {name: re.sub(r"\r\n?|\n", "\n    ", sample[name]) for name in ("prompt", "expected", "answer")}
    return "\n\n".join(f"**{name}**\n\n    {text}" for name, text in blocks.items()) + "\n\n---"
