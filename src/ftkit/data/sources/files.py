"""The files that hold a data set's rows, on this machine, and opening them."""

import contextlib
import os
import posixpath
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ftkit.data.readers.any_file import read_rows
from ftkit.data.readers.opened import OpenedFile
from ftkit.data.rows import Row
from ftkit.data.sources.card import Converted
from ftkit.data.sources.splits import Slice
from ftkit.errors import UserError
from ftkit.runtime.hub import Repository


@dataclass(frozen=True)
class HubFile:
    """A file in a data set's repository."""

    repository: Repository
    commit: str
    name: str

    @property
    def path(self) -> Path:
        """Where it lies once it is downloaded."""
        return self.repository.snapshot(self.commit) / self.name

    def download_images(self, paths: Iterable[str]) -> dict[str, str]:
        """Download the images that its rows name, and map each path that the repository has to the local file.

        A path counts from this file's folder, or else from the repository's root.
        """
        choices = {path: self._places_of(path) for path in paths}
        self.repository.download_any(self.commit, list(choices.values()))
        root = self.repository.snapshot(self.commit)
        found = ((path, root / name) for path, names in choices.items() for name in reversed(names))
        return {path: str(file) for path, file in found if os.path.isfile(file)}

    def _places_of(self, path: str) -> list[str]:
        folders = dict.fromkeys([posixpath.dirname(self.name), ""])
        names = (posixpath.normpath(posixpath.join(folder, path.replace("\\", "/"))) for folder in folders)
        return [name for name in names if not name.startswith(("/", "../")) and name.isprintable()]


@dataclass(frozen=True)
class DataFile:
    """A file of rows."""

    path: Path
    name: str  # as messages show it
    original: Path | None = None  # of a file that `datasets` has converted
    converted: Converted | None = None  # keeps `path` in the cache
    on_hub: HubFile | None = None

    @property
    def folder(self) -> Path:
        """The folder from which its rows' relative paths count."""
        return (self.original or self.path).absolute().parent

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Turn an OSError into a `UserError` that names the file."""
        try:
            yield
        except OSError as error:
            raise UserError(f"Cannot read {self.name}: {error.strerror or error}.") from error

    @contextlib.contextmanager
    def open(
        self, encoding: str | None, known: Collection[str], sheet: str | None, wanted: Collection[str] | None
    ) -> Iterator[tuple[OpenedFile, Iterator[Row]]]:
        """Yield the open file and its rows. The arguments are those of `OpenedFile` and `read_rows`."""
        with self.naming_errors(), self.path.open("rb", buffering=0) as raw:
            opened = OpenedFile(raw, self.name, encoding)
            yield opened, read_rows(opened, known, sheet, wanted)

    def count_rows(self, encoding: str | None, known: Collection[str], sheet: str | None) -> int:
        with self.open(encoding, known, sheet, known) as (_, rows):
            return sum(1 for _ in rows)


@dataclass(frozen=True)
class Part:
    """One term of a split such as `train[:95%]+test`: some files, one after the other, and a slice of their rows."""

    files: tuple[DataFile, ...]
    rows: Slice


@dataclass(frozen=True)
class Located:
    """All that a data set's path and split stand for."""

    parts: tuple[Part, ...]
    sheet: str | None = None
    unused: tuple[str, ...] = ()  # files beside them that are not read

    @property
    def files(self) -> list[DataFile]:
        return [file for part in self.parts for file in part.files]
