"""Finding the header of a CSV file or a sheet, and naming the cells under it."""

from collections.abc import Collection, Iterable, Iterator

from ftkit.data.readers.opened import OpenedFile
from ftkit.data.rows import FENCE, MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Row, excerpt, plain_name
from ftkit.errors import UserError

SEARCHED_ROWS = 30
Record = tuple[int, list[str] | BadRow]  # the line that it starts on, and its cells


def find_header(records: list[Record], known: Collection[str]) -> tuple[tuple[int, int], int]:
    """Return the score and the line of the record that looks most like a header.

    The score is the number of `known` names and then the width. It also compares separators, and sheets.
    """
    rows = [(line, _filled(cells)) for line, cells in records if isinstance(cells, list) and _filled(cells)]
    widths = [len(cells) for _, cells in rows]
    usual = max(widths, key=lambda width: (widths.count(width), width), default=0)
    best, best_line, full_rows = (-1, 0), 0, 0
    for line, cells in rows:
        score = (len({plain_name(cell) for cell in cells if len(cell) < 200} & set(known)), min(len(cells), usual))
        # Under a few full rows we are in the data, where a cell that reads `answer` is no column's name.
        if score > best and (full_rows == 0 or (full_rows < 6 and score[0] > best[0] and score[0] >= min(2, usual))):
            best, best_line = score, line
        full_rows += len(cells) >= usual
    return best, best_line


def rows_under(header_line: int, records: Iterable[Record], file: OpenedFile, known: Collection[str]) -> Iterator[Row]:
    """Yield the records below the header as rows, without blank ones and repeats of the header."""
    header: list[str] = []
    for line, cells in records:
        if isinstance(cells, list) and not _filled(cells):
            continue
        if line < header_line:
            file.note(f"what stands above the header in line {header_line} is not read")
        elif isinstance(cells, BadRow):
            yield Row(line, 0, cells)
        elif not header:
            header = cells
            names = [plain_name(name) for name in header]
            if twice := next((name for name in names if name in known and names.count(name) > 1), None):
                raise UserError(f"{file.name}:{line}: two columns are named {twice}. Rename one.")
        elif [cell.lstrip("\ufeff") for cell in cells] == header:
            file.note(f"line {line} repeats the header, and is not read")
        else:
            yield Row(line, 0, _named_cells(header, cells))


def _named_cells(header: list[str], cells: list[str]) -> dict[str, str] | BadRow:
    """Pair a record's cells with the header's names, or return what is wrong with it."""
    if len(header) > 1 and cells == ["```"]:
        return BadRow(f"this is no row: {FENCE}.")
    named = len(header) - next(index for index, name in enumerate(reversed(header)) if name.strip())
    if extra := _filled(cells[named:]):
        return BadRow(
            f"the row has more cells than the header has names; the first of them is {excerpt(extra[0])}. "
            "Put text that holds the separator in double quotes."
        )
    if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
        return BadRow(TOO_LARGE)
    return {name: cell for name, cell in zip(header, cells + [""] * len(header), strict=False) if name.strip()}


def _filled(cells: list[str]) -> list[str]:
    """Return the cells that are not blank."""
    return [cell for cell in cells if cell.strip(" \t\n\xa0\ufeff\x1a")]
