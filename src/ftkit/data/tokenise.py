"""One data set, from its files to a store: out of the cache, or read and encoded now."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator
from functools import partial
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ftkit.data import remarks
from ftkit.data.cache import digest, file_digest, open_or_build
from ftkit.data.detect import Layout, detect, known_names
from ftkit.data.encode import Encoder, Task
from ftkit.data.locate import DataFile, Located, Part
from ftkit.data.progress import TokenisingProgress
from ftkit.data.readers.any_file import read_rows
from ftkit.data.readers.opened import OpenedFile
from ftkit.data.rows import BadRow, Row, Transformed, place
from ftkit.data.store import Manifest, Store, StoreWriter
from ftkit.data.workers import encode_in_order
from ftkit.errors import UserError

TASK_ROWS = 256
_IMAGE_TASK_ROWS = 32
_TASK_CHARACTERS = 1 << 20
_ROWS_TO_DETECT = 64
_MAX_NOTES = 20


def tokenise(located: Located, encoder: Encoder) -> Store:
    files = [file for part in located.parts for file in part.files]
    before = _states(files)

    def build(folder: Path) -> None:
        _Reading(located, encoder).write(folder)
        if changed := [file.name for file, old, new in zip(files, before, _states(files), strict=True) if old != new]:
            raise UserError(f"{changed[0]} changed while it was read. Start again when it is complete.")

    store = open_or_build(_key(located, encoder), build)
    store.processor = encoder.processor
    return store


@contextlib.contextmanager
def _naming(file: DataFile) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {file.name}: {error.strerror or error}.") from error


def _states(files: list[DataFile]) -> list[tuple[int, int, int, int]]:
    states = []
    for file in files:
        with _naming(file):
            state = file.path.stat()
        states.append((state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns))
    return states


def _key(located: Located, encoder: Encoder) -> str:
    contents = []
    for file in (file for part in located.parts for file in part.files):
        with _naming(file):
            contents.append((file.name, file_digest(file.path), encoder.source.model_sees and _folder(file)))
    return digest(
        {
            "files": contents,
            "source": dataclasses.asdict(encoder.source) | {"path_key": None, "split_key": None},
            "encoder": [encoder.vocabulary, encoder.added_tokens, encoder.pairs, encoder.special_ids],
            "transform": encoder.transform and encoder.transform.digest,
            "processor": encoder.processor.state,
            "tokenizer": None if encoder.tokenizer is None else _tokenizer_state(encoder.tokenizer),
            "code": [file_digest(file) for file in sorted(Path(__file__).parent.rglob("*.py"))],
            "libraries": [version(name) for name in ("transformers", "tokenizers", "jinja2")],
        }
    )


def _folder(file: DataFile) -> Path:
    """Where its rows' relative paths start."""
    return file.path.absolute().parent


def _tokenizer_state(tokenizer: Any) -> list[Any]:
    tokenizer("a")  # settles the padding and truncation that the backend's state includes
    rules = (
        tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else [tokenizer.get_vocab(), tokenizer.init_kwargs]
    )
    named = tokenizer.special_tokens_map
    return [type(tokenizer).__name__, rules, tokenizer.chat_template, named, tokenizer.split_special_tokens]


