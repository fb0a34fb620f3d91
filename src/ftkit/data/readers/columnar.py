"""Parquet and Arrow files, read a record batch at a time.

A few kilobytes of either can stand for gigabytes of rows, since a repeated value is stored once. So large values stay
dictionary-encoded until each row's size is known.
"""

import json
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ftkit.data.formats.values import class_names
from ftkit.data.images.files import MAX_FILE_BYTES
from ftkit.data.readers.json_rows import parse_json
from ftkit.data.readers.opened import OpenedFile
from ftkit.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Row, plain_name
from ftkit.errors import UserError

_BATCH_ROWS = 256
_BATCH_BYTES = 1 << 23
_STRINGS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def read_columnar(file: OpenedFile, wanted: Collection[str] | None, kind: str) -> Iterator[Row]:
    """Yield the file's rows. Columns other than the `wanted` are not read, and hold None."""
    try:
        schema, batches = (_open_parquet if kind == "parquet" else _open_arrow)(file, wanted)
        labels, item = _class_names(schema), 0
        types = {field.name: field.type for field in _wanted_fields(schema, wanted)}
        unread = dict.fromkeys(name for name in schema.names if name not in types)
        for batch in batches:
            for values in _to_python(batch.select(list(types)), _row_limit(types.values())):
                item += 1
                yield Row(0, item, BadRow(TOO_LARGE) if values is None else _row(values | unread, types, labels))
    except pa.ArrowException as error:
        raise UserError(f"Cannot read {file.name} as {kind.capitalize()}: {error}") from error


def _wanted_fields(schema: pa.Schema, wanted: Collection[str] | None) -> list[pa.Field]:
    return [field for field in schema if wanted is None or plain_name(field.name) in wanted]


def _row_limit(types: Iterable[pa.DataType]) -> int:
    """Return the most bytes in a row, which is more where it may hold images."""
    return MAX_FILE_BYTES if any(map(_holds_bytes, types)) else MAX_ROW_CHARACTERS


def _holds_bytes(kind: pa.DataType) -> bool:
    binary = pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)
    return binary or any(_holds_bytes(kind.field(index).type) for index in range(kind.num_fields))


def _open_arrow(file: OpenedFile, wanted: Collection[str] | None) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    """Return the schema, and the file's own batches, in which only the wanted columns are decompressed."""

    def only_wanted(schema: pa.Schema) -> pa.ipc.IpcReadOptions:
        names = {field.name for field in _wanted_fields(schema, wanted)}
        return pa.ipc.IpcReadOptions(included_fields=[at for at, name in enumerate(schema.names) if name in names])

    if file.binary().read(6) == b"ARROW1":
        schema = pa.ipc.open_file(content := file.seekable()).schema
        reader = pa.ipc.open_file(content, options=only_wanted(schema))
        return schema, (reader.get_batch(index) for index in range(reader.num_record_batches))
    schema = pa.ipc.open_stream(file.binary()).schema
    return schema, pa.ipc.open_stream(file.binary(), options=only_wanted(schema))


