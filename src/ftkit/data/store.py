"""One data set's tokenised examples on disk: flat, memory-mapped arrays, and a manifest."""

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ftkit.data.example import IGNORED, Continued, Example
from ftkit.data.images.files import SeenFile
from ftkit.data.images.image import Image
from ftkit.data.images.processor import Processor
from ftkit.data.row_values import RowValues
from ftkit.data.rows import Tally, place

RECORD = np.dtype(
    [
        ("digest", "<u8"),  # of the ids, labels and images
        ("prompt", "<u8"),  # a checksum of its row's prompt or document, by which rows are held out
        ("line", "<i8"),
        ("item", "<i8"),
        ("file", "<i4"),
        ("length", "<i4"),
        ("supervised", "<i4"),
        ("opens_group", "?"),
        ("images", "<i4"),
        ("history", "<i4"),  # its first tokens, which are the last so far in "histories" and are not in "ids"
        ("new_history", "<i4"),  # how many of those it has added there
        ("new_row", "<i4"),  # the bytes that it has added to "rows", whose last so far are its row's values
    ]
)
_IMAGE = np.dtype(
    [("start", "<i4"), ("stop", "<i4"), ("digest", "<u8"), ("size", "<i8"), ("is_path", "?"), ("grid_width", "<i4")]
)
_ARRAYS = {"records": RECORD, "ids": np.dtype("<i4"), "labels": np.dtype("<i4"), "images": _IMAGE}
# Each image's path, or its file where the row held that; and a line of JSON for each `SeenFile`.
_ARRAYS |= {"image_sources": np.dtype("u1"), "seen_files": np.dtype("u1"), "histories": np.dtype("<i4")}
_ARRAYS |= {"rows": np.dtype("u1")}  # each row's `RowValues`, where they are kept
Block = dict[str, bytes]  # for each array, the bytes that some rows add to it
PROGRESS_FILE = ".progress"  # in the folder of a store that is not finished


@dataclass
class Manifest:
    """What a store was made from, and what was found on the way."""

    files: list[str] = field(default_factory=list)
    layouts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    rows: int = 0
    has_chats: bool = False
    has_raw_prompts: bool = False  # prompts and completions that are joined without a chat template
    has_pairs: bool = False
    has_token_rows: bool = False
    trains_prompts: bool = False  # by a `train_from_message` column
    system_prompts: list[str | None] = field(default_factory=list)  # the first two different ones; None for none
    # The tokenizer's added tokens that occur in chats, outside their images, and those among them that are supervised.
    chat_tokens: list[int] = field(default_factory=list)
    written_chat_tokens: list[int] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Manifest":
        return dataclasses.replace(cls(**fields), tally=Tally(**fields["tally"]))

    def note_chat(self, system_prompt: str | None) -> None:
        """Record that a row is a chat that opens with this system prompt."""
        self.has_chats = True
        if len(self.system_prompts) < 2 and system_prompt not in self.system_prompts:
            self.system_prompts.append(system_prompt)

    def merge(self, later: "Manifest") -> None:
        """Add what was found while encoding later rows."""
        self.rows += later.rows
        self.tally.merge(later.tally)
        self.has_chats |= later.has_chats
        self.has_raw_prompts |= later.has_raw_prompts
        self.system_prompts = list(dict.fromkeys([*self.system_prompts, *later.system_prompts]))[:2]
        self.chat_tokens = sorted({*self.chat_tokens, *later.chat_tokens})
        self.written_chat_tokens = sorted({*self.written_chat_tokens, *later.written_chat_tokens})


