"""The kinds of data file, by suffix."""

from pathlib import PurePath

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip")
_KINDS = {
    "json": (".json", ".jsonl", ".ndjson", ".jsonlines"),
    "table": (".csv", ".tsv", ".tab"),
    "excel": (".xlsx", ".xlsm"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather"),
    "text": (".txt", ".text", ".md", ".rst"),
}


def kind_by_name(name: str) -> str | None:
    """Return the kind that a file's name states: `compressed` if it states no more, and None if none."""
    path = PurePath(name.lower())
    compressed = path.suffix in _COMPRESSED
    suffix = PurePath(path.stem).suffix if compressed else path.suffix
    return next((kind for kind, suffixes in _KINDS.items() if suffix in suffixes), "compressed" if compressed else None)
