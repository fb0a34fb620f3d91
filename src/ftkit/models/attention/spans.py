"""A forest as index tensors, the form that variable-length kernels take."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ftkit.batch import Forest
from ftkit.runtime.device import to_device


class Reach(NamedTuple):
    """How far a layer looks, in positions of the same example."""

    window: int | None = None
    chunk: int | None = None
    both_ways: bool = False  # as far ahead as back. Such a layer meets no shared prefix, and no CP


class Scores(NamedTuple):
    """What a layer does to its attention scores."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    dropout: float = 0.0
    both_ways: bool = False


@dataclass(frozen=True)
class Situation:
    """What a backend prepares its view of a micro-batch from."""

    forest: Forest
    position_ids: Tensor  # of all the tokens, on the host
    queries: range  # this rank's tokens
    device: torch.device
    dtype: torch.dtype
    longest: int  # no example of the run is longer
    most_spans: int | None = None  # pad the metadata to this, for CUDA graphs
    always_gather: bool = False  # a compiled block must see the same kind of input every time


class Spans(NamedTuple):
    """Span i has the queries from `query_ends[i]` to `query_ends[i + 1]`, and likewise the gathered keys."""

    query_ends: Tensor
    key_ends: Tensor
    key_index: Tensor | None  # None where the keys already lie in order
    longest: int

    def gather(self, keys: Tensor) -> Tensor:
        return keys if self.key_index is None else keys.index_select(0, self.key_index)


def index_spans(situation: Situation, reach: Reach, ends_on: torch.device) -> Spans:
    spans = list(situation.forest.spans(situation.queries, reach.chunk, reach.window))
    spare = [0] * ((situation.most_spans or len(spans)) - len(spans))

    def ends(sizes: list[int]) -> Tensor:
        return to_device(torch.tensor([0, *itertools.accumulate(sizes + spare)], dtype=torch.int32), ends_on)

    index = torch.cat([torch.arange(run.start, run.stop) for span in spans for run in span.keys])
    in_order = not situation.always_gather and torch.equal(index, torch.arange(len(situation.position_ids)))
    return Spans(
        query_ends=ends([span.queries for span in spans]),
        key_ends=ends([sum(map(len, span.keys)) for span in spans]),
        key_index=None if in_order else to_device(index, situation.device),
        longest=situation.longest,
    )


def hidden_keys(queries: int, keys: int, window: int | None, device: torch.device, ahead: int | None = None) -> Tensor:
    """True where a query may not look. The last query is the last key, or looks both ways at `ahead` more."""
    last = keys - (ahead or 0)
    age = torch.arange(last - queries, last, device=device)[:, None] - torch.arange(keys, device=device)
    age = age if ahead is None else age.abs()
    return (age < 0) if window is None else (age < 0) | (age >= window)