class BlockBuilder:
    """Collects the examples of some rows as the bytes of a `Block`. Labels count from `first_predicted`."""

    def __init__(self, first_predicted: int = 1) -> None:
        self._first_predicted = first_predicted
        self._records: list[tuple[int, ...]] = []
        self._ids: list[bytes] = []
        self._labels: list[bytes] = []
        self._images: list[tuple[int, ...]] = []
        self._sources: list[bytes] = []
        self._histories: list[bytes] = []
        self._rows: list[bytes] = []
        self._ignored = np.empty(0, "<i4")

    def add(self, group: list[Example], prompt: int, file: int, line: int, item: int, row: bytes = b"") -> None:
        """Add examples that are held out together, with the hash of their prompt and the place of their row.

        `row` is its `RowValues` as bytes. Examples that are added without have the same as the ones before them.
        """
        self._rows.append(row)
        kept = 0  # the tokens of this group's history that the block has
        for position, example in enumerate(group):
            ids, labels = (array.astype("<i4", copy=False).tobytes() for array in (example.input_ids, example.labels))
            supervised = int(np.count_nonzero(example.labels[self._first_predicted :] != IGNORED))
            if isinstance(example, Continued):
                shared, digest = len(example.history), self._digest_after(example.history, ids, labels)
                self._histories.append(example.history[kept:].astype("<i4").tobytes())
                history, kept = (shared, shared - kept), shared
            else:
                digest = xxhash.xxh3_64_intdigest(ids + labels + b"".join(map(self._add_image, example.images)))
                history = (0, 0)
            sizes = (history[0] + len(example.input_ids), supervised, position == 0, len(example.images))
            self._records.append((digest, prompt, line, item, file, *sizes, *history, 0 if position else len(row)))
            self._ids.append(ids)
            self._labels.append(labels)

    def _digest_after(self, history: np.ndarray, ids: bytes, labels: bytes) -> int:
        """Hash a `Continued` example as if it were written out, without copying its history."""
        if len(self._ignored) < len(history):
            self._ignored = np.full(2 * len(history), IGNORED, "<i4")
        state = xxhash.xxh3_64()
        for piece in (history.astype("<i4", copy=False).data, ids, self._ignored[: len(history)].data, labels):
            state.update(piece)
        return state.intdigest()

    def _add_image(self, image: Image) -> bytes:
        """Add an image, and return its part in the example's digest."""
        self._sources.append(os.fsencode(image.source) if isinstance(image.source, str) else bytes(image.source))
        self._images.append(
            (
                image.start,
                image.stop,
                image.digest,
                len(self._sources[-1]),
                isinstance(image.source, str),
                image.grid_width,
            )
        )
        return image.digest.to_bytes(8, "little") + image.processor.salt

    def finish(self, seen: Iterable[SeenFile] = ()) -> Block:
        """Return the block. `seen` holds the image files that were looked at, for `images_are_unchanged`."""
        return {
            "records": np.array(self._records, RECORD).tobytes(),
            "ids": b"".join(self._ids),
            "labels": b"".join(self._labels),
            "images": np.array(self._images, _IMAGE).tobytes(),
            "histories": b"".join(self._histories),
            "rows": b"".join(self._rows),
            "image_sources": b"".join(self._sources),
            "seen_files": "".join(json.dumps(file) + "\n" for file in seen).encode(),
        }


