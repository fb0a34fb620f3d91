"""A rank's part of a quantised matrix. Its dequantised values exist only while one matmul runs."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from ftkit.adapters.quantisation.formats import BITSANDBYTES_BLOCK, Format, decode, pack_codes, scale_dtype
from ftkit.kernels.operators import operator
from ftkit.runtime.shards import Box, local, local_box

# The rows of a chunk, in the formats with two-dimensional blocks. Few rows give FSDP many chunks to deal out evenly,
# and each chunk repeats its blocks' scales, which with FP8's blocks of 128 × 128 adds 0.4%.
_MOST_ROWS = 8
_VALUES_AT_A_TIME = 2**20  # while loading, or one chunk if that is more

# From a tensor's name and a box in it, to a code for each value in the box, and the scale of every n-th row and column.
ReadCodes = Callable[[str, Box, tuple[int, int]], tuple[Tensor, Tensor]]


class Rows(NamedTuple):
    """Some rows of a tensor in the model's files."""

    tensor: str
    start: int
    stop: int


class Cut(NamedTuple):
    """Which part of the model's matrices each TP rank holds. Rows and columns are those that the blocks run along."""

    rows: list[list[Rows]]  # for each rank that has other rows
    row_rank: int = 0
    column_ranks: int = 1
    column_rank: int = 0


class Decoding(NamedTuple):
    """What `dequantise` needs to know beside the codes and the scales."""

    kind: str
    height: int  # rows in a chunk
    shape: tuple[int, ...]  # of the held matrix
    transposes: bool  # whether the result is the held matrix's transpose
    rounds_to: torch.dtype
    dtype: torch.dtype


