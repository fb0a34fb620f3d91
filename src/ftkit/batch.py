"""`Batch`, a packed micro-batch: examples laid end to end without padding, and which tokens attend to which."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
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
    """Consecutive queries and the tokens that they may see, oldest first.

    In a causal span, `ahead` is None and the last keys are the queries themselves. In a span of image tokens that
    attend in both directions, each query also sees every later key, and `ahead` of those follow the last query.
    """

    queries: int
    keys: tuple[range, ...]
    ahead: int | None = None


@dataclass(frozen=True)
class Forest:
    """The attention structure of a micro-batch: one tree for each group of examples that share a prefix.

    Each token sees itself and the tokens on the way back to its root. Segments are in depth-first order. Without shared
    prefixes, each example is one segment with no parent.
    """

    segments: tuple[Segment, ...]

    def spans(
        self, queries: range, chunk: int | None = None, window: int | None = None, images: Sequence[range] = ()
    ) -> Iterator[Span]:
        """Yield spans that cover `queries` in order. `chunk` and `window` count positions from each example's start.

        The tokens of each of the `images`, which are in order and lie within one segment each, all see each other.
        """
        paths: list[tuple[range, ...]] = []
        edges = [edge for image in images for edge in (image.start, image.stop)]
        for start, stop, parent in self.segments:
            before = () if parent is None else paths[parent]
            paths.append((*before, range(start, stop)))
            origin = start - sum(map(len, before))  # a token's position is its index minus this
            first, last = max(start, queries.start), min(stop, queries.stop)
            if first >= last:
                continue
            cuts = list(range(first + chunk - (first - origin) % chunk, last, chunk)) if chunk else []
            if edges:
                cuts = sorted({*cuts, *edges[bisect.bisect_right(edges, first) : bisect.bisect_left(edges, last)]})
            for left, right in itertools.pairwise([first, *cuts, last]):
                position = left - origin
                oldest = max(position - position % chunk if chunk else 0, position - window + 1 if window else 0)
                passed = bisect.bisect_right(edges, left)  # odd inside an image
                ahead = edges[passed] - right if passed % 2 else None
                yield Span(right - left, _drop_first((*before, range(start, right + (ahead or 0))), oldest), ahead)

    def descendants_end(self) -> list[int]:
        """Return, for each segment, the index past its last descendant. The tokens up to there can see it."""
        ends = [segment.stop for segment in self.segments]
        for index, segment in reversed(list(enumerate(self.segments))):
            if segment.parent is not None:
                ends[segment.parent] = max(ends[segment.parent], ends[index])
        return ends


def _drop_first(runs: tuple[range, ...], count: int) -> tuple[range, ...]:
    """Drop the first `count` tokens of some runs, and merge the runs that then adjoin."""
    kept: list[range] = []
    for run in runs:
        rest, count = run[count:], max(0, count - len(run))
        if rest and kept and kept[-1].stop == rest.start:
            kept[-1] = range(kept[-1].start, rest.stop)
        elif rest:
            kept.append(rest)
    return tuple(kept)


@dataclass(frozen=True)
class TokenShare:
    """The tokens of a micro-batch that one context-parallel rank computes, as runs of consecutive ones."""

    runs: tuple[range, ...]

    @staticmethod
    def of(tokens: int, rank: int = 0, ranks: int = 1, zigzag: bool = False) -> "TokenShare":
        """Return a rank's share of `tokens`. With `zigzag`, it is one run from the front and its mirror image.

        A late token attends to more keys than an early one, so this gives every rank the same attention work.
        """
        places = (rank, 2 * ranks - 1 - rank) if zigzag else (rank,)
        size = tokens // (ranks * len(places))
        return TokenShare(tuple(range(place * size, (place + 1) * size) for place in places))

    def take(self, whole: Tensor) -> Tensor:
        """Return this share's part of a tensor whose first axis is the tokens."""
        parts = [whole[run.start : run.stop] for run in self.runs]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def indices(self) -> np.ndarray:
        return np.concatenate([np.arange(run.start, run.stop) for run in self.runs])

    def places(self, tokens: Tensor) -> Tensor:
        """Return where each of these tokens lies in this share, or -1 if it does not."""
        wanted, before = tokens.numpy(), 0
        places = np.full_like(wanted, -1)
        for run in self.runs:
            places = np.where((wanted >= run.start) & (wanted < run.stop), wanted - run.start + before, places)
            before += len(run)
        return torch.from_numpy(places)


class Images(Protocol):
    """The images of a micro-batch."""

    @property
    def runs(self) -> Sequence[range]:
        """The runs of consecutive tokens that images' features replace, in order."""

    @property
    def rope_offsets(self) -> np.ndarray | None:
        """For M-RoPE, what is added to `position_ids` for each of time, height and width: [3, tokens]."""

    def inputs_of_sequence(self, ids: Tensor, start: int) -> Mapping[str, Tensor]:
        """Return the model's own arguments for the sequence `ids`, which lies at `start` and shares no prefix."""

    def inputs(self, tokens: np.ndarray) -> tuple[Mapping[str, Tensor], np.ndarray]:
        """Return the processor's tensors for the images among `tokens`, and the token that each feature replaces."""


@dataclass(frozen=True)
class Batch:
    """One packed micro-batch. Its tensors are on the host, so reading them never waits for the device."""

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
    sequences: Sequence[np.ndarray] = ()  # for each example, or each side of each pair: where its tokens lie
    targets: Tensor | None = None  # of a classifier: [examples, outputs]
    token_types: Tensor | None = None  # [tokens], if any example has some that are not 0

    @property
    def image_runs(self) -> Sequence[range]:
        return () if self.images is None else self.images.runs

    def with_extras(self, **extras: Tensor) -> "Batch":
        """Return the batch with further named tensors, which an objective's `loss` can read."""
        return dataclasses.replace(self, extras={**self.extras, **extras})

    def extra(self, name: str, device: torch.device) -> Tensor:
        """Return one of the `extras`, on the device."""
        value = self.extras[name]
        return value if value.device == device else to_device(value, device)
