"""Reading the wandb client's offline files, to find which rows the earlier starts of a run have logged.

The client buffers its rows, so a kill loses the last ones, and only its own files say which. It has no public reader
for them.
"""

import contextlib
import json
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ftkit.train.tracking.lines import Line

# A `.wandb` file is a LevelDB log: a header, then blocks that hold pieces of protobuf records.
_FILE_HEADER, _BLOCK = 7, 32768
_PIECE_HEADER = struct.Struct("<IHB")  # checksum, length, kind
_WHOLE, _LAST = 1, 4
_TRAINING, _VALIDATION = 0, 1


class Logged(NamedTuple):
    """The last row of metrics and the last table of samples that W&B has."""

    metrics: tuple[int, int] = (0, _TRAINING)  # as `position` gives it
    samples: int = 0  # a step

    @staticmethod
    def through(step: int) -> "Logged":
        """Return the rows that a start from this step finds. A new run has not logged its first validation yet."""
        return Logged((step, _VALIDATION), step) if step else Logged()

    def after(self, row: Line) -> "Logged":
        """Return the state once `row` has been logged too."""
        if any(name.partition(".")[0] == "samples" for name in row):
            return self._replace(samples=row["step"])
        return self._replace(metrics=position(row))


def position(line: Line) -> tuple[int, int]:
    """Order the lines of `metrics.jsonl`: a step's validation comes after the step."""
    return line["step"], _TRAINING if "lr" in line else _VALIDATION


class EarlierStarts:
    """The files that a W&B run's starts have left in some `wandb/` folders: one folder of the client's for each.

    A note of ours sums up some of them, since `wandb clean` deletes the client's files once they are synced.
    """

    def __init__(self, folders: Iterable[Path], run_id: str) -> None:
        self._folders, self._id, self._note = list(folders), run_id, f"ftkit-logged-{run_id}.json"
        self._noted: list[str] = []  # the starts that the note sums up

    def read(self, own_start: str) -> Logged:
        """Return how far the starts have logged, apart from the one whose folder is named `own_start`."""
        logged = Logged()
        for folder in self._folders:
            with contextlib.suppress(OSError, ValueError, TypeError):
                starts, (step, kind), samples = json.loads((folder / self._note).read_bytes())
                if len(starts) >= len(self._noted):
                    self._noted, logged = list(starts), Logged((int(step), int(kind)), int(samples))
        files = {file for folder in self._folders for file in folder.glob(f"*run-*-{self._id}/run-{self._id}.wandb")}
        for file in sorted(files, key=lambda file: file.parent.name.removeprefix("offline-")):  # by time
            if file.parent.name not in (*self._noted, own_start):
                self._noted.append(file.parent.name)
                for row in _history(file):
                    logged = logged.after(row)
        return logged

    def write_note(self, folder: Path, logged: Logged, *further_starts: str) -> None:
        (folder / self._note).write_text(json.dumps([[*self._noted, *further_starts], *logged]) + "\n")


def _history(file: Path) -> Iterator[Line]:
    """Yield the rows in a `.wandb` file. Their values stay JSON text, except for `step`."""
    from google.protobuf.message import DecodeError
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    with contextlib.suppress(DecodeError):  # a power cut can leave anything at the end
        for record in map(Record.FromString, _records(file.read_bytes())):
            row: dict[str, Any] = {
                ".".join(item.nested_key) or item.key: item.value_json for item in record.history.item
            }
            if row.get("step", "").isdecimal():
                yield row | {"step": int(row["step"])}


def _records(content: bytes) -> Iterator[bytes]:
    """Yield each record that is whole."""
    offset, record = _FILE_HEADER, b""
    while offset + _PIECE_HEADER.size <= len(content):
        if 0 < (left := -offset % _BLOCK) < _PIECE_HEADER.size:  # padding at a block's end
            offset += left
            continue
        _, length, kind = _PIECE_HEADER.unpack_from(content, offset)
        offset += _PIECE_HEADER.size + length
        record += content[offset - length : offset]
        if kind in (_WHOLE, _LAST) and offset <= len(content):
            yield record
            record = b""
