"""Tokenising's progress and time left: a bar on a terminal, a line now and then in a log, nothing for a small file."""

import time
from datetime import timedelta

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from ftkit.runtime.log import console

_QUIET_SECONDS = 0.5
_SECONDS_BETWEEN_LINES = 15


class TokenisingProgress:
    """Prints from whichever rank does the work, since rank 0 may be one of those that wait."""

    def __init__(self) -> None:
        columns = (TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
        # No refresh thread: the process is about to fork.
        self._bar = Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False)
        self._task = self._bar.add_task("", total=1)
        self._first: tuple[float, float] | None = None  # the time and the share of the first update
        self._next = time.monotonic() + (_QUIET_SECONDS if console.is_terminal else _SECONDS_BETWEEN_LINES)

    def update(self, rows: int, share: float) -> None:
        """Show that so many rows are done, which is this `share` of all, unless the last update was too recent."""
        now = time.monotonic()
        self._first = self._first or (now, share)  # a build that resumes does not start at 0
        if now < self._next:
            return
        if console.is_terminal:
            self._bar.update(self._task, completed=share, description=f"Tokenising: {rows:,} rows")
            self._bar.start()
            self._bar.refresh()
        else:
            rate = (share - self._first[1]) / (now - self._first[0] or 1)
            left = f", about {timedelta(seconds=round((1 - share) / rate))} left" if rate > 0 else ""
            self.say(f"Tokenising: {rows:,} rows, {share:.0%}{left}")
        self._next = now + (0.1 if console.is_terminal else _SECONDS_BETWEEN_LINES)

    def say(self, line: str) -> None:
        console.print(line, soft_wrap=True)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
