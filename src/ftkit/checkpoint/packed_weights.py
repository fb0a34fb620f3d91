"""Quantising while loading. Each rank reads a piece at a time, and its blocks are those of the whole matrix."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ftkit.adapters.nf4 import BLOCK, encode
from ftkit.adapters.packed import PackedMatrix
from ftkit.adapters.projection import Projection, Rows
from ftkit.runtime.shards import Box, local, local_box

_CHUNKS_AT_A_TIME = 2**14

Read = Callable[[str, Box], Tensor]


def load_packed_experts(packed: PackedMatrix, name: str, read: Read) -> None:
    experts, chunks, _ = local_box(packed.codes)
    for place, expert in enumerate(range(experts.start, experts.stop)):
        codes, scales = encode(read(name, (slice(expert, expert + 1),)))
        local(packed.codes)[place] = codes[chunks]
        local(packed.scales)[place] = scales[chunks].view(torch.uint8)


def load_packed_projection(projection: Projection, packed: PackedMatrix, read: Read) -> None:
    height, width = packed.shape
    own_codes, own_scales = local(packed.codes), local(packed.scales)
    first = local_box(packed.codes)[0].start % packed.chunks  # the TP ranks' chunks lie one after another
    for done in range(0, len(own_codes), _CHUNKS_AT_A_TIME):
        count = min(_CHUNKS_AT_A_TIME, len(own_codes) - done)
        start, stop = (first + done) * BLOCK, min((first + done + count) * BLOCK, height * width)
        runs = _within(projection.own_rows(), start // width, -(-stop // width))
        pieces = [_encode_rows(projection, rows, width, read) for rows in runs]
        codes, scales = (
            torch.cat(each).flatten()[start % width :][: stop - start] for each in zip(*pieces, strict=True)
        )
        codes, scales = (torch.nn.functional.pad(each, (0, -len(each) % BLOCK)) for each in (codes, scales))
        own_codes[done : done + count] = (codes[::2] << 4 | codes[1::2]).view(count, -1)
        own_scales.view(torch.float32)[done : done + count] = scales[:: packed.group].view(count, -1)


def _within(runs: list[Rows], first: int, last: int) -> Iterator[Rows]:
    """The rows from `first` to `last` of the runs laid end to end."""
    for name, start, stop in runs:
        if max(first, 0) < min(last, stop - start):
            yield Rows(name, start + max(first, 0), min(start + last, stop))
        first, last = first - (stop - start), last - (stop - start)


def _encode_rows(projection: Projection, rows: Rows, width: int, read: Read) -> tuple[Tensor, Tensor]:
    """A code and a scale for each value in this rank's `width` columns. Every block that they touch is read whole."""
    whole_height, whole_width = projection.stored_shape(rows.tensor)
    left = projection.inputs_over.rank * width
    together = BLOCK // math.gcd(BLOCK, whole_width)  # rows that end where a block ends
    down = _widened(rows.start, rows.stop, together, whole_height)
    across = _widened(left, left + width, BLOCK, whole_width) if together == 1 else slice(0, whole_width)
    values = read(rows.tensor, (down, across))
    pairs, scales = encode(values)
    wanted = (
        slice(rows.start - down.start, rows.stop - down.start),
        slice(left - across.start, left + width - across.start),
    )
    codes, scales = (
        each.flatten()[: values.numel()].view(values.shape)[wanted]
        for each in (torch.stack([pairs >> 4, pairs & 15], dim=-1), scales.expand(-1, BLOCK))
    )
    return codes, scales


def _widened(start: int, stop: int, multiple: int, limit: int) -> slice:
    return slice(start // multiple * multiple, min(limit, -(-stop // multiple) * multiple))
