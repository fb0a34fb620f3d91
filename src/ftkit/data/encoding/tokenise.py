"""Tokenising one data set into a store, or finding that store in the cache."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ftkit.data import remarks
from ftkit.data.cache import digest, file_digest, file_digests, file_state, images_are_unchanged, open_or_build
from ftkit.data.encoding.encode import Encoder, Task
from ftkit.data.encoding.progress import TokenisingProgress
from ftkit.data.encoding.workers import encode_in_order
from ftkit.data.formats.detect import Layout, detect, known_names
from ftkit.data.formats.labelled import USUAL_NAMES, detect_labelled
from ftkit.data.formats.other_columns import CHECKED
from ftkit.data.readers.opened import OpenedFile
from ftkit.data.rows import BadRow, Row, Transformed, place, size_of
from ftkit.data.sources.files import Located, Part
from ftkit.data.store import Manifest, Store, StoreWriter
from ftkit.errors import UserError
from ftkit.runtime.job_progress import record_progress

TASK_ROWS = 256
SECONDS_BETWEEN_SAVES = 1.0
_IMAGE_TASK_ROWS = 32
_TASK_CHARACTERS = 1 << 20
_ROWS_TO_DETECT = 64
_MAX_NOTES = 20


def tokenise(located: Located, encoder: Encoder) -> Store:
    """Return the examples of the located rows. They are encoded only if the cache lacks them."""
    states = [file_state(file.path) for file in located.files]

    def check_unchanged() -> None:
        for file, state in zip(located.files, states, strict=True):
            if file_state(file.path) != state:
                raise UserError(f"{file.name} changed while it was read. Start again when it is complete.")

    key = _key(located, encoder)
    store = open_or_build(key, partial(_build, located, encoder, key, check_unchanged))
    store.processor = encoder.processor
    return store


def _build(located: Located, encoder: Encoder, key: str, check_unchanged: Callable[[], None], folder: Path) -> None:
    """Encode the rows into a store in the folder, from where an interrupted build got to.

    The rows before that point are read again, which is quick, and are not encoded.
    """
    reader = _TaskReader(located, encoder)
    with StoreWriter(folder) as writer, contextlib.closing(TokenisingProgress()) as progress:
        if writer.resumed and not images_are_unchanged(writer.seen_files(), key):
            writer.start_again()
        done, found = (writer.resumed[0], Manifest.from_json(writer.resumed[1])) if writer.resumed else (0, Manifest())
        if done:
            progress.say(f"Tokenising goes on after row {found.rows:,}, where it was stopped.")
        next_save = time.monotonic() + SECONDS_BETWEEN_SAVES
        for encoded in encode_in_order(encoder, islice(reader.tasks(), done, None)):
            writer.write(encoded.block)
            found.merge(encoded.found)
            done += 1
            progress.update(found.rows, reader.share)
            if time.monotonic() >= next_save:
                check_unchanged()
                writer.save_progress([done, dataclasses.asdict(found)])
                record_progress(f"tokenise {key}", done)
                next_save = time.monotonic() + SECONDS_BETWEEN_SAVES
        check_unchanged()
        reader.manifest.merge(found)
        writer.finish(reader.manifest)


def _key(located: Located, encoder: Encoder) -> str:
    """Return the cache's key: a hash of all that decides the examples."""
    for file in located.files:
        with file.naming_errors():
            file.path.open("rb").close()
    contents = zip(located.files, file_digests([file.path for file in located.files]), strict=True)
    return digest(
        {
            "files": [(file.name, content, encoder.source.model_sees and file.folder) for file, content in contents],
            "slices": [dataclasses.asdict(part.rows) for part in located.parts],
            "source": dataclasses.asdict(encoder.source) | {"path_key": None, "split_key": None},
            "encoder": [encoder.vocabulary, encoder.added_tokens, encoder.pairs, encoder.special_ids],
            "transform": encoder.transform and encoder.transform.digest,
            "processor": encoder.processor.state,
            "tokenizer": None if encoder.tokenizer is None else _tokenizer_state(encoder.tokenizer),
            "code": [file_digest(file) for file in sorted(Path(__file__).parents[1].rglob("*.py"))],
            "libraries": [version(name) for name in ("transformers", "tokenizers", "jinja2")],
        }
    )


