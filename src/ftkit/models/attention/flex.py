"""FlexAttention: one compiled kernel that reads the forest as a block-sparse mask, and gathers no keys."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from ftkit.models.attention.spans import Reach, Scores, Situation
from ftkit.runtime.device import to_device

BLOCK = 128
MOST_GRAPHS = 64


class View(NamedTuple):
    mask: BlockMask


def prepare(situation: Situation, reach: Reach) -> View:
    forest, queries, positions = situation.forest, situation.queries, situation.position_ids
    lengths = torch.tensor([segment.stop - segment.start for segment in forest.segments])
    seen_until = torch.tensor(forest.reach()).repeat_interleave(lengths)
    oldest = torch.zeros_like(positions)  # the first position that each token may see
    if reach.chunk:
        oldest = positions - positions % reach.chunk
    if reach.window:
        oldest = torch.maximum(oldest, positions - reach.window + 1)
    place, oldest = torch.arange(queries.start, queries.stop), oldest[queries.start : queries.stop]
    newest = place  # the last token that each query may see
    if reach.both_ways:
        newest = torch.minimum(seen_until - 1, place + (reach.window or len(place)) - 1)

    # Whole blocks are judged by their extremes, so no tensor has a place for each pair of tokens.
    (first, last), (least_oldest, most_oldest) = (_extremes(each)[..., None] for each in (place, oldest))
    (first_key, last_key), (least_seen, most_seen) = _extremes(torch.arange(len(positions))), _extremes(seen_until)
    least_position, most_position = _extremes(positions)
    least_newest, most_newest = _extremes(newest)[..., None]
    some = (first_key <= most_newest) & (most_seen > first) & (most_position >= least_oldest)
    full = (last_key <= least_newest) & (least_seen > last) & (least_position >= most_oldest)
    full &= (last - first == BLOCK - 1) & (last_key - first_key == BLOCK - 1)

    # The kernel reads whole blocks of these.
    place, newest, oldest, seen_until, positions = (
        to_device(_padded(each).int(), situation.device) for each in (place, newest, oldest, seen_until, positions)
    )

    def visible(_: Tensor, __: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= newest[query]) & (place[query] < seen_until[key]) & (positions[key] >= oldest[query])

    blocks = [to_device(part, situation.device) for chosen in (some & ~full, full) for part in _listed(chosen)]
    sizes = (len(queries), len(situation.position_ids))
    return View(BlockMask.from_kv_blocks(*blocks, BLOCK_SIZE=BLOCK, mask_mod=visible, seq_lengths=sizes))  # type: ignore


def attend(query: Tensor, key: Tensor, value: Tensor, view: View, scores: Scores) -> Tensor:
    cap = scores.softcap

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return score if cap is None else torch.tanh(score / cap) * cap

    # Uncompiled, it would build every score. That serves only to check the mask on a CPU.
    kernel: Any = flex_attention if torch.compiler.is_compiling() or query.is_cpu else _compiled_kernel
    output, extra = kernel(
        query.transpose(0, 1)[None],
        key.transpose(0, 1)[None],
        value.transpose(0, 1)[None],
        score_mod=None if cap is None else capped,
        block_mask=view.mask,
        scale=scores.scale,
        enable_gqa=query.shape[1] != key.shape[1],
        kernel_options={"BACKEND": "TRITON"},  # short queries would go to a kernel made for decoding
        return_aux=AuxRequest(lse=scores.sinks is not None),
    )
    if scores.sinks is not None and extra.lse is not None:
        output = (output * torch.sigmoid(extra.lse - scores.sinks.float()[:, None])[..., None]).to(query.dtype)
    return output[0].transpose(0, 1)


def _compiled_kernel(*args: Any, **kwargs: Any) -> Any:
    # A few sizes, to train and to evaluate, pass Dynamo's usual limit. Past it, every score would be built.
    with torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS):
        return _compiled()(*args, **kwargs)


@functools.cache
def _compiled() -> Any:
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def _padded(values: Tensor) -> Tensor:
    return torch.cat([values, values[-1:].expand(-len(values) % BLOCK)])


def _extremes(values: Tensor) -> Tensor:
    return torch.stack(_padded(values).view(-1, BLOCK).aminmax(dim=1))


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries: how many blocks of keys, and which."""
    order = chosen.int().argsort(dim=1, descending=True, stable=True)
    return chosen.sum(1).int()[None, None], order.int()[None, None]
