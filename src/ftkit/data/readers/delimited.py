"""CSV and TSV files. Every cell is text."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from ftkit.data.readers.header import SEARCHED_ROWS, Record, find_header, rows_under
from ftkit.data.readers.opened import OpenedFile
from ftkit.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Row
from ftkit.errors import UserError

_QUOTES = "a cell's double quotes do not match. Put the whole cell in quotes, and write each quote inside it twice."


def read_delimited(file: OpenedFile, known: Collection[str]) -> Iterator[Row]:
    """Yield a table's rows, split at the separator that gives the most plausible header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    declared = re.fullmatch(r'"?sep=(.)"?\s*', file.text().readline(16))
    usual = "\t,;|" if re.search(r"\.(tsv|tab)\b", file.inner_name.lower()) else ",;\t|"
    heads = {
        separator: list(islice(_records(file, delimiter=separator), SEARCHED_ROWS))
        for separator in (declared[1] if declared else usual)
    }
    found = {separator: find_header(records, known) for separator, records in heads.items()}
    separator = max(found, key=lambda separator: found[separator][0])
    header_line = found[separator][1]
    header = dict(heads[separator]).get(header_line)
    style: dict[str, Any] = {"delimiter": separator}
    if isinstance(header, list) and len(header) > 1 and all(name.startswith(" ") for name in header[1:]):
        style["skipinitialspace"] = _mostly_spaced(heads[separator], header_line)
    if separator == "\t" and _is_unquoted(file, style):
        file.note("its double quotes do not enclose cells, so they are read as text")
        style["quoting"] = csv.QUOTE_NONE
    return rows_under(header_line, _records(file, **style), file, known)


def _mostly_spaced(records: list[Record], header_line: int) -> bool:
    """Return whether a space after the separator is the writer's habit, and not the start of a text."""
    rows = [cells for line, cells in records if line > header_line and isinstance(cells, list)]
    spaced = [cells[1].startswith(" ") for cells in rows if len(cells) > 1 and cells[1]]
    return 2 * sum(spaced) > len(spaced)


def _is_unquoted(file: OpenedFile, style: dict[str, Any]) -> bool:
    """Return whether a TSV file was written without quoting, so that its double quotes are text.

    Spreadsheets quote cells. Scripts that join with tabs do not, and then each line has the same number of tabs.
    """
    if not any(isinstance(cells, BadRow) for _, cells in _records(file, **style)):
        return False
    return len({line.count("\t") for line in file.lines() if isinstance(line, str) and line.strip()}) == 1


def _records(file: OpenedFile, **style: Any) -> Iterator[Record]:
    """Yield each record's first line and its cells, or a `BadRow` where its quotes do not match."""

    def lines() -> Iterator[str]:
        for number, line in enumerate(file.lines(), 1):
            if isinstance(line, BadRow):
                raise UserError(f"{file.name}:{number}: {TOO_LARGE}")
            yield line

    reader = csv.reader(lines(), strict=True, **style)
    while True:
        line = reader.line_num + 1
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error:
            swallowed = f" It runs on to line {reader.line_num}." if reader.line_num > line else ""
            yield line, BadRow(_QUOTES + swallowed)