class QuantisedMatrix(nn.Module):
    """Takes the place of a frozen `weight`, [rows, columns] or [experts, rows, columns], once TP and EP have cut it.

    The rank's matrix is flattened into chunks, which FSDP may deal out freely: `codes` is [..., chunks, bytes], and
    `scales` is [..., chunks, bytes] too, since FSDP would round floats. A chunk is 64 values in bitsandbytes' formats,
    and a few whole rows in the others. Where TP cuts inside a block, the scale is repeated for smaller groups of
    values, so the weights are the same on every layout.

    With `transposes`, `values()` returns the transpose of `weight`.
    """

    def __init__(self, weight: Tensor, format: Format, cut: Cut, transposes: bool) -> None:
        super().__init__()
        *experts, rows, columns = local(weight).mT.shape if format.transposed else local(weight).shape
        self.format, self.cut = format, cut
        if format.is_bitsandbytes:
            edges = [columns] if cut.column_ranks > 1 else []
            for runs in cut.rows:
                edges += [run.start * columns for run in runs] + [run.stop * columns for run in runs[:-1]]
            height, width = 1, BITSANDBYTES_BLOCK
            self.group = math.gcd(width, format.block[1], *edges)
        else:
            edges = [edge for runs in cut.rows for run in runs for edge in (run.start, run.stop)]
            height, width = math.gcd(_MOST_ROWS, format.block[0], *edges), columns
            self.group = math.gcd(width, format.block[1])
        self.chunk_size = height * width
        self.chunks = -(-rows * columns // self.chunk_size)
        # A narrower run rounds to its own dtype instead, which saves a pass over the matrix.
        rounds_to = format.rounds_to if weight.dtype == torch.float32 else weight.dtype
        shape = (*experts, rows, columns)
        self.decoding = Decoding(format.kind, height, shape, transposes != format.transposed, rounds_to, weight.dtype)
        self.codes = self._bytes(weight, self.chunk_size * format.bits // 8)
        self.scales = self._bytes(weight, width // self.group * scale_dtype(format.kind).itemsize)

    def _bytes(self, weight: Tensor, per_chunk: int) -> nn.Parameter:
        part = torch.empty(*self.decoding.shape[:-2], self.chunks, per_chunk, dtype=torch.uint8, device="meta")
        if isinstance(weight, DTensor):
            placements = [each if each.is_replicate() else Shard(0) for each in weight.placements]
            part = DTensor.from_local(part, weight.device_mesh, placements)
        return nn.Parameter(part, requires_grad=False)

    def parts(self) -> tuple[Tensor, Tensor, Decoding]:
        """Return what a backward pass keeps, to call `dequantise` again."""
        return local(self.codes), local(self.scales), self.decoding

    def values(self) -> Tensor:
        """Dequantise this rank's matrix. Call it while FSDP has the codes gathered."""
        return dequantise(local(self.codes), local(self.scales), None, *self.decoding)

    def load(self, read: ReadCodes) -> None:
        """Fill this rank's shard of the codes and scales, about a million values at a time."""
        *experts, chunks, _ = local_box(self.codes)
        first = chunks.start % self.chunks  # the TP ranks' chunks lie one after another
        step = max(1, _VALUES_AT_A_TIME // self.chunk_size)
        numbers = [(slice(each, each + 1),) for own in experts for each in range(own.start, own.stop)]
        codes, scales = (local(each) if experts else local(each)[None] for each in (self.codes, self.scales))
        places = itertools.product(enumerate(numbers if experts else [()]), range(0, codes.shape[1], step))
        for (place, expert), done in places:
            count = min(step, codes.shape[1] - done)
            own = (place, slice(done, done + count))
            codes[own], scales[own] = self._read_chunks(read, expert, first + done, count)

    def _read_chunks(self, read: ReadCodes, expert: Box, first: int, count: int) -> tuple[Tensor, Tensor]:
        """Return the codes and the scales of `count` chunks as bytes, each [count, bytes]."""
        kind, height, (*_, rows, columns), *_ = self.decoding
        start, stop = first * self.chunk_size, min((first + count) * self.chunk_size, rows * columns)
        left, step = self.cut.column_rank * columns, math.gcd(self.group, columns)
        pieces = [
            read(name, (*expert, slice(top, bottom), slice(left, left + columns)), (height, step))
            for name, top, bottom in _within(self.cut.rows[self.cut.row_rank], start // columns, -(-stop // columns))
        ]
        codes, scales = (torch.cat([piece.flatten() for piece in each]) for each in zip(*pieces, strict=True))
        # A chunk of 64 values may start inside a row, and the last one may end past the matrix.
        codes = _in_rows(codes[start % columns :], count, self.chunk_size)
        scales = _in_rows(scales[start % columns // step :: self.group // step], count, self._scales_in_a_chunk)
        return pack_codes(kind, codes), scales.to(scale_dtype(kind)).view(torch.uint8)

    @property
    def _scales_in_a_chunk(self) -> int:
        return self.chunk_size // self.decoding.height // self.group


def _in_rows(flat: Tensor, rows: int, width: int) -> Tensor:
    """Cut `flat`, or pad it with zeros, to [rows, width]."""
    result = flat.new_zeros(rows * width)
    result[: len(flat)] = flat[: len(result)]
    return result.view(rows, width)


def _within(runs: list[Rows], first: int, last: int) -> Iterator[Rows]:
    """Yield the rows from `first` to `last` of the runs laid end to end."""
    for name, start, stop in runs:
        if max(first, 0) < min(last, stop - start):
            yield Rows(name, start + max(first, 0), min(start + last, stop))
        first, last = first - (stop - start), last - (stop - start)


def _dequantised_shape(
    codes: Tensor,
    scales: Tensor,
    after: Tensor | None,
    kind: str,
    height: int,
    shape: Sequence[int],
    transposes: bool,
    rounds_to: torch.dtype,
    dtype: torch.dtype,
) -> Tensor:
    """Return an empty result of `dequantise`, for tracing."""
    values = codes.new_empty(shape, dtype=dtype)
    return values.mT if transposes else values


@operator("dequantise", _dequantised_shape)
def dequantise(
    codes: Tensor,
    scales: Tensor,
    after: Tensor | None,
    kind: str,
    height: int,
    shape: Sequence[int],
    transposes: bool,
    rounds_to: torch.dtype,
    dtype: torch.dtype,
) -> Tensor:
    """Return the values of a `QuantisedMatrix`, given its codes, its scales and the fields of its `Decoding`.

    A backward pass gives its gradient as `after`, which is not read. Without it, the compiler would find the same call
    in the forward pass, and keep that one's result.
    """
    chunks = decode(kind, codes.flatten(0, -2), scales.flatten(0, -2).view(scale_dtype(kind)), height, rounds_to)
    values = chunks.view(*shape[:-2], -1)[..., : shape[-2] * shape[-1]].contiguous().to(dtype).view(shape)
    return values.mT if transposes else values
