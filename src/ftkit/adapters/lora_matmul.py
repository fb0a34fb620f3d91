"""`x @ W.T + scale * (x @ A.T) @ B.T` with several adapters side by side."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ftkit.adapters.packed import PackedMatrix, unpack
from ftkit.runtime.device import matmul_dtype
from ftkit.runtime.matmul import linear


def lora_matmul(
    x: Tensor,
    dropped: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    a: list[Tensor],
    b: list[Tensor],
    offsets: list[int],
    scales: list[float],
    packed: PackedMatrix | None = None,
) -> Tensor:
    """Adapter i adds to the output's columns from `offsets[i]` on. The adapters read `dropped` when it is given.

    A `weight` that was unpacked from `packed` is not kept: the backward pass unpacks it again.
    """
    stacked = None if not a else a[0] if len(a) == 1 else torch.cat(a)
    source = (None, None, False) if packed is None else packed.parts()
    return _LoraMatmul.apply(x, dropped, weight, bias, stacked, *source, offsets, scales, *b)


# One operator, so that selective checkpointing can keep its result although it is built in place.
@torch.library.custom_op("ftkit::project", mutates_args=())
def project(
    x: Tensor,
    dropped: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor | None,
    b: list[Tensor],
    offsets: list[int],
    scales: list[float],
) -> tuple[Tensor, Tensor]:
    dtype = matmul_dtype(weight)
    wide = x.to(dtype)
    output = linear(wide, weight, bias)
    if a is None:
        return output.to(weight.dtype), weight.new_empty(len(x), 0)
    low = (wide if dropped is None else dropped.to(dtype)) @ a.to(dtype).t()
    for part, factor, offset, scale in zip(_by_adapter(low, b), b, offsets, scales, strict=True):
        output[:, offset : offset + len(factor)].addmm_(part, factor.to(dtype).t(), alpha=scale)
    return output.to(weight.dtype), low.to(weight.dtype)


@project.register_fake
def _project_shapes(
    x: Tensor, dropped: Any, weight: Tensor, bias: Any, a: Tensor | None, *_: Any
) -> tuple[Tensor, ...]:
    return weight.new_empty(x.shape[0], weight.shape[0]), weight.new_empty(x.shape[0], 0 if a is None else a.shape[0])


@register_flop_formula(torch.ops.ftkit.project)
def _project_flops(x: Any, dropped: Any, weight: Any, bias: Any, a: Any, b: Any, *_: Any, **__: Any) -> int:
    return int(2 * x[0] * sum(shape[0] * shape[1] for shape in [weight, a, *b] if shape is not None))


def _by_adapter(low: Tensor, b: Any) -> tuple[Tensor, ...]:
    return low.split([factor.shape[1] for factor in b], dim=1)


class _LoraMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dropped: Any, weight: Tensor, bias: Any, a: Any, *rest: Any) -> Tensor:
        codes, block_scales, transposed, offsets, scales, *b = rest
        output, low = project(x, dropped, weight, bias, a, b, offsets, scales)
        read = None if a is None and not weight.requires_grad else x if dropped is None else dropped
        ctx.save_for_backward(read, weight if codes is None else codes, block_scales, a, low, *b)
        ctx.offsets, ctx.scales, ctx.has_dropout = offsets, scales, dropped is not None
        ctx.form = None if codes is None else (transposed, list(weight.shape), weight.dtype)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, block_scales, a, low, *b = ctx.saved_tensors
        dtype = matmul_dtype(grad)
        if ctx.form is not None and ctx.needs_input_grad[0]:
            weight = unpack(weight, block_scales, *ctx.form, grad)
        grad = grad.to(dtype)
        grad_x = grad @ weight.to(dtype) if ctx.needs_input_grad[0] else None
        # A layer that is trained whole has no adapter, and so no dropout.
        grad_weight = grad.t() @ x.to(dtype) if ctx.needs_input_grad[2] else None
        grad_bias = grad.sum(0) if ctx.needs_input_grad[3] else None
        grad_dropped = grad_a = None
        grads_b = []
        if a is not None:
            grads_low = []
            for part, factor, offset, scale in zip(_by_adapter(low, b), b, ctx.offsets, ctx.scales, strict=True):
                columns = grad[:, offset : offset + factor.shape[0]]
                grads_low.append((columns @ factor.to(dtype)).mul_(scale))
                grads_b.append((columns.t() @ part.to(dtype)).mul_(scale))
            grad_low = grads_low[0] if len(b) == 1 else torch.cat(grads_low, dim=1)
            grad_a = grad_low.t() @ x.to(dtype)
            if grad_x is not None and ctx.has_dropout:
                grad_dropped = grad_low @ a.to(dtype)
            elif grad_x is not None:
                grad_x.addmm_(grad_low, a.to(dtype))
        # Autograd narrows each gradient to the dtype of its input.
        return grad_x, grad_dropped, grad_weight, grad_bias, grad_a, *[None] * 5, *grads_b
