"""The inputs of an attention backend, and a micro-batch's layout as the `cu_seqlens` of variable-length kernels."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ftkit.batch import Forest, TokenShare
from ftkit.runtime.device import to_device


class MaskPattern(NamedTuple):
    """Which tokens of its own example a layer's query sees: all earlier ones, a sliding window, or a chunk."""

    window: int | None = None
    chunk: int | None = None
    bidirectional: bool = False  # as far ahead as back. Such a layer meets no shared prefix, and no CP
    bidirectional_images: bool = False  # an image's tokens also see the rest of that image


class ScoreOptions(NamedTuple):
    """What a layer does to its attention scores."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    dropout: float = 0.0
    bidirectional: bool = False


@dataclass(frozen=True)
class AttentionInputs:
    """The layout of a micro-batch, from which a backend's `prepare` builds its metadata."""

    forest: Forest
    position_ids: Tensor  # of all the tokens, on the host
    queries: TokenShare  # this rank's tokens
    device: torch.device
    dtype: torch.dtype
    max_seqlen: int  # no example of the run is longer
    most_spans: int | None = None  # pad the metadata to this, for CUDA graphs
    always_gather: bool = False  # a compiled block must see the same kind of input every time
    images: Sequence[range] = ()  # the runs of image tokens, in order

    def images_for(self, pattern: MaskPattern) -> Sequence[range]:
        """Return the runs of tokens that attend in both directions in this kind of layer."""
        return self.images if pattern.bidirectional_images else ()


class Spans(NamedTuple):
    """The metadata of a variable-length kernel, in which each span is one sequence.

    Span i has the queries from `cu_seqlens_q[i]` to `cu_seqlens_q[i + 1]`, and likewise the gathered keys. A shared
    prefix is among the keys of every span that continues it.
    """

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    key_index: Tensor | None  # None where the keys already lie in order
    max_seqlen: int
    ahead: Tensor | None = None  # each span's `Span.ahead`, or -1, and one more -1; None if no span can have one

    def gather(self, keys: Tensor, dim: int) -> Tensor:
        """Return the keys or values in the spans' order. `dim` is their token axis."""
        return keys if self.key_index is None else keys.index_select(dim, self.key_index)


def index_spans(inputs: AttentionInputs, pattern: MaskPattern, ends_on: torch.device) -> Spans:
    """Lay out this rank's queries for one kind of layer. The cumulative lengths go to the device `ends_on`."""
    limits = (pattern.chunk, pattern.window, inputs.images_for(pattern))
    spans = [span for run in inputs.queries.runs for span in inputs.forest.spans(run, *limits)]
    spare = [0] * ((inputs.most_spans or len(spans)) - len(spans))

    def ends(sizes: list[int]) -> Tensor:
        return to_device(torch.tensor([0, *itertools.accumulate(sizes + spare)], dtype=torch.int32), ends_on)

    index = torch.cat([torch.arange(run.start, run.stop) for span in spans for run in span.keys])
    in_order = not inputs.always_gather and torch.equal(index, torch.arange(len(inputs.position_ids)))
    # Dynamo would compile again for a tensor of one element, so this one is as long as the cumulative lengths.
    ahead = [-1 if span.ahead is None else span.ahead for span in spans] + [-1] * (1 + len(spare))
    return Spans(
        cu_seqlens_q=ends([span.queries for span in spans]),
        cu_seqlens_k=ends([sum(map(len, span.keys)) for span in spans]),
        key_index=None if in_order else to_device(index, inputs.device),
        max_seqlen=inputs.max_seqlen,
        ahead=torch.tensor(ahead, dtype=torch.int32) if pattern.bidirectional_images else None,
    )


def hidden_keys(queries: int, keys: int, window: int | None, device: torch.device, ahead: int | None = None) -> Tensor:
    """Return a mask [queries, keys] that is true where a query may not look.

    The last query is the last key. If `ahead` is given, attention is bidirectional, and that many keys follow it.
    """
    last = keys - (ahead or 0)
    age = torch.arange(last - queries, last, device=device)[:, None] - torch.arange(keys, device=device)
    age = age if ahead is None else age.abs()
    return (age < 0) if window is None else (age < 0) | (age >= window)
