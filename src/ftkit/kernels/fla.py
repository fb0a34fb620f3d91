"""The recurrence of `linear_attention.py` on the Triton kernels of flash-linear-attention, with variable lengths.

Those kernels take a first state for each sequence and differentiate the last one. So a forest is one call for each of
its depths, in which every branch starts from its parent's final state.
"""

import importlib.util
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ftkit.batch import Segment
from ftkit.runtime.device import to_device


class _Depth(NamedTuple):
    """The segments that have equally many ancestors."""

    tokens: int
    cu_seqlens: Tensor
    cu_seqlens_cpu: Tensor  # which spares the kernels a wait for the device
    sources: Tensor  # for each segment, its parent among those of the depth before; at depth 0, its own number


class Depths(NamedTuple):
    """A micro-batch's segments, grouped by their number of ancestors."""

    depths: list[_Depth]
    order: Tensor | None  # the tokens, sorted by depth. None if there is only one
    places: Tensor  # the inverse of `order`
    segment_places: Tensor  # the same for the segments
    keeps_states: bool


def is_installed() -> bool:
    return importlib.util.find_spec("fla") is not None


def prepare(segments: Sequence[Segment], device: torch.device, keeps_states: bool = False) -> Depths:
    """Lay out the segments of a forest. With `keeps_states`, `scan` returns the state at the end of each."""

    def sent(values: Sequence[int] | np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(np.array(values, np.int64)), device)

    members: dict[int, list[int]] = defaultdict(list)
    homes: list[tuple[int, int]] = []  # each segment's depth, and its place there
    for index, segment in enumerate(segments):
        depth = 0 if segment.parent is None else homes[segment.parent][0] + 1
        homes.append((depth, len(members[depth])))
        members[depth].append(index)
    depths = []
    for indices in members.values():
        own = [segments[index] for index in indices]
        ends = torch.tensor([0, *(each.stop - each.start for each in own)]).cumsum(0)
        sources = [place if each.parent is None else homes[each.parent][1] for place, each in enumerate(own)]
        depths.append(_Depth(int(ends[-1]), to_device(ends, device), ends, sent(sources)))
    in_order = [index for indices in members.values() for index in indices]
    order = np.concatenate([np.arange(segments[index].start, segments[index].stop) for index in in_order])
    sorting = None if len(depths) == 1 else sent(order)
    return Depths(depths, sorting, sent(order.argsort()), sent(np.argsort(in_order)), keeps_states)


def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    layout: Depths,
    initial: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Run the recurrence as `linear_attention.scan` does, with the same shapes, in the dtype of `value`."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    if beta is None:  # this kernel has no grouped heads
        query, key = (each.repeat_interleave(value.shape[1] // key.shape[1], 1) for each in (query, key))
    kernel = chunk_simple_gla if beta is None else chunk_gated_delta_rule
    inputs = [query.to(value.dtype), key.to(value.dtype), value, log_decay, *([] if beta is None else [beta])]
    if layout.order is not None:
        inputs = [each.index_select(0, layout.order) for each in inputs]
    lengths, state = [depth.tokens for depth in layout.depths], initial
    outputs, states = [], []
    for depth, *given in zip(layout.depths, *(each[None].split(lengths, 1) for each in inputs), strict=True):
        output, state = kernel(
            *given,
            scale=1.0,
            initial_state=None if state is None else state.index_select(0, depth.sources),
            output_final_state=layout.keeps_states or depth is not layout.depths[-1],
            cu_seqlens=depth.cu_seqlens,
            cu_seqlens_cpu=depth.cu_seqlens_cpu,
        )
        outputs.append(output.squeeze(0))
        states.append(state)
    finals = torch.cat(states).index_select(0, layout.segment_places) if layout.keeps_states else None
    return outputs[0] if layout.order is None else torch.cat(outputs).index_select(0, layout.places), finals