def _tokenizer_state(tokenizer: Any) -> list[Any]:
    """Return all that decides which tokens the tokenizer gives for a text or a chat."""
    tokenizer("a")  # settles the padding and truncation that the backend's state includes
    rules = (
        tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else [tokenizer.get_vocab(), tokenizer.init_kwargs]
    )
    named = tokenizer.special_tokens_map
    return [type(tokenizer).__name__, rules, tokenizer.chat_template, named, tokenizer.split_special_tokens]


class _TaskReader:
    """Reads a data set's files, and cuts their rows into tasks for the encoder. The same files give the same tasks.

    `manifest` fills with what the reading finds, and `share` is how much of the data has been read, from 0 to 1.
    """

    def __init__(self, located: Located, encoder: Encoder) -> None:
        self._located, self._encoder, self._source = located, encoder, encoder.source
        self._known = known_names(self._source) | (USUAL_NAMES if self._source.labelled else set())
        reads_any_column = self._source.transform or self._source.keeps_rows or self._source.labelled
        self._wanted = None if reads_any_column else self._known | CHECKED | {"image", "images"}
        self._total_bytes = max(sum(file.path.stat().st_size for file in located.files), 1)
        self._done_bytes = 0
        self.manifest, self.share = Manifest([file.name for file in located.files]), 0.0

    def tasks(self) -> Iterator[Task]:
        """Yield the tasks of all files in order. `manifest` is complete after the last."""
        first_file = 0
        for part in self._located.parts:
            yield from self._tasks_of(part, first_file)
            first_file += len(part.files)
        self.manifest.layouts = list(dict.fromkeys(self.manifest.layouts))
        if (more := len(self.manifest.notes) - _MAX_NOTES) > 0:
            self.manifest.notes[_MAX_NOTES:] = [f"and {more:,} more notes like these"]

    def _tasks_of(self, part: Part, first_file: int) -> Iterator[Task]:
        """Yield the tasks for the part's slice of its files' rows."""
        how = (self._source.encoding, self._known, self._located.sheet)
        start, stop = part.rows.bounds(lambda: sum(file.count_rows(*how) for file in part.files))
        position = 0
        for index, file in enumerate(part.files, first_file):
            if stop is not None and position >= stop:
                break
            with file.open(*how, self._wanted) as (opened, rows):
                head = self._head(rows)
                layout = self._layout(head, opened)
                size = _IMAGE_TASK_ROWS if layout and "images" in layout.columns else TASK_ROWS
                for batch in _batches(islice(chain(head, rows), None if stop is None else stop - position), size):
                    wanted, position = batch[max(start - position, 0) :], position + len(batch)
                    read = self._done_bytes + opened.share_read() * file.path.stat().st_size
                    self.share = max(read / self._total_bytes, position / stop if stop else 0)
                    if wanted and layout:
                        yield Task(index, file.name, layout, wanted, file.folder, file.on_hub)
                    elif wanted:
                        self.manifest.rows += len(wanted)
                        first = place(file.name, wanted[0].line, wanted[0].item)
                        self.manifest.tally.add(remarks.FILTERED, first, len(wanted))
                self.manifest.notes += opened.notes
            self._done_bytes += file.path.stat().st_size

    def _head(self, rows: Iterator[Row]) -> list[Row]:
        """Take the first rows, which show the layout. They keep the transform's result, so that it sees each once."""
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
        """Detect a file's format from its first rows. None if it has none, or the transform drops them all."""
        if not head:
            file.note("holds no rows")
            return None
        rows, faults = [], []
        for row in head:
            try:
                rows.append(self._encoder.columns(row) or {})
            except BadRow as fault:
                faults.append(f"{place(file.name, row.line, row.item)}: {fault}")
        if not any(rows) and faults:
            raise UserError(faults[0])
        if all(row.value == Transformed(None) for row in head):
            return None
        subject = f"{file.name}, after {self._source.key('transform')}," if self._source.transform else file.name
        find_columns = detect_labelled if self._source.labelled else detect
        layout = find_columns([self._source.without_ignored(row) for row in rows if row], self._source, subject)
        self.manifest.layouts.append(layout.description)
        if layout.unread_images and layout.family == "text":
            file.note(f"has the column {layout.unread_images}, and no image is trained on: text rows take none")
        self.manifest.has_pairs |= layout.has_pairs
        self.manifest.has_token_rows |= layout.family == "tokens"
        self.manifest.trains_prompts |= "train_from" in layout.columns
        return layout


def _batches(rows: Iterable[Row], most: int) -> Iterator[list[Row]]:
    """Group rows into lists of at most `most`, and of about a megabyte at most."""
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += size_of(row.value)
        if len(batch) == most or size > _TASK_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
