"""`x @ W.T + scale * (x @ A.T) @ B.T` as one autograd function: three matmuls forward, and five backward."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.flop_counter import register_flop_formula

from ftkit.adapters.quantisation.matrix import QuantisedMatrix, dequantise
from ftkit.kernels.operators import operator
from ftkit.runtime.device import matmul_dtype

_unsafe_view = torch.ops.aten._unsafe_view.default


def lora_matmul(
    x: Tensor,
    dropped: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor | None,
    b: Tensor | None,
    scale: float,
    quantised: QuantisedMatrix | None = None,
) -> Tensor:
    """Apply a linear layer and its adapter to `x` [..., in], giving [..., out].

    `weight` is [out, in], `a` is [rank, in] and `b` is [out, rank]; both factors are None without an adapter. The
    adapter reads `dropped`, which is `x` after dropout, when that is given. A `weight` that was dequantised from
    `quantised` is not kept: the backward pass dequantises it again.
    """
    source = (None, None, None) if quantised is None else quantised.parts()
    return _LoraMatmul.apply(x, dropped, weight, bias, a, b, scale, *source)


def _project_shapes(x: Tensor, dropped: Any, weight: Tensor, bias: Any, a: Any, *_: Any) -> list[Tensor]:
    widths = [weight.shape[0]] if a is None else [weight.shape[0], a.shape[0]]
    return [weight.new_empty(x.shape[0], width) for width in widths]


# One operator, so that selective checkpointing can keep its result although that is built in place.
@operator("project", _project_shapes, traceable=True)
def _project(
    x: Tensor,
    dropped: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor | None,
    b: Tensor | None,
    scale: float,
) -> list[Tensor]:
    """Return the output [tokens, out] and, with an adapter, its low-rank activations [tokens, rank]."""
    stored, dtype = weight.dtype, matmul_dtype(weight)
    if x.dtype != dtype or stored != dtype:
        x, dropped, weight, bias, a, b = _in_dtype(dtype, x, dropped, weight, bias, a, b)
    results = [linear(x, weight, bias)]
    if a is not None and b is not None:
        results.append(linear(x if dropped is None else dropped, a))
        results[0].addmm_(results[1], b.t(), alpha=scale)
    return results if stored == dtype else _in_dtype(stored, *results)


@register_flop_formula(torch.ops.ftkit.project)
def _project_flops(x: Any, dropped: Any, weight: Any, bias: Any, a: Any, b: Any, *_: Any, **__: Any) -> int:
    return int(2 * x[0] * sum(shape[0] * shape[1] for shape in (weight, a, b) if shape is not None))


def _in_dtype(dtype: torch.dtype, *tensors: Tensor | None) -> list[Any]:
    return [None if each is None else each.to(dtype) for each in tensors]


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])


def _with_axes(rows: Tensor, leading: torch.Size) -> Tensor:
    """Undo `_as_rows`. A tracked view could not be changed in place, which some models do to a layer's output."""
    return rows if len(leading) == 1 else _unsafe_view(rows, [*leading, rows.shape[1]])


class _LoraMatmul(torch.autograd.Function):
    """A linear layer with LoRA. Of a quantised weight it saves the codes, and dequantises them again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dropped: Any, weight: Tensor, bias: Any, a: Any, b: Any, *rest: Any) -> Tensor:
        scale, codes, block_scales, ctx.decoding = rest
        rows, dropped = _as_rows(x), None if dropped is None else _as_rows(dropped)
        output, *low = _project(rows, dropped, weight, bias, a, b, scale)
        read = None if a is None and not weight.requires_grad else rows if dropped is None else dropped
        ctx.save_for_backward(read, weight if codes is None else codes, block_scales, a, b, low[0] if low else None)
        ctx.scale, ctx.has_dropout = scale, dropped is not None
        ctx.leading, ctx.input_dtype = x.shape[:-1], x.dtype
        return _with_axes(output, ctx.leading)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, block_scales, a, b, low = ctx.saved_tensors
        wants_x, wants_dropped, wants_weight, wants_bias = ctx.needs_input_grad[:4]
        if not wants_x:
            weight = None
        elif ctx.decoding is not None:
            weight = dequantise(weight, block_scales, grad, *ctx.decoding)
        leading, dtype, grad = ctx.leading, matmul_dtype(grad), _as_rows(grad)
        if grad.dtype != dtype or ctx.input_dtype != dtype:
            grad, x, weight, a, b, low = _in_dtype(dtype, grad, x, weight, a, b, low)
        grad_x = torch.mm(grad, weight) if wants_x else None
        # A layer that is trained whole has no adapter, and so no dropout.
        grad_weight = torch.mm(grad.t(), x) if wants_weight else None
        grad_bias = grad.sum(0) if wants_bias else None
        grad_dropped = grad_a = grad_b = None
        if a is not None:
            # With beta=0, `addmm` is a matmul that scales its result, and reads nothing of its first argument.
            grad_low = torch.addmm(low, grad, b, beta=0, alpha=ctx.scale)
            grad_b = torch.addmm(b, grad.t(), low, beta=0, alpha=ctx.scale)
            grad_a = torch.mm(grad_low.t(), x)
            if wants_dropped:
                grad_dropped = torch.mm(grad_low, a).view(*leading, a.shape[1])
            elif grad_x is not None and not ctx.has_dropout:
                grad_x.addmm_(grad_low, a)
        grad_x = grad_x if grad_x is None or len(leading) == 1 else grad_x.view(*leading, grad_x.shape[1])
        # Autograd narrows each gradient to the dtype of its input.
        return grad_x, grad_dropped, grad_weight, grad_bias, grad_a, grad_b, None, None, None, None
