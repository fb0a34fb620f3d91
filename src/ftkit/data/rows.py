"""A row as it comes out of a file, what can be wrong with it, and the tally of what the user must be told."""

import re
import unicodedata
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

# Far above real use. Past them a row is refused before it can exhaust the memory or the stack.
MAX_ROW_CHARACTERS = 8_000_000
MAX_NESTING = 64
MAX_MESSAGES = 4096

TOO_LARGE = f"the row is longer than {MAX_ROW_CHARACTERS:,} characters. Split it."
TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep. Flatten it."
FENCE = "it is a Markdown code fence, left from copying. Remove it"


class BadRow(Exception):
    """A fault in one row. Whoever catches it adds the file and line, and applies `dataset.on_error`."""


class Transformed(NamedTuple):
    """What `dataset.transform` made of a row."""

    columns: dict[str, Any] | None


class Row(NamedTuple):
    line: int  # 0 in a file that has no lines
    item: int  # its number, where a line does not identify it; else 0
    value: dict[str, Any] | str | BadRow | Transformed  # a text is JSON that a worker will parse


def place(file: str, line: int, item: int) -> str:
    if not line:
        return f"{file} (row {item})"
    return f"{file}:{line} (item {item})" if item else f"{file}:{line}"


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """A column, key or role without the letter case, stray spaces and separators that people vary."""
    visible = re.sub("[\ufeff\u200b]", "", unicodedata.normalize("NFKC", name))
    return re.sub(r"[\s_-]+", "_", visible.strip()).lower()


def excerpt(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


@dataclass
class Tally:
    """For each remark, how many rows it applies to and where the first one is."""

    entries: dict[str, tuple[int, str]] = field(default_factory=dict)

    def add(self, remark: str, where: str, count: int = 1) -> None:
        before, first = self.entries.get(remark, (0, where))
        self.entries[remark] = (before + count, first)

    def merge(self, later: "Tally") -> None:
        for remark, (count, where) in later.entries.items():
            self.add(remark, where, count)

    def count(self, remark: str) -> int:
        return self.entries.get(remark, (0, ""))[0]
