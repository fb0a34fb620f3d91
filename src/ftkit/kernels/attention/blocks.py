"""Cutting a micro-batch's spans into the blocks that eager attention multiplies at a time."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Short blocks skip most of the masked half of the scores, and stay in a CPU's cache.
_CPU_QUERIES, _ACCELERATOR_QUERIES = 64, 512
# Up to here, a block's calls cost more than its arithmetic, so neighbouring spans share them.
_JOINED_QUERIES, _JOINED_KEYS = 64, 128

Ends = tuple[int, ...]


class Block(NamedTuple):
    """One block of the score matrix: the queries `rows` against the keys `columns`."""

    rows: slice
    columns: slice
    ahead: int = 0  # keys that come after the last query
    joined: tuple[tuple[int, int], ...] = ()  # the queries and keys of each span, if it has several
    in_image: bool = False  # whether each query sees all the later keys, whatever the window

    @property
    def queries(self) -> int:
        return int(self.rows.stop - self.rows.start)

    @property
    def keys(self) -> int:
        return int(self.columns.stop - self.columns.start)


def most_queries(on_cpu: bool) -> int:
    return _CPU_QUERIES if on_cpu else _ACCELERATOR_QUERIES


def blocks(
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    window: int | None,
    bidirectional: bool,
    on_cpu: bool,
    ahead: Tensor | None = None,
) -> Sequence[Block]:
    """Cut the spans, which are described as in `Spans`, into blocks that cover the queries in order."""
    aheads = (-1,) * len(cu_seqlens_q) if ahead is None else tuple(ahead.tolist())
    ends = (tuple(cu_seqlens_q.tolist()), tuple(cu_seqlens_k.tolist()))
    return _cached_blocks(*ends, aheads, window, bidirectional, on_cpu)


@functools.lru_cache(maxsize=8)  # every layer of a kind asks for the same ones, forward and backward
def _cached_blocks(*arguments: Any) -> tuple[Block, ...]:
    return tuple(_blocks(*arguments))


def _blocks(
    cu_seqlens_q: Ends, cu_seqlens_k: Ends, aheads: Ends, window: int | None, bidirectional: bool, on_cpu: bool
) -> Iterator[Block]:
    """Yield blocks of a bounded number of queries, each with only the keys that its queries can see."""
    step = most_queries(on_cpu and not (bidirectional and window is None))
    for whole in _joined(cu_seqlens_q, cu_seqlens_k, aheads, window):
        if whole.joined and whole.queries:  # metadata of a fixed size ends in empty spans
            yield whole
            continue
        last, shift = whole.rows.stop, whole.columns.stop - whole.ahead - whole.rows.stop
        for start in range(whole.rows.start, last, step):
            stop = min(last, start + step)
            oldest = whole.columns.start if window is None else max(whole.columns.start, start + shift - window + 1)
            ahead = min(last - stop, (window or last + 1) - 1) if bidirectional else 0
            if whole.in_image:
                ahead = last - stop + whole.ahead
            yield Block(slice(start, stop), slice(oldest, stop + shift + ahead), ahead, in_image=whole.in_image)


def block_mask(block: Block, window: int | None, bidirectional: bool, device: torch.device) -> Tensor:
    """Return a block's additive mask, [queries, keys]: 0 where a query may look, and -inf elsewhere."""
    mask = torch.full((block.queries, block.keys), -torch.inf, device=device)
    if block.joined:
        row = column = 0
        for queries, keys in block.joined:
            mask[row : row + queries, column : column + keys].triu_(keys if bidirectional else keys - queries + 1)
            row, column = row + queries, column + keys
        return mask
    own = block.keys - block.ahead - block.queries  # the diagonal on which each query meets itself
    foresight = block.keys if block.in_image else (window or block.keys) if bidirectional else 1
    return mask.triu_(own + foresight) if window is None else mask.triu(own + foresight) + mask.tril_(own - window)


def _joined(cu_seqlens_q: Ends, cu_seqlens_k: Ends, aheads: Ends, window: int | None) -> Iterator[Block]:
    """Yield each long span and each image alone, and short causal spans together, if no window cuts into them."""
    most_keys, first = min(_JOINED_KEYS, window or _JOINED_KEYS), 0
    for last in range(1, len(cu_seqlens_q)):
        if (
            last + 1 < len(cu_seqlens_q)
            and aheads[first] == aheads[last] == -1
            and cu_seqlens_q[last + 1] - cu_seqlens_q[first] <= _JOINED_QUERIES
            and cu_seqlens_k[last + 1] - cu_seqlens_k[first] <= most_keys
        ):
            continue
        queries, keys = cu_seqlens_q[first : last + 1], cu_seqlens_k[first : last + 1]
        sizes = tuple(zip(_differences(queries), _differences(keys), strict=True))
        rows, columns = slice(queries[0], queries[-1]), slice(keys[0], keys[-1])
        yield Block(rows, columns, max(0, aheads[first]), sizes if len(sizes) > 1 else (), aheads[first] >= 0)
        first = last


def _differences(ends: Ends) -> list[int]:
    return [stop - start for start, stop in itertools.pairwise(ends)]
