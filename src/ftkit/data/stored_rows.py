"""Writing rows from memory to a file in the cache, so that a run reads them, and resumes on them, like any file."""

import json
import os
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import PIL.Image

from ftkit.data.cache import cache_folder, digest, file_digest, open_entry
from ftkit.data.given_rows import iterate_rows
from ftkit.data.images.files import content_digest, reference_in
from ftkit.data.rows import MAX_NESTING, TOO_DEEP, plain_name
from ftkit.errors import UserError

_IMAGE_COLUMNS = ("image", "images")
_IMAGE_FIELDS = ("path", "image", "image_url", "url")  # of a message's part, or of datasets' image


@dataclass
class StoredRows:
    """A file of rows. The cache does not delete it while this object is alive."""

    file: Path


def store_rows(given: Any, name: str, image_column: str | None) -> StoredRows:
    """Write rows to the cache, as a file called `name`. The same rows give the same path."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="rows-", dir=cache_folder()) as temporary:
            file = _write(given, Path(temporary), name, image_column)  # its images are named after their content

            def move_into(folder: Path) -> None:
                for each in Path(temporary).iterdir():
                    each.rename(folder / each.name)

            return open_entry(digest([file.name, file_digest(file)]), move_into, lambda at: StoredRows(at / file.name))
    except OSError as error:
        raise UserError(f"Cannot write {name} to {cache_folder()}: {error}. FTKIT_CACHE chooses another.") from error


def _write(given: Any, folder: Path, name: str, image_column: str | None) -> Path:
    """Write a `Dataset` as Parquet, which keeps the names of its class labels, and anything else as JSON Lines."""
    columns = {*_IMAGE_COLUMNS, *([plain_name(image_column)] if image_column else [])}
    datasets = sys.modules.get("datasets")  # if it was never imported, these rows are not its own
    if datasets and isinstance(given, datasets.Dataset) and len(given) and _is_self_contained(given, columns):
        given.with_format(None).to_parquet(file := folder / f"{name}.parquet")
        return file
    with (file := folder / f"{name}.jsonl").open("w", encoding="utf-8") as stream:
        for index, row in enumerate(iterate_rows(given, name)):
            try:
                cells = {key: _as_json(value, folder, plain_name(key) in columns) for key, value in row.items()}
            except ValueError as error:
                raise UserError(f"Row {index} of {name}: {error}") from None
            stream.write(json.dumps(cells, default=str) + "\n")
    if not file.stat().st_size:
        raise UserError(f"{name} has no rows.")
    return file


def _is_self_contained(dataset: Any, image_columns: set[str]) -> bool:
    """Return whether a `Dataset`'s table is what it yields: no transform applies, and no path of an image is in it."""
    shows_all = dataset.format["type"] != "custom" and set(dataset.format["columns"]) == set(dataset.column_names)
    named = any(plain_name(name) in image_columns for name in dataset.column_names)
    return shows_all and not named and not any(f"'{name}'" in str(dataset.features) for name in _IMAGE_FIELDS[1:])


def _as_json(value: Any, folder: Path, is_image: bool, depth: int = 0) -> Any:
    """Return a cell as JSON's data. An image in memory becomes a file in `folder`, and a relative path absolute."""
    if depth > MAX_NESTING:
        raise ValueError(TOO_DEEP)
    if isinstance(value, PIL.Image.Image | bytes):
        content = reference_in(value, "")
        assert isinstance(content, bytes)
        (file := folder / f"image-{content_digest(content):016x}").write_bytes(content)
        return file.name
    if isinstance(value, Mapping):
        is_part = is_image or str(value.get("type")).startswith(("image", "input_image"))
        return {
            str(name): _as_json(item, folder, is_part and name in _IMAGE_FIELDS, depth + 1)
            for name, item in value.items()
        }
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [_as_json(item, folder, is_image, depth + 1) for item in value]
    if is_image and isinstance(value, str | os.PathLike) and os.path.isfile(value):
        return os.path.abspath(value)
    return value
