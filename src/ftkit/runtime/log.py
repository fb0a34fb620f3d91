"""Logging for the person at the terminal: on stderr, from rank 0, and never read as markup."""

import logging
import os
import re
import warnings
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

console = Console(stderr=True, highlight=False, markup=False, emoji=False)
# The torchtune extra pins an old torchao, which ftkit does not compute with. It complains of its kernels when
# transformers imports it, and PEFT complains of its version.
logging.getLogger("torchao").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", "Found an incompatible version of torchao", module="peft")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return the text with control characters escaped, so that a user's data cannot drive the terminal."""
    return _CONTROL.sub(lambda found: found.group().encode("unicode_escape").decode(), text)


def is_rank_zero() -> bool:
    """Return whether this process prints, which only rank 0 does."""
    return os.environ.get("RANK", "0") == "0"


def info(message: str) -> None:
    if is_rank_zero():
        console.print(Text(printable(message)), soft_wrap=True)


def warn(message: str) -> None:
    if is_rank_zero():
        console.print(Text.assemble(("warning: ", "yellow"), printable(message)), soft_wrap=True)


def table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> None:
    """Print rows of text under a header, in aligned columns."""
    if not is_rank_zero():
        return
    grid = Table(box=None, pad_edge=False)
    for title in header:
        grid.add_column(title, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    # A log file has no width to fit.
    (console if console.is_terminal else Console(stderr=True, width=400)).print(grid, "")
