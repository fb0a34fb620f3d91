"""A trace of a few steps, for Perfetto or chrome://tracing."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from torch import profiler

from ftkit.config.schema import ProfilerConfig
from ftkit.runtime import log


@contextlib.contextmanager
def profile_steps(config: ProfilerConfig, folder: Path, rank: int, steps: int) -> Iterator[Callable[[], None]]:
    """Run the profiler if it is on, and yield the function to call after each of the `steps` that are left."""
    if not config.enabled or not steps:
        yield lambda: None
        return

    def write(finished: profiler.profile) -> None:
        (folder / "profile").mkdir(parents=True, exist_ok=True)
        finished.export_chrome_trace(str(file := folder / "profile" / f"rank{rank}.json"))
        log.info(f"The trace is in {file}")

    skipped = min(config.skip_steps, steps - 1)
    schedule = profiler.schedule(wait=max(0, skipped - 1), warmup=min(1, skipped), active=config.steps, repeat=1)
    with profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True) as running:
        yield running.step
