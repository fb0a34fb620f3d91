"""Messages for the person at the terminal: on stderr, from rank 0, and never read as markup."""

import logging
import os
import re
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

console = Console(stderr=True, highlight=False, markup=False, emoji=False)
# transformers imports the torchao that the torchtune extra pins, which complains about kernels that nothing here uses.
logging.getLogger("torchao").setLevel(logging.ERROR)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with control characters spelled out, so that a user's data cannot drive the terminal."""
    return _CONTROL.sub(lambda found: found.group().encode("unicode_escape").decode(), text)


def is_speaker() -> bool:
    return os.environ.get("RANK", "0") == "0"


def info(message: str) -> None:
    if is_speaker():
        console.print(Text(printable(message)), soft_wrap=True)


def warn(message: str) -> None:
    if is_speaker():
        console.print(Text.assemble(("warning: ", "yellow"), printable(message)), soft_wrap=True)


def table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> None:
    if not is_speaker():
        return
    grid = Table(box=None, pad_edge=False)
    for title in header:
        grid.add_column(title, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    # A log file has no width to fit.
    (console if console.is_terminal else Console(stderr=True, width=400)).print(grid, "")
