"""Rows as the readers yield them, their limits and faults, and the tally that the data summary shows."""

import re
import unicodedata
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

# Far above real use. Past them a row is refused before it can exhaust the memory or the stack.
MAX_ROW_CHARACTERS = 8_000_000
MAX_TEXT_BYTES = 8 << 20  # in UTF-8; a tokenizer takes up to 200 bytes of memory for each
MAX_NESTING = 64
MAX_MESSAGES = 4096

TOO_LARGE = f"the row is longer than {MAX_ROW_CHARACTERS:,} characters. Split it."
TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep. Flatten it."
FENCE = "it is a Markdown code fence, left from copying. Remove it"


class BadRow(Exception):
    """A fault in one row. Whoever catches it adds the file and line, and applies `dataset.on_error`."""


class LeftOut(Exception):
    """A row that is well-formed and is not to be trained on. It is counted under one of the `remarks`."""

    def __init__(self, remark: str) -> None:
        super().__init__(remark)
        self.remark = remark


class Transformed(NamedTuple):
    """What `dataset.transform` made of a row."""

    columns: dict[str, Any] | None


class Row(NamedTuple):
    """One row of a data file, with its position there."""

    line: int  # 0 in a file that has no lines
    item: int  # its number, where a line does not identify it; else 0
    value: dict[str, Any] | str | BadRow | Transformed  # a text is JSON that a worker will parse


def place(file: str, line: int, item: int) -> str:
    """Format a row's position for a message, such as `chats.jsonl:17`."""
    if not line:
        return f"{file} (row {item})"
    return f"{file}:{line} (item {item})" if item else f"{file}:{line}"


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """Normalise the name of a column, key or role: lower case, with underscores and no stray spaces."""
    visible = re.sub("[\ufeff\u200b]", "", unicodedata.normalize("NFKC", name))
    return re.sub(r"[\s_-]+", "_", visible.strip()).lower()


def size_of(value: Any) -> int:
    """Return the characters and bytes in a parsed value. A list of numbers counts one for each."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    if isinstance(value, list | tuple):
        return len(value) if value and isinstance(value[0], int) else sum(map(size_of, value))
    return 1


def excerpt(value: Any) -> str:
    """Return the start of a value's `repr`, for a message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


@dataclass
class Tally:
    """Counts the rows that each remark applies to, and remembers where the first one is."""

    entries: dict[str, tuple[int, str]] = field(default_factory=dict)

    def add(self, remark: str, where: str, count: int = 1) -> None:
        before, first = self.entries.get(remark, (0, where))
        self.entries[remark] = (before + count, first)

    def merge(self, later: "Tally") -> None:
        """Add the counts of rows that come after these."""
        for remark, (count, where) in later.entries.items():
            self.add(remark, where, count)

    def count(self, remark: str) -> int:
        return self.entries.get(remark, (0, ""))[0]
