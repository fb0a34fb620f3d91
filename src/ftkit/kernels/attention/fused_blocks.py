"""Blocks of eager attention through torch's fused CPU kernel, which has no soft-capping, sinks or dropout.

Tensors are float32, of shape [1, heads, tokens, size].
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ftkit.kernels.attention.blocks import Block, block_mask
from ftkit.kernels.attention.inputs import ScoreOptions

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def forward(
    q: Tensor, k: Tensor, v: Tensor, blocks: Sequence[Block], scores: ScoreOptions, _: None
) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp of each query's scores."""
    results = []
    for block in blocks:
        given = (_tokens(q, block.rows), _tokens(k, block.columns), _tokens(v, block.columns))
        results.append(_FORWARD(*given, **_options(block, scores)))
    outputs, log_sums = zip(*results, strict=True)
    return _joined(outputs), _joined(log_sums)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, log_sums: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the queries, keys and values. `rest` is `forward`'s last three arguments."""
    blocks, scores, _ = rest
    grads_q, grad_k, grad_v = [], None, None
    for block in blocks:
        rows, columns = block.rows, block.columns
        given = (_tokens(grad, rows), _tokens(q, rows), _tokens(k, columns), _tokens(v, columns))
        saved = (_tokens(output, rows), _tokens(log_sums, rows))
        own_q, own_k, own_v = _BACKWARD(*given, *saved, **_options(block, scores))
        grads_q.append(own_q)
        grad_k, grad_v = _added(grad_k, own_k, columns, k), _added(grad_v, own_v, columns, v)
    assert grad_k is not None and grad_v is not None
    return _joined(grads_q), grad_k, grad_v


def _added(total: Tensor | None, part: Tensor, columns: slice, like: Tensor) -> Tensor:
    """Add a block's gradient to the running one of all the keys or values."""
    if total is None and part.shape == like.shape:
        return part
    total = torch.zeros_like(like) if total is None else total
    _tokens(total, columns).add_(part)
    return total


def _options(block: Block, scores: ScoreOptions) -> dict[str, Any]:
    """Return the kernel's keyword arguments for a block.

    Its own causal mask is aligned at the top left, so a block with earlier keys needs an explicit one.
    """
    unbounded = not block.joined and (scores.window is None or block.keys <= scores.window)
    sees_all = scores.bidirectional or block.in_image
    if unbounded and (sees_all or block.queries == block.keys):
        return {"dropout_p": 0.0, "is_causal": not sees_all, "scale": scores.scale}
    mask = block_mask(block, scores.window, scores.bidirectional, torch.device("cpu"))
    return {"dropout_p": 0.0, "is_causal": False, "attn_mask": mask, "scale": scores.scale}


def _tokens(tensor: Tensor, part: slice) -> Tensor:
    return tensor if part.stop - part.start == tensor.shape[2] else tensor[:, :, part]


def _joined(parts: Any) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat([each.transpose(1, 2) for each in parts], 1).transpose(1, 2)
