"""Gated linear attention over a forest of sequences, in plain torch: the chunked form of a recurrence.

Each head keeps a state S of shape [key size, value size], and for each token computes

    S = exp(log_decay) * S + outer(key, update)
    output = query @ S

With `beta` this is the gated delta rule, whose update is `beta * (value - key @ decayed S)`. Without, the update is the
value itself, which is Mamba 2's scan. Tokens are multiplied a chunk at a time, and only the states pass from chunk to
chunk. Chunks that lie equally far from their roots form a level, and are computed together.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ftkit.batch import Segment
from ftkit.runtime.device import to_device

_CHUNK_SIZES = (1, 8, 16, 32, 64)
_STATE_COST = 12  # passing a state on takes about as long as this many tokens, and a level as several states
_LEVEL_COST = 48


class Chunks(NamedTuple):
    """The segments of a micro-batch, cut into chunks of one size and sorted by level."""

    size: int
    tokens: Tensor  # [chunks * size]: the token in each place. Padding repeats some token
    is_token: Tensor  # [chunks * size]: 1 for a token and 0 for padding
    places: Tensor  # [tokens]: the inverse of `tokens`
    counts: list[int]  # of chunks in each level
    continued: list[int]  # how many of a level's chunks, the first ones, need their final state
    sources: list[Tensor]  # for each level, whose state each chunk starts from: a chunk of the level before, or a root
    last_chunks: Tensor  # [segments]; it means something only if all final states are kept


def prepare(segments: Sequence[Segment], device: torch.device, keeps_states: bool = False) -> Chunks:
    """Lay out the segments of a forest. With `keeps_states`, `scan` returns the state at the end of each."""
    size = min(_CHUNK_SIZES, key=lambda size: _cost(segments, size))
    has_children = {segment.parent for segment in segments}
    # A chunk is its first token, its stop, the chunk or root that it continues, and whether its state is needed.
    chunks: list[tuple[int, int, int, bool]] = []
    levels: dict[int, list[int]] = defaultdict(list)
    ends: list[tuple[int, int]] = []  # each segment's last chunk, and the level after it
    roots = 0
    for index, (start, stop, parent) in enumerate(segments):
        source, level = (roots, 0) if parent is None else ends[parent]
        roots += parent is None
        for first in range(start, stop, size):
            needed = keeps_states or index in has_children or first + size < stop
            levels[level].append(len(chunks))
            chunks.append((first, min(stop, first + size), source, needed))
            source, level = len(chunks) - 1, level + 1
        ends.append((source, level))
    firsts, stops, sources, needed_ones = np.array(chunks).T
    by_level = [np.array(sorted(level, key=lambda chunk: not needed_ones[chunk])) for level in levels.values()]
    order, counts = np.concatenate(by_level), [len(level) for level in by_level]
    in_level = np.concatenate([np.arange(count) for count in counts])[order.argsort()]
    grid = firsts[order, None] + np.arange(size)
    is_token = (grid < stops[order, None]).ravel()
    places = np.flatnonzero(is_token)[grid.ravel()[is_token].argsort()]
    parts = [np.minimum(grid, stops[order, None] - 1).ravel(), is_token, places]
    parts += [order.argsort()[[chunk for chunk, _ in ends]], sources[by_level[0]]]
    parts += [in_level[sources[level]] for level in by_level[1:]]
    sent = to_device(torch.from_numpy(np.concatenate(parts)), device).split([len(part) for part in parts])
    continued = [int(needed_ones[level].sum()) for level in by_level]
    return Chunks(size, sent[0], sent[1], sent[2], counts, continued, list(sent[4:]), sent[3])


def _cost(segments: Sequence[Segment], size: int) -> float:
    """Estimate the time of a scan with this chunk size, in units of one token's.

    Long chunks waste time on padding and on their own square, and short ones on passing states.
    """
    depths: list[int] = []
    chunks = 0
    for start, stop, parent in segments:
        chunks += (own := -(-(stop - start) // size))
        depths.append(own + (0 if parent is None else depths[parent]))
    return chunks * (size * (1 + size / 128) + _STATE_COST) + max(depths) * _LEVEL_COST


def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    layout: Chunks,
    initial: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Run the recurrence in float32. Returns the outputs, like `value`, and each segment's final state if kept.

    `query` and `key` are [tokens, key heads, key size], and each of their heads serves a group of the value heads.
    `value` is [tokens, heads, value size], and `log_decay` and `beta` are [tokens, heads]. States are
    [sequences, heads, key size, value size]: `initial` has one for each root, and defaults to zeros.
    """
    size, key_heads = layout.size, key.shape[1]

    def by_chunk(tensor: Tensor, masked: bool = False) -> Tensor:
        """Rearrange [tokens, heads, ...] into [chunks, key heads, heads of each, size, ...], in float32."""
        rows = tensor.index_select(0, layout.tokens)
        rows = rows * layout.is_token.view(-1, *[1] * (rows.ndim - 1)) if masked else rows
        grouped = rows.view(-1, size, key_heads, rows.shape[1] // key_heads, *rows.shape[2:]).movedim(1, 3)
        return grouped.to(torch.float32, memory_format=torch.contiguous_format).contiguous()

    # Padding comes last in a chunk, does not decay, and has no update. So it changes no state and no token's output.
    q, k, v = by_chunk(query), by_chunk(key), by_chunk(value, masked=beta is None)
    decays = by_chunk(log_decay, masked=True).cumsum(-1)
    future = torch.full((size, size), -torch.inf, device=q.device).triu_(1)
    between = (decays[..., :, None] - decays[..., None, :] + future).exp()  # from token j to token i, and 0 for j > i
    attention = (q @ k.mT) * between
    from_start, to_end = decays.exp()[..., None], (decays[..., -1:] - decays).exp()[..., None]
    if beta is None:
        readers, solver = q, decays  # the second is a placeholder
    else:
        # Each update depends on the earlier ones of its chunk, through a triangular system.
        strength = by_chunk(beta, masked=True)
        system = (k @ k.mT) * (between * strength[..., None])
        identity = torch.eye(size, device=q.device).expand_as(system)
        inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
        readers, solver = torch.cat([q, k], -2), inverse * strength[..., None, :]

    # A state is [chunks, key heads, heads of each, key size, value size].
    state = None if initial is None else initial.float().unflatten(1, (key_heads, -1))
    outputs, states = [], []
    levels = zip(*(each.split(layout.counts) for each in (readers, k, v, attention, solver, from_start, to_end)))  # noqa: B905
    for (reader, keys, updates, mixing, solve, grown, left), source, kept in zip(
        levels, layout.sources, layout.continued, strict=True
    ):
        recalled = None
        if state is not None:
            state = state.index_select(0, source)
            recalled = (reader @ state).split(size, -2)
        if beta is not None:
            updates = solve @ (updates if recalled is None else torch.addcmul(updates, recalled[1], grown, value=-1))
        output = mixing @ updates
        outputs.append(output if recalled is None else torch.addcmul(output, recalled[0], grown))
        if kept:
            added = _first(keys, kept).mT @ (_first(updates, kept) * _first(left, kept))
            state = added if state is None else torch.addcmul(added, _first(state, kept), grown[:kept, ..., -1:, :])
            states.append(state)
    output = torch.cat(outputs).to(value.dtype).movedim(3, 1).reshape(-1, *value.shape[1:])
    keeps_all = layout.continued == layout.counts
    finals = torch.cat(states).index_select(0, layout.last_chunks).flatten(1, 2) if keeps_all else None
    return output.index_select(0, layout.places), finals


def step(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None, initial: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the recurrence for one token of each sequence, as in decoding. Shapes are `scan`'s. It updates `initial`."""
    group = value.shape[1] // key.shape[1]
    q, k = (each.float().repeat_interleave(group, 1)[:, :, None] for each in (query, key))
    state, update = initial.mul_(log_decay.float().exp()[..., None, None]), value.float()[:, :, None]
    if beta is not None:
        update = (update - k @ state) * beta.float()[..., None, None]
    return (q @ state.addcmul_(k.mT, update))[:, :, 0].to(value.dtype), state


def _first(tensor: Tensor, count: int) -> Tensor:
    """Return `tensor[:count]`, or the tensor itself if that is all. A slice would cost its backward pass a copy."""
    return tensor if count == len(tensor) else tensor[:count]