def _open_parquet(file: OpenedFile, wanted: Collection[str] | None) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    """Return the schema, and batches of the wanted columns that take a bounded amount of memory."""
    content = file.seekable()
    parquet = pq.ParquetFile(content)
    metadata, fields = parquet.metadata, _wanted_fields(parquet.schema_arrow, wanted)
    names, limit = [field.name for field in fields], _row_limit(field.type for field in fields)
    prefixes = tuple(f"{name}." for name in names)

    def read(group: int, batch_rows: int, as_dictionary: list[str] | None) -> Iterator[pa.RecordBatch]:
        options = {"read_dictionary": as_dictionary, "buffer_size": 1 << 20, "pre_buffer": False}
        reader = pq.ParquetFile(content, metadata=metadata, **options)
        return reader.iter_batches(batch_rows, [group], names, use_threads=False)

    def batches(number: int) -> Iterable[pa.RecordBatch]:
        """Read a row group in batches whose size follows from its metadata and its dictionaries' largest value."""
        group = metadata.row_group(number)
        chunks = [group.column(index) for index in range(group.num_columns)]
        chunks = [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]
        if not group.num_rows:
            return ()
        stored = sum(max(chunk.total_uncompressed_size, chunk.num_values) for chunk in chunks) // group.num_rows
        if stored > 4 * limit:  # Arrow would decompress a whole value before it can be measured
            raise UserError(f"{file.name} has rows of {stored:,} bytes, and the limit is {limit:,}. Split them.")
        # In this encoding a value repeats the one before it for free, so any may be as large as its whole chunk.
        by_prefix = (chunk.total_uncompressed_size for chunk in chunks if "DELTA_BYTE_ARRAY" in chunk.encodings)
        stored = max(stored, max(by_prefix, default=0) // 8)
        # Reading every row with its dictionaries is several times slower, so they are only measured first.
        large = (chunk for chunk in chunks if chunk.total_uncompressed_size > _BATCH_BYTES // _BATCH_ROWS)
        repeating = [chunk.path_in_schema for chunk in large if chunk.has_dictionary_page]
        largest = _largest_in_dictionaries(read(number, _rows_per_batch(stored), repeating))
        expanded = largest * max((chunk.num_values for chunk in chunks), default=0) // group.num_rows
        if expanded > limit:
            return read(number, _rows_per_batch(stored), repeating)
        return read(number, _rows_per_batch(max(stored, expanded // 8)), None)

    def all_batches() -> Iterator[pa.RecordBatch]:
        done = 0
        for batch in chain.from_iterable(map(batches, range(metadata.num_row_groups))):
            done += batch.num_rows
            file.share = done / metadata.num_rows
            yield batch

    return parquet.schema_arrow, all_batches()


def _rows_per_batch(row_size: int) -> int:
    return min(max(_BATCH_BYTES // (row_size + 1), 1), _BATCH_ROWS)


def _largest_in_dictionaries(batches: Iterable[pa.RecordBatch]) -> int:
    """Return the size of the largest value in a row group's dictionaries, each of which comes with its first use."""
    largest: dict[int, int] = {}
    for batch in batches:
        found = [dictionary for column in batch.columns for dictionary in _dictionaries(column)]
        largest |= {place: int(_value_sizes(own).max()) for place, own in enumerate(found) if len(own)}
        if len(largest) == len(found):
            break
    return max(largest.values(), default=0)


def _dictionaries(array: pa.Array) -> Iterator[pa.Array]:
    """Yield the dictionary of each dictionary-encoded field of an array, nested ones included."""
    if isinstance(array, pa.DictionaryArray):
        yield array.dictionary
    elif isinstance(array, pa.StructArray):
        yield from chain.from_iterable(map(_dictionaries, array.flatten()))
    elif isinstance(array, pa.ListArray | pa.LargeListArray):
        yield from _dictionaries(array.values)


def _to_python(batch: pa.RecordBatch, limit: int) -> Iterator[dict[str, Any] | None]:
    """Convert a few megabytes of rows at a time. A row of more than `limit` bytes gives None."""
    sizes = sum(map(_value_sizes, batch.columns), np.zeros(batch.num_rows, np.int64))
    largest = int(sizes.max(initial=1))
    step = 1 if largest > limit else _rows_per_batch(largest)
    for start in range(0, batch.num_rows, step):
        yield from [None] if sizes[start] > limit else batch.slice(start, step).to_pylist()


def _value_sizes(array: pa.Array) -> np.ndarray:
    """Return each value's size when it is written out: a byte for each byte of text, and one for any other leaf."""
    if isinstance(array, pa.ExtensionArray):
        return _value_sizes(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return np.append(_value_sizes(array.dictionary), 0)[array.indices.cast(pa.int64()).fill_null(-1).to_numpy()]
    if isinstance(array, pa.StructArray):
        return sum(map(_value_sizes, array.flatten()), np.ones(len(array), np.int64))
    if isinstance(array, pa.ListArray | pa.LargeListArray):
        offsets = array.offsets.to_numpy()
        items = _value_sizes(array.values[offsets[0] : offsets[-1]])
        return np.diff(np.concatenate([[0], np.cumsum(items)])[offsets - offsets[0]])
    if array.type in _STRINGS:
        return pc.binary_length(array).fill_null(0).to_numpy().astype(np.int64)
    return np.ones(len(array), np.int64)


def stored_class_names(parquet: Path) -> dict[str, list[str]] | None:
    """Return the names of the class labels in a Parquet file's schema, or None if it cannot be read."""
    try:
        return _class_names(pq.read_schema(parquet))
    except (OSError, pa.ArrowException):
        return None


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return each label column's class names, which `datasets` keeps in the schema's metadata."""
    try:
        return class_names(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError):
        return {}


def _row(values: dict[str, Any], types: dict[str, pa.DataType], labels: dict[str, list[str]]) -> Any:
    """Return a row as JSON would hold it, with class labels by name, or the `BadRow` that says why not."""
    try:
        row = values | {name: _as_written(values[name], kind) for name, kind in types.items()}
    except BadRow as fault:
        return fault
    for name, names in labels.items():
        if isinstance(row.get(name), int):
            row[name] = names[row[name]] if 0 <= row[name] < len(names) else None
    return row


def _as_written(value: Any, kind: pa.DataType) -> Any:
    """Remove the nulls that Arrow adds to give every struct of a column the same fields, and parse JSON columns."""
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {name: _as_written(item, kind[name].type) for name, item in value.items() if item is not None}
    if isinstance(value, list) and pa.types.is_map(kind):
        return {name: _as_written(item, kind.item_type) for name, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type") and not pa.types.is_primitive(kind.value_type):
        return [_as_written(item, kind.value_type) for item in value]
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return parse_json(value, "a JSON column")
    return value
