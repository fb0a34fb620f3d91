"""FlexAttention: one compiled kernel that reads the forest as a block-sparse mask, and gathers no keys."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from ftkit.kernels.attention.inputs import AttentionInputs, MaskPattern, ScoreOptions
from ftkit.runtime.device import to_device

BLOCK = 128
MOST_GRAPHS = 64


class Metadata(NamedTuple):
    """The block mask of one kind of layer."""

    mask: BlockMask


def prepare(inputs: AttentionInputs, pattern: MaskPattern) -> Metadata:
    """Build the block-sparse mask for one kind of layer, on the host and in memory linear in the blocks' pairs."""
    forest, queries, positions = inputs.forest, inputs.queries, inputs.position_ids
    lengths = torch.tensor([segment.stop - segment.start for segment in forest.segments])
    seen_until = torch.tensor(forest.descendants_end()).repeat_interleave(lengths)
    oldest = torch.zeros_like(positions)  # the first position that each token may see
    if pattern.chunk:
        oldest = positions - positions % pattern.chunk
    if pattern.window:
        oldest = torch.maximum(oldest, positions - pattern.window + 1)
    place, oldest = torch.from_numpy(queries.indices()), queries.take(oldest)
    newest = place  # the last token that each query may see
    if pattern.bidirectional:
        newest = torch.minimum(seen_until - 1, place + (pattern.window or len(place)) - 1)

    if images := inputs.images_for(pattern):
        last_seen = torch.arange(len(positions))
        for image in images:
            last_seen[image.start : image.stop] = image.stop - 1
        newest = queries.take(last_seen)

    # Whole blocks are judged by their extremes, so no tensor has a place for each pair of tokens.
    (first, last), (least_oldest, most_oldest) = (_extremes(each)[..., None] for each in (place, oldest))
    (first_key, last_key), (least_seen, most_seen) = _extremes(torch.arange(len(positions))), _extremes(seen_until)
    least_position, most_position = _extremes(positions)
    least_newest, most_newest = _extremes(newest)[..., None]
    some = (first_key <= most_newest) & (most_seen > first) & (most_position >= least_oldest)
    full = (last_key <= least_newest) & (least_seen > last) & (least_position >= most_oldest)
    full &= (last - first == BLOCK - 1) & (last_key - first_key == BLOCK - 1)

    # The kernel reads whole blocks of these, so they are padded.
    place, newest, oldest, seen_until, positions = (
        to_device(_padded(each).int(), inputs.device) for each in (place, newest, oldest, seen_until, positions)
    )

    def visible(_: Tensor, __: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= newest[query]) & (place[query] < seen_until[key]) & (positions[key] >= oldest[query])

    blocks = [to_device(part, inputs.device) for chosen in (some & ~full, full) for part in _listed(chosen)]
    sizes = (len(queries.indices()), len(inputs.position_ids))
    return Metadata(BlockMask.from_kv_blocks(*blocks, BLOCK_SIZE=BLOCK, mask_mod=visible, seq_lengths=sizes))  # type: ignore


def attend(query: Tensor, key: Tensor, value: Tensor, metadata: Metadata, scores: ScoreOptions) -> Tensor:
    """Attend over a micro-batch. Inputs are [1, heads, tokens, size], and the output [1, tokens, heads, size]."""
    cap = scores.softcap

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return score if cap is None else torch.tanh(score / cap) * cap

    # Uncompiled, it would build every score. That serves only to check the mask on a CPU.
    kernel: Any = flex_attention if torch.compiler.is_compiling() or query.is_cpu else _compiled_kernel
    output, extra = kernel(
        query,
        key,
        value,
        score_mod=None if cap is None else capped,
        block_mask=metadata.mask,
        scale=scores.scale,
        enable_gqa=query.shape[1] != key.shape[1],
        kernel_options={"BACKEND": "TRITON"},  # short queries would go to a kernel made for decoding
        return_aux=AuxRequest(lse=scores.sinks is not None),
    )
    if scores.sinks is not None and extra.lse is not None:
        output = (output * torch.sigmoid(extra.lse - scores.sinks.float()[:, None])[..., None]).to(query.dtype)
    return output.transpose(1, 2)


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
    """Return the minimum and the maximum of each block of `values`: [2, blocks]."""
    return torch.stack(_padded(values).view(-1, BLOCK).aminmax(dim=1))


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Turn booleans [query blocks, key blocks] into the counts and the indices that `BlockMask` takes."""
    order = chosen.int().argsort(dim=1, descending=True, stable=True)
    return chosen.sum(1).int()[None, None], order.int()[None, None]
