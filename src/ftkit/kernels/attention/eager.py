"""Attention in float32, a block of queries at a time. It runs anywhere, in memory linear in the length.

It is one operator to the compiler, which therefore never sees how many examples a micro-batch has.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils.flop_counter import register_flop_formula

from ftkit.kernels.attention import fused_blocks, matmul_blocks
from ftkit.kernels.attention.blocks import blocks
from ftkit.kernels.attention.inputs import AttentionInputs, MaskPattern, ScoreOptions, Spans, index_spans
from ftkit.kernels.operators import operator
from ftkit.runtime.device import acts_as_cpu


def prepare(inputs: AttentionInputs, pattern: MaskPattern) -> Spans:
    """Build the spans for one kind of layer. Their cumulative lengths stay on the host."""
    return index_spans(inputs, pattern, ends_on=torch.device("cpu"))


def attend(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scores: ScoreOptions) -> Tensor:
    """Attend over a micro-batch. Inputs are [1, heads, tokens, size], and the output [1, tokens, heads, size]."""
    # As a view, it would keep the queries and keys of its fused projection alive.
    value = value.clone(memory_format=torch.contiguous_format)
    seed = torch.randint(2**62, (), device="cpu") if scores.dropout else None  # the backward pass draws the same masks
    layout = (spans.cu_seqlens_q, spans.cu_seqlens_k, spans.key_index, spans.ahead)
    settings = (scores.scale, scores.window, scores.softcap, scores.bidirectional, scores.dropout)
    return _Attention.apply(query, key, value, scores.sinks, *layout, seed, *settings)


class _Attention(torch.autograd.Function):
    """Autograd for the two operators below. Like flash attention, it keeps no scores and computes them again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
        output, statistics = _forward(query, key, value, *rest)
        ctx.save_for_backward(query, key, value, output, statistics, *rest[:6])
        ctx.settings = rest[6:]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 11


def _implementation(query: Tensor, value: Tensor, scores: ScoreOptions) -> Any:
    """Return the module that computes the blocks: torch's fused CPU kernel where it can, and else plain matmuls."""
    plain = scores.softcap is None and scores.sinks is None and not scores.dropout
    return fused_blocks if plain and acts_as_cpu(query.device) and query.shape[3] == value.shape[3] else matmul_blocks


def _float32(*tensors: Tensor) -> list[Tensor]:
    return [each if each.dtype == torch.float32 else each.float() for each in tensors]


def _token_major(result: Tensor, dtype: torch.dtype) -> Tensor:
    """Lay out [1, heads, tokens, ...] with each token's heads together in memory, as projections hold them."""
    width = math.prod(result.shape[3:])
    if result.dtype == dtype and result.stride()[1:3] == (width, width * result.shape[1]):
        return result
    return _empty_token_major(result, result.shape, dtype).copy_(result)


def _empty_token_major(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return like.new_empty(1, shape[2], shape[1], *shape[3:], dtype=dtype).transpose(1, 2)


def _needed(key_index: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    """Return the key index, or None if it is the identity. A compiled block always gets one."""
    return None if key_index is None or key_index.shape[0] == query.shape[2] == key.shape[2] else key_index


def _forward_shapes(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    heads, tokens = query.shape[1:3]
    return query.new_empty(1, tokens, heads, value.shape[3]), _empty_token_major(query, query.shape[:3], torch.float32)


@operator("eager_attention", _forward_shapes)
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    key_index: Tensor | None,
    ahead: Tensor | None,
    seed: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
    bidirectional: bool,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    """Return the output [1, tokens, heads, size], and a statistic [1, heads, tokens] for the backward pass."""
    scores = ScoreOptions(scale, window, softcap, sinks, dropout, bidirectional)
    if (key_index := _needed(key_index, query, key)) is not None:
        key, value = key.index_select(2, key_index), value.index_select(2, key_index)
    parts = blocks(cu_seqlens_q, cu_seqlens_k, window, bidirectional, query.is_cpu, ahead)
    output, statistics = _implementation(query, value, scores).forward(
        *_float32(query, key, value), parts, scores, seed
    )
    return _token_major(output, query.dtype).transpose(1, 2), _token_major(statistics, torch.float32)


def _backward_shapes(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> list[Tensor]:
    return [_empty_token_major(each, each.shape, each.dtype) for each in (query, key, value)]


@operator("eager_attention_backward", _backward_shapes)
def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    statistics: Tensor,
    sinks: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    key_index: Tensor | None,
    ahead: Tensor | None,
    seed: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
    bidirectional: bool,
    dropout: float,
) -> list[Tensor]:
    """Return the gradients of the queries, keys and values."""
    scores = ScoreOptions(scale, window, softcap, sinks, dropout, bidirectional)
    key_index = _needed(key_index, query, key)
    seen = (key, value) if key_index is None else (key.index_select(2, key_index), value.index_select(2, key_index))
    parts = blocks(cu_seqlens_q, cu_seqlens_k, window, bidirectional, query.is_cpu, ahead)
    given = _float32(grad.transpose(1, 2), query, *seen, output.transpose(1, 2))
    grad_q, grad_k, grad_v = _implementation(query, value, scores).backward(*given, statistics, parts, scores, seed)
    if key_index is not None:
        grad_k = grad_k.new_zeros(key.shape).index_add_(2, key_index, grad_k)
        grad_v = grad_v.new_zeros(value.shape).index_add_(2, key_index, grad_v)
    return [_token_major(each, query.dtype) for each in (grad_q, grad_k, grad_v)]


def _matmul_flops(
    query: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    ahead: Tensor | None,
    window: int | None,
    bidirectional: bool,
) -> int:
    """Count the FLOPs of one matmul over all the blocks."""
    if is_fake(query):  # the compiler, weighing what to recompute, does not know the spans
        return 0
    parts = blocks(cu_seqlens_q, cu_seqlens_k, window, bidirectional, query.is_cpu, ahead)
    pairs = sum(each.queries * each.keys for each in parts)
    return int(2 * pairs * query.shape[1] * query.shape[3])


@register_flop_formula(torch.ops.ftkit.eager_attention, get_raw=True)
def _forward_flops(*inputs: Any, **_: Any) -> int:
    return 2 * _matmul_flops(inputs[0], inputs[4], inputs[5], inputs[7], inputs[10], inputs[12])


@register_flop_formula(torch.ops.ftkit.eager_attention_backward, get_raw=True)
def _backward_flops(*inputs: Any, **_: Any) -> int:
    return 5 * _matmul_flops(inputs[1], inputs[7], inputs[8], inputs[10], inputs[13], inputs[15])
