"""How far tokenising has come: a bar on a terminal, a line now and then in a log, nothing for a small file."""

import time

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from ftkit.runtime.log import console

_QUIET_SECONDS = 0.5
_SECONDS_BETWEEN_LINES = 15


class TokenisingProgress:
    """Speaks from whichever rank does the work, since rank 0 may be one of those that wait."""

    def __init__(self) -> None:
        columns = (TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
        # No refresh thread: the process is about to fork.
        self._bar = Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False)
        self._task = self._bar.add_task("", total=1)
        self._next = time.monotonic() + (_QUIET_SECONDS if console.is_terminal else _SECONDS_BETWEEN_LINES)

    def update(self, rows: int, share: float) -> None:
        if time.monotonic() < self._next:
            return
        if console.is_terminal:
            self._bar.update(self._task, completed=share, description=f"Tokenising: {rows:,} rows")
            self._bar.start()
            self._bar.refresh()
        else:
            console.print(f"Tokenising: {rows:,} rows, {share:.0%}")
        self._next = time.monotonic() + (0.1 if console.is_terminal else _SECONDS_BETWEEN_LINES)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
