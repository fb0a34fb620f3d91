"""Rows sorted by expert, each multiplied by its own expert's matrix."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ftkit.adapters.packed import PackedMatrix, unpack
from ftkit.runtime.device import matmul_dtype

ALIGNMENT = 8  # elements: the kernel needs strides of 16 bytes
_MOST_GROUPS = 1023


def has_kernel(device: torch.device, dtype: torch.dtype, shape: Sequence[int] = (1,)) -> bool:
    """For matrices of `shape`, experts first. On other GPUs torch loops too, and waits for the device in each call."""
    if shape[0] > _MOST_GROUPS or any(width % ALIGNMENT for width in shape[1:]):
        return False
    if device.type == "cuda":
        hopper_or_blackwell = torch.version.hip is None and torch.cuda.get_device_capability(device)[0] in (9, 10)
        return hopper_or_blackwell and dtype == torch.bfloat16
    return device.type == "cpu" and matmul_dtype(torch.empty(0, dtype=dtype, device=device)) == dtype


def group_ends(counts: Tensor, for_kernel: bool) -> Tensor:
    """The kernel reads int32 on the device. The loop reads int64 on the host, and so waits once for a whole layer."""
    return counts.cumsum(0, dtype=torch.int32) if for_kernel else counts.cumsum(0).cpu()


def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """[n, in] by [experts, in, out]. Expert e has the rows up to `ends[e]`, as `group_ends` gives them."""
    return _GroupedMatmul.apply(rows, matrices, ends)


def packed_grouped_matmul(rows: Tensor, packed: PackedMatrix, ends: Tensor) -> Tensor:
    """The same with matrices in four bits, which the backward pass unpacks again."""
    return _PackedGroupedMatmul.apply(rows, packed.values(), ends, *packed.parts())


class _PackedGroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrices: Tensor, ends: Tensor, *parts: Any) -> Tensor:
        codes, scales, transposed = parts
        ctx.save_for_backward(codes, scales, ends)
        ctx.form = (transposed, list(matrices.shape), matrices.dtype)
        return multiply_groups(rows, matrices, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales, ends = ctx.saved_tensors
        return multiply_groups(grad, unpack(codes, scales, *ctx.form, grad).mT, ends), *[None] * 5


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


def _takes_kernel(rows: Tensor, ends: Tensor) -> bool:
    return ends.dtype == torch.int32 and len(rows) > 0


def _bounds(ends: Tensor) -> list[slice]:
    stops = ends.tolist()
    return [slice(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]


# Operators of our own hide from the compiler both the loop and the kernel's lack of float32 there.
# The loop reads the host, which a CUDA graph cannot record.
@torch.library.custom_op("ftkit::multiply_groups", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def multiply_groups(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if _takes_kernel(rows, ends):
        return torch.nn.functional.grouped_mm(rows.contiguous(), matrices, offs=ends)
    dtype = matmul_dtype(rows)
    output = rows.new_empty(len(rows), matrices.shape[2])
    for matrix, group in zip(matrices, _bounds(ends), strict=True):
        if group.stop > group.start:
            output[group] = rows[group].to(dtype) @ matrix.to(dtype)
    return output


@torch.library.custom_op("ftkit::sum_groups", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _sum_groups(rows: Tensor, grad: Tensor, ends: Tensor) -> Tensor:
    if _takes_kernel(rows, ends):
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
