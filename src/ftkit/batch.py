"""A micro-batch: examples laid end to end without padding, and who may attend to whom."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ftkit.runtime.device import to_device


class Segment(NamedTuple):
    """An unbranched run of tokens. It continues the segment with the index `parent`, or begins an example."""

    start: int
    stop: int
    parent: int | None


class Span(NamedTuple):
    """Consecutive queries and the tokens that they may see, oldest first. The last keys are the queries themselves."""

    queries: int
    keys: tuple[range, ...]


@dataclass(frozen=True)
class Forest:
    """Each token sees itself and the tokens on the way back to its root. Segments are in depth-first order."""

    segments: tuple[Segment, ...]

    def spans(self, queries: range, chunk: int | None = None, window: int | None = None) -> Iterator[Span]:
        """Cover `queries` in order. `chunk` and `window` count positions from each example's start."""
        paths: list[tuple[range, ...]] = []
        for start, stop, parent in self.segments:
            before = () if parent is None else paths[parent]
            paths.append((*before, range(start, stop)))
            origin = start - sum(map(len, before))  # a token's position is its index minus this
            first, last = max(start, queries.start), min(stop, queries.stop)
            if first >= last:
                continue
            cuts = range(first + chunk - (first - origin) % chunk, last, chunk) if chunk else ()
            for left, right in itertools.pairwise([first, *cuts, last]):
                position = left - origin
                oldest = max(position - position % chunk if chunk else 0, position - window + 1 if window else 0)
                yield Span(right - left, _drop_first((*before, range(start, right)), oldest))

    def reach(self) -> list[int]:
        """For each segment, the index past its last descendant: token j is seen by the tokens from j up to there."""
        ends = [segment.stop for segment in self.segments]
        for index, segment in reversed(list(enumerate(self.segments))):
            if segment.parent is not None:
                ends[segment.parent] = max(ends[segment.parent], ends[index])
        return ends


def _drop_first(runs: tuple[range, ...], count: int) -> tuple[range, ...]:
    kept: list[range] = []
    for run in runs:
        rest, count = run[count:], max(0, count - len(run))
        if rest and kept and kept[-1].stop == rest.start:
            kept[-1] = range(kept[-1].start, rest.stop)
        elif rest:
            kept.append(rest)
    return tuple(kept)


class Images(Protocol):
    def inputs(self, tokens: range) -> tuple[Mapping[str, Tensor], np.ndarray]:
        """The processor's tensors for the images that reach into `tokens`, and the token that each feature replaces."""


@dataclass(frozen=True)
class Batch:
    """It is built on the host. Only `Network` moves it, so nothing reads it back from the device."""

    input_ids: Tensor  # [tokens]
    position_ids: Tensor  # [tokens], from 0 in each example
    forest: Forest
    label_positions: Tensor  # [labels], the token whose output predicts the label
    labels: Tensor  # [labels], example by example
    label_counts: tuple[int, ...]  # of each example, or of each side of each pair
    examples: tuple[int, ...]  # their indices in the data set
    padding: int = 0  # tokens at the end that belong to no example
    extras: Mapping[str, Tensor] = field(default_factory=dict)  # what an objective's `prepare` leaves for its `loss`
    sides: int = 1  # sequences in each example
    images: Images | None = None  # on every rank if any has one, since all must then run the vision encoder

    def with_extras(self, **extras: Tensor) -> "Batch":
        return dataclasses.replace(self, extras={**self.extras, **extras})

    def extra(self, name: str, device: torch.device) -> Tensor:
        value = self.extras[name]
        return value if value.device == device else to_device(value, device)
