"""Blocks of eager attention as plain matmuls, on any device, with soft-capping, sinks and dropout.

Tensors are float32, of shape [1, heads, tokens, size].
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ftkit.kernels.attention.blocks import Block, block_mask
from ftkit.kernels.attention.inputs import ScoreOptions


def forward(
    query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[Block], scores: ScoreOptions, seed: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the output, and the share of each query's attention that the sink leaves to the keys."""
    q, k, v = _by_key_head(query, key.shape[1]).mul_(scores.scale), key[0].contiguous(), value[0].contiguous()
    output, kept = q.new_empty(*q.shape[:3], v.shape[2]), q.new_ones(*q.shape[:3], 1)
    draw = _dropout(seed, scores.dropout, q.device)
    for block in blocks:
        rows, columns = block.rows, block.columns
        logits, _ = _masked_scores(q[:, rows], k[:, columns], block, scores)
        weights = logits.softmax(-1).mul_(draw(logits)) if scores.dropout else logits.softmax(-1)
        output[:, rows] = (weights @ v[:, columns]).view_as(output[:, rows])
        if scores.sinks is not None:
            mass = logits.logsumexp(-1).view_as(kept[:, rows])
            kept[:, rows] = torch.sigmoid(mass - scores.sinks.float().view(len(q), 1, -1, 1))
    return _by_head(output if scores.sinks is None else output.mul_(kept)), _by_head(kept)[..., 0]


def backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, _: Tensor, kept: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the queries, keys and values. `rest` is `forward`'s last three arguments."""
    blocks, scores, seed = rest
    q, k, v = _by_key_head(query, key.shape[1]).mul_(scores.scale), key[0].contiguous(), value[0].contiguous()
    kept = _by_key_head(kept[..., None], len(k))
    grad = _by_key_head(grad, len(k)).mul_(kept)
    grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    draw = _dropout(seed, scores.dropout, q.device)
    for block in blocks:
        rows, columns = block.rows, block.columns
        logits, slope = _masked_scores(q[:, rows], k[:, columns], block, scores)
        weights, grad_output = logits.softmax(-1), grad[:, rows].flatten(1, 2)
        applied = draw(logits).mul_(weights) if scores.dropout else weights
        grad_v[:, columns] += applied.mT @ grad_output
        grad_scores = (grad_output @ v[:, columns].mT).mul_(applied)
        mean = grad_scores.sum(-1, keepdim=True).mul_(kept[:, rows].flatten(1, 2))
        grad_scores.addcmul_(weights, mean, value=-1)
        grad_scores = grad_scores if slope is None else grad_scores.mul_(slope)
        grad_q[:, rows] = (grad_scores @ k[:, columns]).view_as(grad_q[:, rows])
        grad_k[:, columns] += grad_scores.mT @ q[:, rows].flatten(1, 2)
    return _by_head(grad_q.mul_(scores.scale)), grad_k[None], grad_v[None]


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    """Copy a tensor into [key heads, tokens, heads of each, size], so that no key need be repeated."""
    return tensor[0].unflatten(0, (key_heads, -1)).transpose(1, 2).clone(memory_format=torch.contiguous_format)


def _by_head(tensor: Tensor) -> Tensor:
    """Undo `_by_key_head`."""
    return tensor.transpose(1, 2).flatten(0, 1)[None]


def _masked_scores(query: Tensor, key: Tensor, block: Block, scores: ScoreOptions) -> tuple[Tensor, Tensor | None]:
    """Return the masked scores [key heads, queries × heads of each, keys], and the soft-cap's derivative."""
    logits, slope = query.flatten(1, 2) @ key.mT, None
    if scores.softcap is not None:
        slope = 1 - logits.div_(scores.softcap).tanh_().square()
        logits.mul_(scores.softcap)
    mask = block_mask(block, scores.window, scores.bidirectional, query.device)
    logits.unflatten(1, (block.queries, -1)).add_(mask[:, None])
    return logits, slope


def _dropout(seed: Tensor | None, rate: float, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return a function that draws, block by block, what dropout multiplies the attention weights by."""
    generator = None if seed is None else torch.Generator(device).manual_seed(int(seed))
    return lambda weights: torch.empty_like(weights).bernoulli_(1 - rate, generator=generator).div_(1 - rate)
