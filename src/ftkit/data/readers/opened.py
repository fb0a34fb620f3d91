"""An open data file, decompressed and decoded."""

import codecs
import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import IO

from xopen import xopen

from ftkit.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, excerpt
from ftkit.errors import UserError

MAX_WHOLE_BYTES = 1 << 30  # of a file that cannot be streamed: a JSON document, or a compressed Parquet file
_BLOCK = 1 << 20
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


class OpenedFile:
    """Gives a file's content as bytes, text or lines. Each call starts again at the beginning."""

    def __init__(self, raw: IO[bytes], name: str, encoding: str | None) -> None:
        self.raw, self.name, self._given_encoding = raw, name, encoding
        self.inner_name = name  # of the file inside a zip archive
        self.share: float | None = None  # set by a reader that does not go through the file from start to end
        self.notes: list[str] = []  # how the file was read, where the user might expect otherwise

    def binary(self) -> IO[bytes]:
        """Return the decompressed content. Closing it leaves the file open."""
        stream = open(self.raw.fileno(), "rb", closefd=False)  # noqa: SIM115 - `raw` owns the descriptor
        stream.seek(0)
        if self.name.lower().endswith(".zip"):
            return self._only_member(zipfile.ZipFile(stream))
        if self.name.lower().endswith(".lz4"):
            import pyarrow

            return io.BufferedReader(pyarrow.CompressedInputStream(stream, "lz4"))
        return xopen(stream, "rb", threads=0)

    def _only_member(self, archive: zipfile.ZipFile) -> IO[bytes]:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(names) != 1 or archive.getinfo(names[0]).flag_bits & 1:
            raise UserError(f"{self.name} is an archive of several files, or has a password. Unpack it first.")
        self.inner_name = names[0]
        return archive.open(names[0])

    def check_size(self, advice: str) -> None:
        """Refuse a file of more than `MAX_WHOLE_BYTES` after decompression, without holding it in memory."""
        stream, size = self.binary(), 0
        while block := stream.read(_BLOCK):
            if (size := size + len(block)) > MAX_WHOLE_BYTES:
                raise UserError(f"{self.name} holds more than {MAX_WHOLE_BYTES >> 30} GiB. {advice}")

    def seekable(self) -> IO[bytes]:
        """Return the content for a format that is read from its end. A compressed one goes to a temporary file."""
        if isinstance(getattr(stream := self.binary(), "raw", None), io.FileIO):
            return stream
        self.check_size("Decompress it first.")
        copy = tempfile.TemporaryFile()  # noqa: SIM115 - it is deleted when its reader lets go of it
        shutil.copyfileobj(self.binary(), copy)
        copy.seek(0)
        return copy

    def text(self, errors: str = "strict") -> IO[str]:
        """Return the decoded content, with every kind of line end as a line feed."""
        encoding = self._encoding  # first, since finding it moves the file's position
        return io.TextIOWrapper(self.binary(), encoding, errors)

    def lines(self) -> Iterator[str | BadRow]:
        """Yield each line, or a `BadRow` in the place of one that is too long to hold."""
        stream = self.text()
        while line := stream.readline(MAX_ROW_CHARACTERS + 1):
            if len(line) <= MAX_ROW_CHARACTERS:
                yield line
                continue
            yield BadRow(TOO_LARGE)
            while line and not line.endswith("\n"):
                line = stream.readline(_BLOCK)

    def undecodable(self) -> UserError:
        """Return the error for a file whose `text` raised a UnicodeError. It names the first line at fault."""
        # A file may hold the replacement character itself, so a second reading shows where the decoder put it.
        suspects = dict(islice(((n, line) for n, line in enumerate(self.text("replace"), 1) if "\ufffd" in line), 1000))
        ignoring = enumerate(self.text("ignore"), 1)
        number = next((n for n, line in ignoring if suspects.get(n, line) != line), max(suspects, default=1))
        line = suspects.get(number, "")
        near = line[max(line.find("\ufffd") - 20, 0) :].strip()
        return UserError(
            f"{self.name}:{number}: the text {excerpt(near)} is not valid {self._encoding}. Save the file as UTF-8, or "
            "name its encoding: dataset.encoding=cp1252 for Western European text from Windows, cp1250 for Central "
            "European, cp1251 for Cyrillic, or any other that Python knows."
        )

    def share_read(self) -> float:
        """Return how much of the file its reader has handed on, from 0 to 1."""
        if self.share is not None:
            return self.share
        return os.lseek(self.raw.fileno(), 0, os.SEEK_CUR) / max(os.fstat(self.raw.fileno()).st_size, 1)

    def note(self, text: str) -> None:
        """Add a warning about this file to the data summary."""
        if (note := f"{self.name}: {text}") not in self.notes[-1:]:
            self.notes.append(note)

    @cached_property
    def _encoding(self) -> str:
        """The byte-order mark's encoding, else the user's, else UTF-8. No guess among 8-bit encodings is safe."""
        head = self.binary().read(4096)
        if marked := next((name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None):
            return marked
        if self._given_encoding is not None:
            try:
                "a".encode(self._given_encoding)
            except LookupError as error:
                raise UserError(f"dataset.encoding={self._given_encoding} is unknown. Try one like cp1251.") from error
            return self._given_encoding
        if head.count(0) > len(head) // 50 + 1:  # zero bytes are valid UTF-8, so decoding would not notice
            raise UserError(
                f"{self.name}:1: this is not UTF-8 text. Save it as JSON Lines, CSV, xlsx or Parquet. For UTF-16 "
                "without a byte-order mark, set dataset.encoding=utf-16-le or utf-16-be."
            )
        return "utf-8"