class _Reading:
    def __init__(self, located: Located, encoder: Encoder) -> None:
        self._located, self._encoder, self._source = located, encoder, encoder.source
        self._known = known_names(self._source)
        files = [file for part in located.parts for file in part.files]
        self._manifest = Manifest([file.name for file in files])
        self._total_bytes = max(sum(file.path.stat().st_size for file in files), 1)
        self._done_bytes, self._share = 0, 0.0

    def write(self, folder: Path) -> None:
        with StoreWriter(folder) as writer, contextlib.closing(TokenisingProgress()) as progress:
            for encoded in encode_in_order(self._encoder, self._tasks()):
                writer.write(encoded.block)
                self._manifest.tally.merge(encoded.tally)
                self._manifest.has_chats |= encoded.has_chats
                progress.update(self._manifest.rows, self._share)
            self._manifest.layouts = list(dict.fromkeys(self._manifest.layouts))
            if (more := len(self._manifest.notes) - _MAX_NOTES) > 0:
                self._manifest.notes[_MAX_NOTES:] = [f"and {more:,} more notes like these"]
            writer.finish(self._manifest)

    @contextlib.contextmanager
    def _open(self, file: DataFile) -> Iterator[tuple[OpenedFile, Iterator[Row]]]:
        with _naming(file), file.path.open("rb", buffering=0) as raw:
            opened = OpenedFile(raw, file.name, self._source.encoding)
            yield opened, read_rows(opened, self._known, self._located.sheet, whole=bool(self._source.transform))

    def _count(self, part: Part) -> int:
        total = 0
        for file in part.files:
            with self._open(file) as (_, rows):
                total += sum(1 for _ in rows)
        return total

    def _tasks(self) -> Iterator[Task]:
        file_index = 0
        for part in self._located.parts:
            start, stop = part.rows.bounds(partial(self._count, part))
            position = 0
            for index, file in enumerate(part.files, file_index):
                if stop is not None and position >= stop:
                    break
                with self._open(file) as (opened, rows):
                    head = self._head(rows)
                    layout = self._layout(head, opened)
                    size = _IMAGE_TASK_ROWS if layout and "images" in layout.columns else TASK_ROWS
                    for batch in _batches(islice(chain(head, rows), None if stop is None else stop - position), size):
                        wanted, position = batch[max(start - position, 0) :], position + len(batch)
                        read = (self._done_bytes + os.lseek(opened.raw.fileno(), 0, os.SEEK_CUR)) / self._total_bytes
                        self._share = max(read, position / stop if stop else 0)
                        self._manifest.rows += len(wanted)
                        if wanted and layout:
                            yield Task(index, file.name, layout, wanted, _folder(file))
                        elif wanted:
                            first = place(file.name, wanted[0].line, wanted[0].item)
                            self._manifest.tally.add(remarks.FILTERED, first, len(wanted))
                    self._manifest.notes += opened.notes
                self._done_bytes += file.path.stat().st_size
            file_index += len(part.files)

    def _head(self, rows: Iterator[Row]) -> list[Row]:
        """The rows that show the layout. They keep what the transform made of them, so that it sees each row once."""
        if self._encoder.transform is None:
            return list(islice(rows, _ROWS_TO_DETECT))
        head, kept = [], 0
        for row in rows:
            try:
                head.append(row._replace(value=Transformed(columns := self._encoder.columns(row))))
                kept += columns is not None
            except BadRow as fault:
                head.append(row._replace(value=BadRow(str(fault))))
                kept += 1
            if kept == _ROWS_TO_DETECT or (kept and len(head) > TASK_ROWS):
                break
        return head

    def _layout(self, head: list[Row], file: OpenedFile) -> Layout | None:
        """From the columns of the first rows together, since a row may leave out those that it does not need."""
        if not head:
            file.note("holds no rows")
            return None
        names: dict[str, None] = {}
        faults = []
        for row in head:
            try:
                names |= dict.fromkeys(map(str, self._encoder.columns(row) or ()))
            except BadRow as fault:
                faults.append(f"{place(file.name, row.line, row.item)}: {fault}")
        if not names and faults:
            raise UserError(faults[0])
        if all(row.value == Transformed(None) for row in head):
            return None
        subject = f"{file.name}, after {self._source.key('transform')}," if self._source.transform else file.name
        layout = detect(list(names), self._source, subject)
        self._manifest.layouts.append(layout.description)
        if layout.unread_images:
            why = f"{layout.format} rows take none" if self._source.model_sees else "the model has no vision encoder"
            file.note(f"has the column {layout.unread_images}, and no image is trained on: {why}")
        self._manifest.has_pairs |= layout.family == "preference"
        return layout


def _bytes_in(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_bytes_in, value.values()))
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int):
        return sum(map(_bytes_in, value))
    return len(value) if isinstance(value, bytes) else 0


def _batches(rows: Iterable[Row], most: int) -> Iterator[list[Row]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        values = row.value.values() if isinstance(row.value, dict) else [row.value]
        size += sum(len(value) for value in values if isinstance(value, str | list)) + _bytes_in(row.value)
        if len(batch) == most or size > _TASK_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
