"""Parquet and Arrow files, a batch at a time."""

import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ftkit.data.images.files import MAX_FILE_BYTES
from ftkit.data.readers.json_rows import parse_json
from ftkit.data.readers.opened import OpenedFile
from ftkit.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Row, plain_name
from ftkit.errors import UserError

_BATCH = 256
_IMAGE_BATCH = 8


def read_columnar(file: OpenedFile, known: Collection[str] | None, kind: str) -> Iterator[Row]:
    try:
        schema, batches = _open(file, kind)
        class_names, item = _class_names(schema), 0
        # The other columns, which may be large, are only named.
        unread = dict.fromkeys(name for name in schema.names if known is not None and plain_name(name) not in known)
        types = {field.name: field.type for field in schema if field.name not in unread}
        most = MAX_FILE_BYTES if any(map(_holds_bytes, types.values())) else MAX_ROW_CHARACTERS
        for batch in batches:
            for start in range(0, batch.num_rows, _batch_size(schema)):
                piece = batch.slice(start, _batch_size(schema)).select(list(types))
                for index, values in enumerate(piece.to_pylist()):
                    item += 1
                    if piece.nbytes > most and piece.slice(index, 1).nbytes > most:
                        yield Row(0, item, BadRow(TOO_LARGE))
                    else:
                        yield Row(0, item, _row(values | unread, types, class_names))
    except pa.ArrowException as error:
        raise UserError(f"Cannot read {file.name} as {kind.capitalize()}: {error}") from error


def _holds_bytes(kind: pa.DataType) -> bool:
    binary = pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)
    return binary or any(_holds_bytes(kind.field(index).type) for index in range(kind.num_fields))


def _batch_size(schema: pa.Schema) -> int:
    return _IMAGE_BATCH if any(map(_holds_bytes, schema.types)) else _BATCH


def _open(file: OpenedFile, kind: str) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    if kind == "parquet":
        parquet = pq.ParquetFile(file.seekable(), buffer_size=1 << 20, pre_buffer=False)
        return parquet.schema_arrow, parquet.iter_batches(_batch_size(parquet.schema_arrow), use_threads=False)
    if file.binary().read(6) == b"ARROW1":
        reader = pa.ipc.open_file(file.seekable())
        return reader.schema, (reader.get_batch(index) for index in range(reader.num_record_batches))
    stream = pa.ipc.open_stream(file.binary())
    return stream.schema, stream


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """`datasets` stores a label as a number, and the names in the schema."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: own["names"] for name, own in features.items() if isinstance(own, dict) and "names" in own}
    except (TypeError, KeyError, ValueError):
        return {}


def _row(values: dict[str, Any], types: dict[str, pa.DataType], class_names: dict[str, list[str]]) -> Any:
    try:
        row = values | {name: _as_written(values[name], kind) for name, kind in types.items()}
    except BadRow as fault:
        return fault
    for name, names in class_names.items():
        if isinstance(row.get(name), int):
            row[name] = names[row[name]] if 0 <= row[name] < len(names) else None
    return row


def _as_written(value: Any, kind: pa.DataType) -> Any:
    """Arrow gives every struct of a column the same fields; the nulls that it filled in are taken out again."""
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {name: _as_written(item, kind[name].type) for name, item in value.items() if item is not None}
    if isinstance(value, list) and pa.types.is_map(kind):
        return {name: _as_written(item, kind.item_type) for name, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type") and not pa.types.is_primitive(kind.value_type):
        return [_as_written(item, kind.value_type) for item in value]
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return parse_json(value, "a JSON column")
    return value
