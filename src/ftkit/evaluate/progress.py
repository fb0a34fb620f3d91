"""How far a long pass is: a bar on a terminal, and a line a minute in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.progress import Progress

from ftkit.runtime import log

_SECONDS = 60


@contextlib.contextmanager
def reporting_progress(title: str, quiet: bool = False) -> Iterator[Callable[[float], None]]:
    """Yield a function to call with the share of the work that is done, from 0 to 1."""
    if not quiet and log.is_rank_zero() and log.console.is_terminal:
        with Progress(console=log.console, transient=True) as bar:
            task = bar.add_task(title, total=1.0)
            yield lambda share: bar.update(task, completed=share)
        return
    spoke = time.monotonic()

    def report(share: float) -> None:
        nonlocal spoke
        if not quiet and time.monotonic() - spoke > _SECONDS:
            log.info(f"{title}: {share:.0%}")
            spoke = time.monotonic()

    yield report
