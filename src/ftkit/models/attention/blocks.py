"""Cutting a micro-batch's spans into the blocks that eager attention multiplies at a time."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

# Short blocks skip most of the masked half of the scores, and stay in a CPU's cache.
_CPU_QUERIES, _ACCELERATOR_QUERIES = 64, 512
# Up to here, a block's calls cost more than its arithmetic, so neighbouring spans share them.
_JOINED_QUERIES, _JOINED_KEYS = 64, 128


class Block(NamedTuple):
    rows: slice
    columns: slice
    ahead: int = 0  # keys that come after the last query
    joined: tuple[tuple[int, int], ...] = ()  # the queries and keys of each span, if it has several

    @property
    def queries(self) -> int:
        return int(self.rows.stop - self.rows.start)

    @property
    def keys(self) -> int:
        return int(self.columns.stop - self.columns.start)


def most_queries(on_cpu: bool) -> int:
    return _CPU_QUERIES if on_cpu else _ACCELERATOR_QUERIES


def blocks(query_ends: Tensor, key_ends: Tensor, window: int | None, both_ways: bool, on_cpu: bool) -> Iterator[Block]:
    step = most_queries(on_cpu and not (both_ways and window is None))
    for whole in _joined(query_ends.tolist(), key_ends.tolist(), window):
        if whole.joined and whole.queries:  # metadata of a fixed size ends in empty spans
            yield whole
            continue
        last, shift = whole.rows.stop, whole.columns.stop - whole.rows.stop
        for start in range(whole.rows.start, last, step):
            stop = min(last, start + step)
            oldest = whole.columns.start if window is None else max(whole.columns.start, start + shift - window + 1)
            ahead = min(last - stop, (window or last + 1) - 1) if both_ways else 0
            yield Block(slice(start, stop), slice(oldest, stop + shift + ahead), ahead)


def _joined(query_ends: list[int], key_ends: list[int], window: int | None) -> Iterator[Block]:
    """Each long span alone, and short ones together. A window hides nothing inside such a block."""
    most_keys, first = min(_JOINED_KEYS, window or _JOINED_KEYS), 0
    for last in range(1, len(query_ends)):
        if (
            last + 1 < len(query_ends)
            and query_ends[last + 1] - query_ends[first] <= _JOINED_QUERIES
            and key_ends[last + 1] - key_ends[first] <= most_keys
        ):
            continue
        queries, keys = query_ends[first : last + 1], key_ends[first : last + 1]
        sizes = tuple(zip(_differences(queries), _differences(keys), strict=True))
        yield Block(slice(queries[0], queries[-1]), slice(keys[0], keys[-1]), joined=sizes if len(sizes) > 1 else ())
        first = last


def _differences(ends: list[int]) -> list[int]:
    return [stop - start for start, stop in itertools.pairwise(ends)]
