"""Choosing the reader for a data file, by its first bytes and then by its name."""

import re
from collections.abc import Collection, Iterator

from ftkit.data.readers.delimited import read_delimited
from ftkit.data.readers.json_rows import read_json
from ftkit.data.readers.kinds import kind_by_name
from ftkit.data.readers.opened import OpenedFile
from ftkit.data.rows import Row, plain_name
from ftkit.errors import UserError

TEXT_PIECE = 1_000_000
_BY_CONTENT = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow", b"PK\x03\x04": "excel"}
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "is an old Excel or Word file, or has a password. Save it as xlsx or CSV",
    b"\x04\x22\x4d\x18": "is compressed with LZ4. End its name in .lz4",
    b"%PDF-": "is a PDF. Save its text as a .txt file",
    b"{\\rtf": "is rich text. Save it as plain text",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
}


def read_rows(
    file: OpenedFile, known: Collection[str], sheet: str | None, wanted: Collection[str] | None
) -> Iterator[Row]:
    """Yield the rows of a file of any supported kind.

    `known` holds the usual names of columns, by which a table's header is found. Columns other than the `wanted` may be
    left empty.
    """
    try:
        kind = _kind(file, known)
        if kind == "json":
            yield from read_json(file, known)
        elif kind == "table":
            yield from read_delimited(file, known)
        elif kind == "text":
            yield from _read_text(file)
        elif kind == "excel":
            from ftkit.data.readers.excel import read_excel

            yield from read_excel(file, known, sheet)
        else:
            from ftkit.data.readers.columnar import read_columnar

            yield from read_columnar(file, wanted, kind)
    except UnicodeDecodeError as error:
        raise file.undecodable() from error
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each decompressor and parser has exceptions of its own
        raise UserError(f"Cannot read {file.name}, which may be damaged or incomplete: {error}") from error


def _kind(file: OpenedFile, known: Collection[str]) -> str:
    """Return the kind of file, as `kind_by_name` names them, or refuse one that ftkit cannot read."""
    head = file.binary().read(512)
    if not head:
        return "text"  # it has no rows, whatever it was meant to hold
    if cause := next((cause for magic, cause in _REFUSED.items() if head.startswith(magic)), None):
        raise UserError(f"{file.name} {cause}.")
    if head[257:262] == b"ustar":
        raise UserError(f"{file.name} is a tar archive. Unpack it, and name the folder.")
    if kind := next((kind for magic, kind in _BY_CONTENT.items() if head.startswith(magic)), None):
        return kind
    named = kind_by_name(file.inner_name)
    if named in ("parquet", "arrow", "excel") and not head.lstrip().startswith((b"{", b"[")):
        raise UserError(f"{file.name} does not begin as such a file does. It is damaged, or has the wrong suffix.")
    if re.match(r'[\s\ufeff\[]*\{\s*"', start := file.text().read(4096)):
        return "json"
    if named in ("json", "table"):
        return named
    first_line = re.split(r"[,;\t]", start.partition("\n")[0])
    if len(first_line) > 1 and sum(plain_name(cell.strip('"')) in known for cell in first_line) > 1:
        return "table"  # Excel saves tab-separated tables as .txt
    if named != "text":
        raise UserError(f"Cannot tell what {file.name} holds. End its name in .jsonl, .json, .csv, .tsv or .txt.")
    return named


def _read_text(file: OpenedFile) -> Iterator[Row]:
    """Yield a text file as one document. A huge one becomes several, cut at line ends, to bound the memory."""
    stream, line = file.text(), 1
    while piece := stream.read(TEXT_PIECE) + stream.readline(TEXT_PIECE):
        yield Row(line, 0, {"text": piece.rstrip()})
        line += piece.count("\n")
