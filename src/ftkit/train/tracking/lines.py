"""Reading a run's JSON Lines files, which may be growing or cut off. It imports no ML library."""

import json
from pathlib import Path
from typing import Any, BinaryIO

METRICS_FILE = "metrics.jsonl"
SAMPLES_FILE = "generated_samples.jsonl"
SAMPLE_TEXTS = ("origin", "prompt", "expected", "answer")

Line = dict[str, Any]


def parse_line(text: bytes) -> Line | None:
    """Parse one line of JSON. Return None for anything but an object with a valid `step`."""
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return line if isinstance(line, dict) and type(line.get("step")) is int and 0 <= line["step"] < 2**53 else None


def read_samples(folder: Path) -> list[Line]:
    """Return the sample generations in a run's folder, leaving out damaged lines."""
    file = folder / SAMPLES_FILE
    lines = filter(None, map(parse_line, file.read_bytes().split(b"\n") if file.is_file() else ()))
    return [
        {name: line[name] for name in ("step", *SAMPLE_TEXTS)}
        for line in lines
        if all(isinstance(line.get(name), str) for name in SAMPLE_TEXTS)
    ]


class Follower:
    """Tails a JSON Lines file, like `tail -f`.

    It holds the file open, so it never sees the one that a later start of the run puts in its place.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._rest = path, b""
        self._file: BinaryIO | None = None

    def new_lines(self) -> list[Line]:
        """Return the complete lines that were written since the last call."""
        if self._file is None:
            if not self._path.is_file():
                return []
            self._file = self._path.open("rb")
        *whole, self._rest = (self._rest + self._file.read()).split(b"\n")
        return list(filter(None, map(parse_line, whole)))

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
