"""xlsx workbooks. A cell is read as the sheet shows it, as far as its number format is a plain one."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from decimal import ROUND_HALF_UP, Decimal
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from ftkit.data.readers.header import SEARCHED_ROWS, Record, find_header, rows_under
from ftkit.data.readers.opened import OpenedFile
from ftkit.data.rows import Row
from ftkit.errors import UserError, nearest

MAX_PART_BYTES = 1 << 29  # of a sheet's XML, or of the table of all texts; openpyxl reads a cell whole
_PLAIN_NUMBER = re.compile(r"(?P<grouped>#,##)?(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent>%)?")


def read_excel(file: OpenedFile, known: Collection[str], sheet_name: str | None) -> Iterator[Row]:
    """Yield the rows of the named sheet, or else of the one whose header has the most known columns."""
    content = file.seekable()
    parts = {part.filename: part.file_size for part in zipfile.ZipFile(content).infolist()}
    if "[Content_Types].xml" not in parts:
        raise UserError(f"{file.name} is a zip archive. End its name in .zip, or unpack it.")
    if max(parts.values()) > MAX_PART_BYTES:
        raise UserError(f"{file.name} has a sheet or cells of more than {MAX_PART_BYTES >> 20} MiB. Save it as CSV.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions, which hold no data
            book = openpyxl.load_workbook(content, read_only=True, data_only=True)
    except (KeyError, TypeError) as error:
        raise UserError(f"Cannot read {file.name} as an xlsx workbook: {error}") from error
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    headers = {name: find_header(list(islice(_records(sheet), SEARCHED_ROWS)), known) for name, sheet in sheets.items()}
    if sheet_name is None:
        best = max(score[0] for score, _ in headers.values())
        likely = [name for name, (score, _) in headers.items() if score[0] == best]
        likely = [name for name in likely if sheets[name].sheet_state == "visible"] or likely
        if len(likely) > 1 and best >= 0:
            raise UserError(f"{file.name} has the sheets {', '.join(likely)}. Choose one with dataset.name.")
        sheet_name = likely[0]
        if sum(score[0] >= 0 for score, _ in headers.values()) > 1:
            file.note(f"only the sheet {sheet_name} is read. dataset.name chooses another")
    elif sheet_name not in sheets:
        raise UserError(f"dataset.name: {file.name} has no sheet {sheet_name}. {nearest(sheet_name, sheets)}")
    return rows_under(headers[sheet_name][1], _records(sheets[sheet_name]), file, known)


def _records(sheet: Any) -> Iterator[Record]:
    """Yield each row's number and the texts of its cells."""
    sheet.reset_dimensions()  # some writers state too small a range, which would hide rows
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield number, [_shown(cell.value, cell.number_format) for cell in cells]


def _shown(value: Any, number_format: str | None) -> str:
    """Format a cell's value as the sheet shows it, such as `007` for 7 under the number format `000`."""
    if value is None:
        return ""
    if isinstance(value, str):
        return re.sub(r"\r\n?", "\n", unescape(value))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return str(value)
    plain = _PLAIN_NUMBER.fullmatch(number_format or "")
    if not plain or abs(value) >= 1e15:
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    decimals = len(plain["decimals"] or "")
    number = Decimal(str(value)) * (100 if plain["percent"] else 1)
    rounded = number.scaleb(decimals).to_integral_value(ROUND_HALF_UP).scaleb(-decimals)
    width = len(plain["whole"]) + (decimals and decimals + 1) + (value < 0)
    return f"{rounded:0{width}{',' if plain['grouped'] else ''}.{decimals}f}{plain['percent'] or ''}"
