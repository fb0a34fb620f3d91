"""One data set's examples on disk: flat arrays that are mapped into memory, and a note of how they came about."""

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash

from ftkit.data.example import IGNORED, Example
from ftkit.data.images.files import SeenFile
from ftkit.data.images.image import Image
from ftkit.data.images.processor import Processor
from ftkit.data.rows import Tally, place

RECORD = np.dtype(
    [
        ("digest", "<u8"),  # of the ids, labels and images
        ("line", "<i8"),
        ("item", "<i8"),
        ("file", "<i4"),
        ("length", "<i4"),
        ("supervised", "<i4"),
        ("opens_group", "?"),
        ("images", "<i4"),
    ]
)
_IMAGE = np.dtype([("start", "<i4"), ("stop", "<i4"), ("digest", "<u8"), ("size", "<i8"), ("is_path", "?")])
_ARRAYS = {"records": RECORD, "ids": np.dtype("<i4"), "labels": np.dtype("<i4"), "images": _IMAGE}
# Each image's path, or its file where the row held that; and a line of JSON for each `SeenFile`.
_ARRAYS |= {"image_sources": np.dtype("u1"), "seen_files": np.dtype("u1")}
Block = dict[str, bytes]


@dataclass
class Manifest:
    files: list[str]
    layouts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    rows: int = 0
    has_chats: bool = False
    has_pairs: bool = False
    sizes: dict[str, int] = field(default_factory=dict)


class BlockBuilder:
    def __init__(self, first_predicted: int = 1) -> None:
        self._first_predicted = first_predicted
        self._records: list[tuple[int, ...]] = []
        self._ids: list[bytes] = []
        self._labels: list[bytes] = []
        self._images: list[tuple[int, ...]] = []
        self._sources: list[bytes] = []

    def add(self, group: list[Example], file: int, line: int, item: int) -> None:
        for position, example in enumerate(group):
            ids, labels = (array.astype("<i4", copy=False).tobytes() for array in (example.input_ids, example.labels))
            supervised = int(np.count_nonzero(example.labels[self._first_predicted :] != IGNORED))
            digest = xxhash.xxh3_64_intdigest(ids + labels + b"".join(map(self._add_image, example.images)))
            sizes = (len(example.input_ids), supervised, position == 0, len(example.images))
            self._records.append((digest, line, item, file, *sizes))
            self._ids.append(ids)
            self._labels.append(labels)

    def _add_image(self, image: Image) -> bytes:
        """Returns its part in the example's digest."""
        self._sources.append(os.fsencode(image.source) if isinstance(image.source, str) else bytes(image.source))
        self._images.append(
            (image.start, image.stop, image.digest, len(self._sources[-1]), isinstance(image.source, str))
        )
        return image.digest.to_bytes(8, "little") + image.processor.salt

    def finish(self, seen: Iterable[SeenFile] = ()) -> Block:
        return {
            "records": np.array(self._records, RECORD).tobytes(),
            "ids": b"".join(self._ids),
            "labels": b"".join(self._labels),
            "images": np.array(self._images, _IMAGE).tobytes(),
            "image_sources": b"".join(self._sources),
            "seen_files": "".join(json.dumps(file) + "\n" for file in seen).encode(),
        }


class StoreWriter(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._files = {name: self.enter_context((folder / name).open("wb")) for name in _ARRAYS}

    def write(self, block: Block) -> None:
        for name, content in block.items():
            self._files[name].write(content)

    def finish(self, manifest: Manifest) -> None:
        """Synced, so that a power cut cannot leave a store of the right size with the wrong content."""
        manifest.sizes = {name: file.tell() for name, file in self._files.items()}
        note = self.enter_context((self._folder / "manifest.json").open("wb"))
        note.write(json.dumps(dataclasses.asdict(manifest)).encode())
        for file in (*self._files.values(), note):
            file.flush()
            os.fsync(file.fileno())


class Store:
    def __init__(self, folder: Path) -> None:
        """Raises OSError or ValueError when the folder does not hold a whole store."""
        self.processor: Processor | None = None  # for its images
        fields = json.loads((folder / "manifest.json").read_bytes())
        self.manifest = Manifest(**fields | {"tally": Tally(**fields["tally"])})
        if any((folder / name).stat().st_size != size for name, size in self.manifest.sizes.items()):
            raise ValueError(f"{folder} is incomplete")
        self.records, self._ids, self._labels, self._images, self._sources, self._seen = (
            np.asarray(np.memmap(folder / name, kind, "r")) if self.manifest.sizes[name] else np.empty(0, kind)
            for name, kind in _ARRAYS.items()
        )
        self._offsets, self._source_offsets = _starts(self.records["length"]), _starts(self._images["size"])
        self._image_offsets = _starts(self.records["images"]) if len(self._images) else None

    @property
    def image_share(self) -> float:
        """The largest share of an example's tokens that stand for images."""
        if self._image_offsets is None:
            return 0.0
        tokens = np.diff(_starts(self._images["stop"] - self._images["start"])[self._image_offsets])
        return float((tokens / self.records["length"]).max())

    def images_are_unchanged(self) -> bool:
        return all(SeenFile(*json.loads(line)).is_unchanged() for line in self._seen.tobytes().splitlines())

    def example(self, index: int) -> Example:
        start, stop = self._offsets[index : index + 2]
        ids, labels = (array[start:stop].astype(np.int64) for array in (self._ids, self._labels))
        return Example(ids, labels, images=tuple(self._images_of(index)))

    def _images_of(self, index: int) -> Iterator[Image]:
        for number in () if self._image_offsets is None else range(*self._image_offsets[index : index + 2]):
            assert self.processor is not None
            start, stop, digest, _, is_path = self._images[number].tolist()
            source = self._sources[slice(*self._source_offsets[number : number + 2])].data
            yield Image(
                start,
                stop,
                digest,
                os.fsdecode(bytes(source)) if is_path else source,
                self.processor,
                self.origin(index),
            )

    def origin(self, index: int) -> str:
        record = self.records[index]
        return place(self.manifest.files[record["file"]], int(record["line"]), int(record["item"]))


def _starts(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
