"""Attention as plain float32 matmuls, a block of queries at a time. It runs anywhere, in memory linear in the length.

It is one operator to the compiler, which therefore never sees how many examples a micro-batch has.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils.flop_counter import register_flop_formula

from ftkit.models.attention.blocks import Block, blocks, most_queries
from ftkit.models.attention.spans import Reach, Scores, Situation, Spans, index_spans


def prepare(situation: Situation, reach: Reach) -> Spans:
    return index_spans(situation, reach, ends_on=torch.device("cpu"))


def attend(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scores: Scores) -> Tensor:
    ends = (spans.query_ends, spans.key_ends, spans.key_index)
    value = value.contiguous()  # as a view, it would keep the queries and keys of its fused projection alive
    seed = torch.randint(2**62, (), device="cpu") if scores.dropout else None  # the backward pass draws the same masks
    settings = (scores.scale, scores.window, scores.softcap, scores.both_ways, scores.dropout)
    return eager_attention(query, key, value, scores.sinks, *ends, seed, *settings)[0]


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    """[tokens, heads, size] to [key heads, tokens, heads of each, size], so that no key is repeated."""
    grouped = tensor.unflatten(1, (key_heads, -1)).transpose(0, 1)
    return grouped.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _by_token(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.transpose(0, 1).to(dtype, memory_format=torch.contiguous_format, copy=True).flatten(1, 2)


def _keys(tensor: Tensor, index: Tensor | None) -> Tensor:
    by_head = tensor.transpose(0, 1).float()
    return by_head.contiguous() if index is None else by_head.index_select(1, index)


class _Scorer:
    def __init__(self, device: torch.device, window: int | None, softcap: float | None, both_ways: bool) -> None:
        side = most_queries(device.type == "cpu")
        self.future = torch.full((side, side), -torch.inf, device=device).triu_(1)
        self.window, self.softcap = window, softcap
        self.foresight = 0 if not both_ways else None if window is None else window - 1

    def __call__(self, query: Tensor, key: Tensor, block: Block) -> tuple[Tensor, Tensor | None]:
        """Masked scores [key heads, queries × heads of each, keys], and the slope of the cap."""
        count, keys, ahead = query.shape[1], key.shape[1], block.ahead
        scores, slope = query.flatten(1, 2) @ key.mT, None
        if self.softcap is not None:
            slope = 1 - scores.div_(self.softcap).tanh_().square()
            scores.mul_(self.softcap)
        grid = scores.unflatten(1, (count, -1))
        if block.joined:
            grid += self._apart(block)[:, None]
            return scores, slope
        if self.foresight is not None and (unseen := count + ahead - self.foresight) > 0:
            grid[..., keys - unseen :] += self.future[:count, None, :unseen]
        if self.window is not None and (expired := keys - ahead - self.window) > 0:
            grid[:, count - expired :, :, :expired] += self.future.t()[1 : expired + 1, None, :expired]
        return scores, slope

    def _apart(self, block: Block) -> Tensor:
        """The mask of a block of several spans. Each sees its own keys only."""
        mask = self.future.new_full((block.queries, block.keys), -torch.inf)
        row = column = 0
        for queries, keys in block.joined:
            own = mask[row : row + queries, column : column + keys]
            own.triu_(keys - queries + 1 if self.foresight == 0 else keys)
            row, column = row + queries, column + keys
        return mask


def _dropout(seed: Tensor | None, rate: float, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Gives, block by block, what dropout multiplies the weights by."""
    generator = None if seed is None else torch.Generator(device).manual_seed(int(seed))
    return lambda weights: torch.empty_like(weights).bernoulli_(1 - rate, generator=generator).div_(1 - rate)


