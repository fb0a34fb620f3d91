"""One data set's examples on disk: three flat arrays that are mapped into memory, and a note of how they came about."""

import dataclasses
import json
import os
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash

from ftkit.data.example import IGNORED, Example
from ftkit.data.rows import Tally, place

RECORD = np.dtype(
    [
        ("digest", "<u8"),  # of the ids and labels
        ("line", "<i8"),
        ("item", "<i8"),
        ("file", "<i4"),
        ("length", "<i4"),
        ("supervised", "<i4"),
        ("opens_group", "?"),
    ]
)
_ARRAYS = {"records": RECORD, "ids": np.dtype("<i4"), "labels": np.dtype("<i4")}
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

    def add(self, group: list[Example], file: int, line: int, item: int) -> None:
        for position, example in enumerate(group):
            ids, labels = (array.astype("<i4", copy=False).tobytes() for array in (example.input_ids, example.labels))
            supervised = int(np.count_nonzero(example.labels[self._first_predicted :] != IGNORED))
            digest = xxhash.xxh3_64_intdigest(ids + labels)
            self._records.append((digest, line, item, file, len(example.input_ids), supervised, position == 0))
            self._ids.append(ids)
            self._labels.append(labels)

    def finish(self) -> Block:
        records = np.array(self._records, RECORD).tobytes()
        return {"records": records, "ids": b"".join(self._ids), "labels": b"".join(self._labels)}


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
        fields = json.loads((folder / "manifest.json").read_bytes())
        self.manifest = Manifest(**fields | {"tally": Tally(**fields["tally"])})
        if any((folder / name).stat().st_size != size for name, size in self.manifest.sizes.items()):
            raise ValueError(f"{folder} is incomplete")
        self.records, self._ids, self._labels = (
            np.asarray(np.memmap(folder / name, kind, "r")) if self.manifest.sizes[name] else np.empty(0, kind)
            for name, kind in _ARRAYS.items()
        )
        self._offsets = np.concatenate([[0], np.cumsum(self.records["length"], dtype=np.int64)])

    def example(self, index: int) -> Example:
        start, stop = self._offsets[index : index + 2]
        return Example(self._ids[start:stop].astype(np.int64), self._labels[start:stop].astype(np.int64))

    def origin(self, index: int) -> str:
        record = self.records[index]
        return place(self.manifest.files[record["file"]], int(record["line"]), int(record["item"]))
