"""An open data file: unpacked if it is compressed, and decoded in the encoding that it was saved in."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Iterator
from functools import cached_property
from typing import IO, Any

from ftkit.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow
from ftkit.errors import UserError

_BLOCK = 1 << 20
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_VALID_NON_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has a few accents and quotes in a row at most; other scripts are nothing else. The other signs are
# bytes that Windows-1252 lacks, and what Mac and DOS accents turn into: symbols and rare capitals inside a word.
_NOT_WESTERN = re.compile(
    rb"[\xc0-\xff]{4}|[\x80-\xff]{6}|[\x81\x8d\x8f\x90\x9d]|[a-z][\x82-\x84\x86-\x8c\x8e\x9f\xa1-\xa5\xd0-\xd5][a-z]"
)


class OpenedFile:
    def __init__(self, raw: IO[bytes], name: str, encoding: str | None) -> None:
        self.raw, self.name, self._given_encoding = raw, name, encoding
        self.inner_name = name  # of the file inside a zip archive
        self.notes: list[str] = []  # how the file was read, where the user might expect otherwise

    def binary(self) -> Any:
        """The unpacked content from its start. Closing it leaves the file open."""
        self.raw.seek(0)
        magic = self.raw.read(10)
        self.raw.seek(0)
        borrowed = open(self.raw.fileno(), "rb", closefd=False)  # noqa: SIM115 - `raw` owns the descriptor
        borrowed.seek(0)
        if magic.startswith(b"\x1f\x8b"):
            return gzip.open(borrowed)
        if magic.startswith(b"BZh") and magic[4:] == b"1AY&SY":
            return bz2.open(borrowed)
        if magic.startswith(b"\xfd7zXZ"):
            return lzma.open(borrowed)
        if codec := {b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}.get(magic[:4]):
            import pyarrow

            return io.BufferedReader(pyarrow.CompressedInputStream(borrowed, codec))
        return self._in_archive(borrowed) if magic.startswith(b"PK\x03\x04") else borrowed

    def _in_archive(self, borrowed: IO[bytes]) -> IO[bytes]:
        archive = zipfile.ZipFile(borrowed)
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if "xl/workbook.xml" in names:
            borrowed.seek(0)
            return borrowed
        if len(names) != 1 or archive.getinfo(names[0]).flag_bits & 1:
            raise UserError(f"{self.name} is an archive of several files, or has a password. Unpack it first.")
        self.inner_name = names[0]
        return archive.open(names[0])

    def seekable(self) -> IO[bytes]:
        """For formats that are read from their end. A compressed one is unpacked into memory."""
        stream = self.binary()
        return stream if isinstance(getattr(stream, "raw", None), io.FileIO) else io.BytesIO(stream.read())

    def text(self) -> IO[str]:
        """With every kind of line end as a line feed. An undecodable byte becomes a surrogate: a bad row, later."""
        encoding = self._encoding
        return io.TextIOWrapper(self.binary(), encoding, errors="surrogateescape")

    def lines(self) -> Iterator[str | BadRow]:
        stream = self.text()
        while line := stream.readline(MAX_ROW_CHARACTERS + 1):
            if len(line) <= MAX_ROW_CHARACTERS:
                yield line
                continue
            yield BadRow(TOO_LARGE)
            while line and not line.endswith("\n"):
                line = stream.readline(_BLOCK)

    def note(self, text: str) -> None:
        self.notes.append(f"{self.name}: {text}")

    @cached_property
    def _encoding(self) -> str:
        head = self.binary().read(4096)
        if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
            return marked
        if self._given_encoding is not None:
            try:
                "a".encode(self._given_encoding)
            except LookupError as error:
                raise UserError(f"dataset.encoding={self._given_encoding} is unknown. Try one like cp1251.") from error
            return self._given_encoding
        even, odd = head[0::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) // 8 and min(even, odd) <= max(even, odd) // 8:
            return "utf-16-be" if even > odd else "utf-16-le"
        if even + odd > len(head) // 50 + 1:
            raise UserError(f"{self.name} is not text. Save it as JSON Lines, CSV, xlsx or Parquet.")
        return self._utf8_or_western()

    def _utf8_or_western(self) -> str:
        stream, valid, invalid, western = self.binary(), 0, 0, True
        while block := stream.read(_BLOCK) + stream.readline(_BLOCK):
            if block.isascii():
                continue
            decoded = block.decode("utf-8", "surrogateescape")
            valid += len(_VALID_NON_ASCII.findall(decoded))
            invalid += len(block) - len(decoded.encode("utf-8", "ignore"))
            if valid >= invalid:
                return "utf-8"
            western = western and not _NOT_WESTERN.search(block)
        if not invalid or (valid and western):  # in a mixed file, the lines that are not UTF-8 are bad rows
            return "utf-8"
        if not western:
            raise UserError(
                f"{self.name} is not UTF-8, and does not look like Windows-1252. Save it as UTF-8, "
                "or name its encoding, as in dataset.encoding=cp1251, mac_roman or shift_jis."
            )
        self.note("is not UTF-8, and was read as Windows-1252. If it is something else, set dataset.encoding")
        return "cp1252"