@torch.library.custom_op("ftkit::eager_attention", mutates_args=())
def eager_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    query_ends: Tensor,
    key_ends: Tensor,
    key_index: Tensor | None,
    seed: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
    both_ways: bool,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    """The output, and the share of each query's attention that the sink leaves to the keys."""
    q = _by_key_head(query, key.shape[1]).mul_(scale)
    k, v = _keys(key, key_index), _keys(value, key_index)
    output, kept = q.new_empty(*q.shape[:3], v.shape[2]), q.new_ones(*q.shape[:3], 1)
    score, draw = _Scorer(q.device, window, softcap, both_ways), _dropout(seed, dropout, q.device)
    for block in blocks(query_ends, key_ends, window, both_ways, q.is_cpu):
        rows, columns = block.rows, block.columns
        scores, _ = score(q[:, rows], k[:, columns], block)
        weights = scores.softmax(-1).mul_(draw(scores)) if dropout else scores.softmax(-1)
        output[:, rows] = (weights @ v[:, columns]).view_as(output[:, rows])
        if sinks is not None:
            mass = scores.logsumexp(-1).view_as(kept[:, rows])
            kept[:, rows] = torch.sigmoid(mass - sinks.float().view(len(q), 1, -1, 1))
    return _by_token(output if sinks is None else output.mul_(kept), query.dtype), kept


@torch.library.custom_op("ftkit::eager_attention_backward", mutates_args=())
def _gradients(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kept: Tensor,
    query_ends: Tensor,
    key_ends: Tensor,
    key_index: Tensor | None,
    seed: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
    both_ways: bool,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    q = _by_key_head(query, key.shape[1]).mul_(scale)
    k, v = _keys(key, key_index), _keys(value, key_index)
    grad = _by_key_head(grad, key.shape[1]).mul_(kept)
    grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    score, draw = _Scorer(q.device, window, softcap, both_ways), _dropout(seed, dropout, q.device)
    for block in blocks(query_ends, key_ends, window, both_ways, q.is_cpu):
        rows, columns = block.rows, block.columns
        scores, slope = score(q[:, rows], k[:, columns], block)
        weights, grad_output = scores.softmax(-1), grad[:, rows].flatten(1, 2)
        applied = draw(scores).mul_(weights) if dropout else weights
        grad_v[:, columns] += applied.mT @ grad_output
        grad_scores = (grad_output @ v[:, columns].mT).mul_(applied)
        mean = grad_scores.sum(-1, keepdim=True).mul_(kept[:, rows].flatten(1, 2))
        grad_scores.addcmul_(weights, mean, value=-1)
        grad_scores = grad_scores if slope is None else grad_scores.mul_(slope)
        grad_q[:, rows] = (grad_scores @ k[:, columns]).view_as(grad_q[:, rows])
        grad_k[:, columns] += grad_scores.mT @ q[:, rows].flatten(1, 2)

    def scattered(gathered: Tensor, like: Tensor) -> Tensor:
        if key_index is not None:
            gathered = gathered.new_zeros(len(gathered), len(like), like.shape[2]).index_add_(1, key_index, gathered)
        return gathered.transpose(0, 1).to(like.dtype, memory_format=torch.contiguous_format, copy=True)

    return _by_token(grad_q.mul_(scale), query.dtype), scattered(grad_k, key), scattered(grad_v, value)


@eager_attention.register_fake
def _output_shapes(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads = query.shape[:2]
    kept = query.new_empty(key.shape[1], tokens, heads // key.shape[1], 1, dtype=torch.float32)
    return query.new_empty(tokens, heads, value.shape[2]), kept


@_gradients.register_fake
def _gradient_shapes(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1], *inputs[4:8])
    ctx.settings = inputs[8:]


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 10


eager_attention.register_autograd(_backward, setup_context=_save)


def _matmul_flops(query: Tensor, query_ends: Tensor, key_ends: Tensor, window: int | None, both_ways: bool) -> int:
    if is_fake(query):  # the compiler, weighing what to recompute, does not know the spans
        return 0
    pairs = sum(each.queries * each.keys for each in blocks(query_ends, key_ends, window, both_ways, query.is_cpu))
    return int(2 * pairs * query.shape[1] * query.shape[2])


@register_flop_formula(torch.ops.ftkit.eager_attention, get_raw=True)
def _forward_flops(*inputs: Any, **_: Any) -> int:
    return 2 * _matmul_flops(inputs[0], inputs[4], inputs[5], inputs[9], inputs[11])


@register_flop_formula(torch.ops.ftkit.eager_attention_backward, get_raw=True)
def _backward_flops(*inputs: Any, **_: Any) -> int:
    return 5 * _matmul_flops(inputs[1], inputs[5], inputs[6], inputs[10], inputs[12])
