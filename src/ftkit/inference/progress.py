"""How far a long pass is: a bar on a terminal, and a line a minute in a log."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.progress import track

from ftkit.runtime import log

T = TypeVar("T")

_SECONDS = 60


def watched(items: Iterable[T], total: int, title: str) -> Iterator[T]:
    if log.is_speaker() and log.console.is_terminal:
        yield from track(items, title, total, console=log.console, transient=True)
        return
    spoke = time.monotonic()
    for number, item in enumerate(items, 1):
        yield item
        if time.monotonic() - spoke > _SECONDS:
            log.info(f"{title}: {number / total:.0%}")
            spoke = time.monotonic()
