"""Rows sorted by expert, each multiplied by its own expert's matrix."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ftkit.runtime.device import matmul_dtype

ALIGNMENT = 8  # elements: the kernel needs strides of 16 bytes


def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """[n, in] by [experts, in, out]. Expert e has the rows up to `ends[e]`, and the last end is n."""
    return _GroupedMatmul.apply(rows, matrices, ends)


class _GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, matrices, ends)
        return multiply_groups(rows, matrices, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, matrices, ends = ctx.saved_tensors
        return (
            multiply_groups(grad, matrices.mT, ends) if ctx.needs_input_grad[0] else None,
            _sum_groups(rows, grad, ends) if ctx.needs_input_grad[1] else None,
            None,
        )


def _has_kernel(rows: Tensor, width: int) -> bool:
    if not len(rows) or rows.shape[1] % ALIGNMENT or width % ALIGNMENT or matmul_dtype(rows) != rows.dtype:
        return False
    if rows.device.type == "cuda":
        return torch.version.hip is None and torch.cuda.get_device_capability(rows.device) >= (8, 0)
    return rows.device.type == "cpu"


def _bounds(ends: Tensor) -> list[slice]:
    stops = ends.tolist()
    return [slice(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]


# Operators of our own hide from the compiler both the loop and the kernel's lack of float32 there.
@torch.library.custom_op("ftkit::multiply_groups", mutates_args=())
def multiply_groups(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if _has_kernel(rows, matrices.shape[2]):
        return torch.nn.functional.grouped_mm(rows.contiguous(), matrices, offs=ends)
    dtype = matmul_dtype(rows)
    output = rows.new_empty(len(rows), matrices.shape[2])
    for matrix, group in zip(matrices, _bounds(ends), strict=True):
        if group.stop > group.start:
            output[group] = rows[group].to(dtype) @ matrix.to(dtype)
    return output


@torch.library.custom_op("ftkit::sum_groups", mutates_args=())
def _sum_groups(rows: Tensor, grad: Tensor, ends: Tensor) -> Tensor:
    if _has_kernel(rows, grad.shape[1]):
        products = torch.nn.functional.grouped_mm(rows.contiguous().t(), grad.contiguous(), offs=ends)
        # The kernel need not write the result of an expert without rows.
        idle = torch.diff(ends, prepend=ends.new_zeros(1)) == 0
        return products.masked_fill_(idle[:, None, None], 0)
    dtype = matmul_dtype(rows)
    return torch.stack([rows[group].to(dtype).t() @ grad[group].to(dtype) for group in _bounds(ends)]).to(rows.dtype)


@multiply_groups.register_fake
def _multiply_shape(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[2])


@_sum_groups.register_fake
def _sum_shape(rows: Tensor, grad: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(ends.shape[0], rows.shape[1], grad.shape[1])


@register_flop_formula([torch.ops.ftkit.multiply_groups, torch.ops.ftkit.sum_groups])
def _flops(rows: Any, other: Any, *_: Any, **__: Any) -> int:
    return int(2 * rows[0] * rows[1] * other[-1])
