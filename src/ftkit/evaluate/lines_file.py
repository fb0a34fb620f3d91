"""Writing a command's results as a new JSON Lines file. It imports no torch."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ftkit.errors import UserError
from ftkit.runtime import log

_LINE_BREAKS = "\u2028\u2029"  # at which Python's `splitlines` and some editors break a line


def new_file(path: str | None, flag: str) -> Path | None:
    """Return the file that a flag names, or refuse at once one that exists or cannot be written."""
    if path is None:
        return None
    file = Path(path).expanduser()
    if log.is_rank_zero() and os.path.lexists(file):
        raise UserError(f"{flag} {path} already exists, and is never overwritten. Name a new file.")
    if log.is_rank_zero() and not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
        raise UserError(f"{flag} {path} cannot be written: {file.parent} is no folder that you may write to.")
    return file


def write_lines(file: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """Write a line for each record. Characters that could drive a terminal are written as JSON's escapes."""
    try:
        with file.open("x", encoding="utf-8") as lines:
            for record in records:
                line = json.dumps(record, ensure_ascii=False, default=str)
                lines.write((line if line.isprintable() else "".join(map(_escaped, line))) + "\n")
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error}") from error


def _escaped(character: str) -> str:
    is_safe = log.printable(character) == character and character not in _LINE_BREAKS
    return character if is_safe else json.dumps(character)[1:-1]