class StoreWriter(ExitStack):
    """Appends blocks to a store's files, and can go on where an interrupted writer last saved its progress.

    `resumed` is the state that was saved then, or None if the files start empty.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._files = {name: self.enter_context((folder / name).open("a+b")) for name in _ARRAYS}
        self._hashes = {name: xxhash.xxh3_128() for name in _ARRAYS}
        self.resumed: Any = None
        try:
            self._resume(json.loads((folder / PROGRESS_FILE).read_bytes()))
        except (OSError, ValueError, KeyError, TypeError):
            self.start_again()

    def _resume(self, progress: dict[str, Any]) -> None:
        """Cut the files back to the saved sizes and verify them, since saving does not wait for the disk."""
        for name, file in self._files.items():
            file.truncate(progress["sizes"][name])
            file.seek(0)
            while block := file.read(1 << 20):
                self._hashes[name].update(block)
            if self._hashes[name].hexdigest() != progress["hashes"][name]:
                raise ValueError(f"{name} is damaged")
        self.resumed = progress["state"]

    def start_again(self) -> None:
        """Empty the files, and forget any saved progress."""
        (self._folder / PROGRESS_FILE).unlink(missing_ok=True)
        self.resumed = None
        for name, file in self._files.items():
            file.truncate(0)
            file.seek(0)
            self._hashes[name].reset()

    def write(self, block: Block) -> None:
        for name, content in block.items():
            self._files[name].write(content)
            self._hashes[name].update(content)

    def seen_files(self) -> Iterator[SeenFile]:
        """Yield the image files of the examples that were written before this writer began."""
        return _parse_seen((self._folder / "seen_files").read_bytes())

    def save_progress(self, state: Any) -> None:
        """Let a later writer go on from here. `state` must fit in JSON."""
        for file in self._files.values():
            file.flush()
        sizes = {name: file.tell() for name, file in self._files.items()}
        hashes = {name: own.hexdigest() for name, own in self._hashes.items()}
        aside = self._folder / f"{PROGRESS_FILE}.new"
        aside.write_text(json.dumps({"sizes": sizes, "hashes": hashes, "state": state}))
        aside.replace(self._folder / PROGRESS_FILE)

    def finish(self, manifest: Manifest) -> None:
        """Write the manifest and sync every file, so that a power cut cannot leave wrong content of the right size."""
        manifest.sizes = {name: file.tell() for name, file in self._files.items()}
        note = self.enter_context((self._folder / "manifest.json").open("wb"))
        note.write(json.dumps(dataclasses.asdict(manifest)).encode())
        for file in (*self._files.values(), note):
            file.flush()
            os.fsync(file.fileno())
        (self._folder / PROGRESS_FILE).unlink(missing_ok=True)


class Store:
    """Reads examples by index from a finished store. `records` has a `RECORD` for each."""

    def __init__(self, folder: Path) -> None:
        """Map the folder's files. Raises OSError or ValueError when it does not hold a whole store."""
        self.processor: Processor | None = None  # for its images
        self.manifest = Manifest.from_json(json.loads((folder / "manifest.json").read_bytes()))
        if any((folder / name).stat().st_size != size for name, size in self.manifest.sizes.items()):
            raise ValueError(f"{folder} is incomplete")
        self.records, self._ids, self._labels, self._images, self._sources, self._seen, self._histories, self._rows = (
            np.asarray(np.memmap(folder / name, kind, "r")) if self.manifest.sizes[name] else np.empty(0, kind)
            for name, kind in _ARRAYS.items()
        )
        self._offsets = _starts(self.records["length"] - self.records["history"])
        self._history_ends = _starts(self.records["new_history"])[1:] if len(self._histories) else None
        self._row_ends = _starts(self.records["new_row"]) if len(self._rows) else None
        self._source_offsets = _starts(self._images["size"])
        self._image_offsets = _starts(self.records["images"]) if len(self._images) else None

    @property
    def image_share(self) -> float:
        """The largest share of an example's tokens that stand for images."""
        if self._image_offsets is None:
            return 0.0
        tokens = np.diff(_starts(self._images["stop"] - self._images["start"])[self._image_offsets])
        return float((tokens / self.records["length"]).max())

    def seen_files(self) -> Iterator[SeenFile]:
        """Yield the image files that its rows name, as they were when it was built."""
        return _parse_seen(self._seen.tobytes())

    def example(self, index: int) -> Example:
        """Return a copy of an example, with int64 ids and labels of shape [length]."""
        start, stop = self._offsets[index : index + 2]
        ids, labels = (array[start:stop].astype(np.int64) for array in (self._ids, self._labels))
        if self._history_ends is not None and (shared := self.records["history"][index]):
            end = self._history_ends[index]
            ids, labels = (
                np.append(self._histories[end - shared : end], ids),
                np.append(np.full(shared, IGNORED), labels),
            )
        return Example(ids, labels, images=tuple(self._images_of(index)), row=self._row_of(index))

    def distinct_rows(self) -> tuple[list[RowValues], np.ndarray]:
        """Return the different values that its rows have, and each example's index among them. A row is one example."""
        assert self._row_ends is not None
        numbers: dict[bytes, int] = {}
        content, spans = self._rows.data, pairwise(self._row_ends.tolist())
        indices = [numbers.setdefault(bytes(content[start:end]), len(numbers)) for start, end in spans]
        return [RowValues(**json.loads(each)) for each in numbers], np.array(indices, np.int64)

    def _row_of(self, index: int) -> RowValues | None:
        if self._row_ends is None:
            return None
        end = self._row_ends[index + 1]
        start = self._row_ends[np.searchsorted(self._row_ends, end) - 1]
        return RowValues(**json.loads(self._rows[start:end].tobytes()) | {"origin": self.origin(index)})

    def _images_of(self, index: int) -> Iterator[Image]:
        """Yield an example's images, which are decoded only when they are used."""
        for number in () if self._image_offsets is None else range(*self._image_offsets[index : index + 2]):
            assert self.processor is not None
            start, stop, digest, _, is_path, grid_width = self._images[number].tolist()
            source = self._sources[slice(*self._source_offsets[number : number + 2])].data
            yield Image(
                start,
                stop,
                digest,
                os.fsdecode(bytes(source)) if is_path else source,
                self.processor,
                self.origin(index),
                grid_width,
            )

    def origin(self, index: int) -> str:
        """Return the place of an example's row, such as `chats.jsonl:17`."""
        record = self.records[index]
        return place(self.manifest.files[record["file"]], int(record["line"]), int(record["item"]))


def _parse_seen(lines: bytes) -> Iterator[SeenFile]:
    return (SeenFile(*json.loads(line)) for line in lines.splitlines())


def _starts(sizes: np.ndarray) -> np.ndarray:
    """Return the offsets of consecutive runs of these sizes, and the end of the last."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
