"""Reading slices of safetensors files, and writing such files a piece at a time.

The safetensors library checks each file, but does not do the reading. An open file of its keeps every page that was
read in the process's resident memory, opening the file anew for each read parses the whole header again, and its
`pread` backend reads a whole tensor for any slice. Its writer needs all the tensors of a file at once.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ftkit.errors import UserError
from ftkit.runtime.shards import Box

ONE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "BOOL": torch.bool,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LENGTH_BYTES = 8  # a file begins with the length of its JSON header


class StoredTensor(NamedTuple):
    """Where a tensor lies in a safetensors file."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int  # of its first byte in the file

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, box: Box = ()) -> Tensor:
        """Return a copy of `tensor[box]`. The file is mapped only during the call."""
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype)[box]
        try:
            mapped = np.memmap(self.file, np.uint8, "r", self.offset, (*self.shape, self.dtype.itemsize))
        except (OSError, ValueError) as error:
            raise _unreadable(self.file, error) from error
        values = torch.empty(mapped[box].shape[:-1], dtype=self.dtype)
        _bytes_of(values).reshape(mapped[box].shape)[...] = mapped[box]
        return values


class PendingTensor(NamedTuple):
    """A tensor to write. `pieces` yields its values in order, as runs of rows."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: Callable[[], Iterable[Tensor]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def index_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Read the headers of a model's weight files, and return every tensor by its key."""
    file, index = folder / ONE_FILE, folder / INDEX_FILE
    if not file.is_file() and not index.is_file():
        raise UserError(
            f"{folder} has no {ONE_FILE}. ftkit reads no pickled weights such as pytorch_model.bin: "
            "if you trust them, load the model in transformers and call save_pretrained."
        )
    try:
        names = [ONE_FILE] if file.is_file() else set(json.loads(index.read_bytes())["weight_map"].values())
    except (OSError, ValueError, KeyError) as error:
        raise _unreadable(index, error) from error
    return {tensor.key: tensor for name in sorted(names) for tensor in _read_header(folder / name)}


def _read_header(file: Path) -> list[StoredTensor]:
    try:
        # Opening it checks that the header is valid, and that the tensors fill the file exactly.
        with safe_open(file, framework="pt", backend="pread"), file.open("rb") as content:
            length = int.from_bytes(content.read(_LENGTH_BYTES), "little")
            header = json.loads(content.read(length))
    except (OSError, SafetensorError) as error:
        raise _unreadable(file, error) from error
    header.pop("__metadata__", None)
    tensors = []
    for key, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise UserError(f"{file} holds {key} as {entry['dtype']}, a number format that ftkit does not read.")
        offset = _LENGTH_BYTES + length + entry["data_offsets"][0]
        tensors.append(StoredTensor(file, key, tuple(entry["shape"]), _DTYPES[entry["dtype"]], offset))
    return tensors


def _unreadable(file: Path, error: Exception) -> UserError:
    return UserError(f"Cannot read the weights in {file}: {error}. Download or copy the model again.")


def write_tensors(file: Path, tensors: Mapping[str, PendingTensor]) -> None:
    """Write a safetensors file, with one piece of one tensor in memory at a time."""
    # With the widest dtypes first, every tensor starts at a multiple of its element's size.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, tensor in ordered:
        start, end = end, end + tensor.nbytes
        header[key] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    with file.open("wb") as content:
        content.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for key, tensor in ordered:
            written = sum(content.write(_bytes_of(piece.to(tensor.dtype)).data) for piece in tensor.pieces())
            assert written == tensor.nbytes, f"{key} has {written} bytes, and its shape needs {tensor.nbytes}"


def _bytes_of(tensor: Tensor) -> np.ndarray:
    """Return a tensor's bytes in row-major order. They share the memory of a contiguous one."""
    return tensor.contiguous().view(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)
