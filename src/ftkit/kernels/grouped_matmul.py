"""Grouped matmul: rows sorted by expert, each multiplied by its own expert's matrix.

torch has a kernel for it on CPUs, and on Hopper and Blackwell GPUs in bfloat16. Elsewhere, as on an A100, the groups
are padded to one size for a batched matmul. Either way the number of kernels does not grow with the experts.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ftkit.kernels.operators import operator
from ftkit.runtime.device import matmul_dtype, to_device

ALIGNMENT = 8  # elements: the kernel needs strides of 16 bytes
_MOST_GROUPS = 1023
# Routing is uneven. So many of the busiest experts get a matmul of their own, and the others are not padded to them.
_BUSIEST = 4


def has_kernel(device: torch.device, dtype: torch.dtype, shape: Sequence[int] = (1,)) -> bool:
    """Return whether torch's `grouped_mm` has a kernel for matrices of `shape`, which is [experts, in, out].

    On other GPUs torch loops over the experts, and waits for the device in each call.
    """
    if shape[0] > _MOST_GROUPS or any(width % ALIGNMENT for width in shape[1:]):
        return False
    if device.type == "cuda":
        hopper_or_blackwell = torch.version.hip is None and torch.cuda.get_device_capability(device)[0] in (9, 10)
        return hopper_or_blackwell and dtype == torch.bfloat16
    return device.type == "cpu" and matmul_dtype(torch.empty(0, dtype=dtype, device=device)) == dtype


def group_ends(counts: Tensor, for_kernel: bool) -> Tensor:
    """Turn the rows of each expert, [experts], into the offsets that `grouped_matmul` takes.

    Their dtype selects the implementation. The kernel reads int32 on the device. The padded matmul reads int64 on the
    host, and so waits for the device once for a whole layer.
    """
    return counts.cumsum(0, dtype=torch.int32) if for_kernel else counts.cumsum(0).cpu()


def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply `rows` [n, in] by their experts' `matrices` [experts, in, out], giving [n, out].

    Expert e has the rows up to `ends[e]`, as `group_ends` gives them.
    """
    return _GroupedMatmul.apply(rows, matrices, ends)


class _GroupedMatmul(torch.autograd.Function):
    """Autograd for `multiply_groups`. It keeps the rows only if the matrices are trained."""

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


class _Padding(NamedTuple):
    """The first `capacity` rows of every group, laid out as [experts, capacity]."""

    sources: Tensor  # [experts, capacity]: the row in each place. Padding repeats some row
    is_padding: Tensor  # [experts, capacity, 1], as 0 or 1
    places: Tensor  # [n]: each row's flat place. That of a row beyond the capacity means nothing
    overflow: list[tuple[int, slice]]  # each of the busiest experts, with its rows beyond the capacity


def _padding(ends: Tensor, device: torch.device) -> _Padding:
    """Lay out the padded matmul from `ends` on the host, with one copy to the device. There must be a row."""
    stops = np.array(ends.tolist())
    counts = np.diff(stops, prepend=0)
    starts, by_load = stops - counts, np.argsort(-counts, kind="stable")
    busiest = by_load[: min(_BUSIEST, len(counts) - 1)]
    capacity = max(1, int(counts[by_load[len(busiest)]]))
    sources = np.minimum(starts[:, None] + np.arange(capacity), stops[-1] - 1)
    is_padding = np.arange(capacity) >= counts[:, None]
    experts = np.repeat(np.arange(len(counts)), counts)
    places = experts * capacity + np.minimum(np.arange(stops[-1]) - starts[experts], capacity - 1)
    sent = to_device(torch.from_numpy(np.concatenate([sources.ravel(), is_padding.ravel(), places])), device)
    parts = sent.split([sources.size, sources.size, len(places)])
    overflow = [(int(e), slice(int(min(starts[e] + capacity, stops[e])), int(stops[e]))) for e in busiest]
    return _Padding(parts[0].view(sources.shape), parts[1].view(*sources.shape, 1), parts[2], overflow)


def _multiply_shape(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[2])


def _sum_shape(rows: Tensor, grad: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(ends.shape[0], rows.shape[1], grad.shape[1])


# Operators of our own hide from the compiler both the sizes on the host and the kernel's lack of float32 there.
@operator("multiply_groups", _multiply_shape)
def multiply_groups(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Compute `grouped_matmul` without autograd."""
    if not len(rows):
        return _multiply_shape(rows, matrices, ends)
    if ends.dtype == torch.int32:
        return torch.nn.functional.grouped_mm(rows.contiguous(), matrices, offs=ends)
    padding, dtype = _padding(ends, rows.device), rows.dtype
    rows, matrices = rows.to(matmul_dtype(rows)), matrices.to(matmul_dtype(rows))
    output = torch.bmm(rows[padding.sources], matrices).flatten(0, 1)[padding.places]
    for expert, rest in padding.overflow:
        output[rest].addmm_(rows[rest], matrices[expert], beta=0)
    return output.to(dtype)


@operator("sum_groups", _sum_shape)
def _sum_groups(rows: Tensor, grad: Tensor, ends: Tensor) -> Tensor:
    """Return the matrices' gradient [experts, in, out], from `rows` [n, in] and the output's `grad` [n, out]."""
    if not len(rows):
        return _sum_shape(rows, grad, ends).zero_()
    if ends.dtype == torch.int32:
        products = torch.nn.functional.grouped_mm(rows.contiguous().t(), grad.contiguous(), offs=ends)
        # The kernel need not write the result of an expert without rows.
        idle = torch.diff(ends, prepend=ends.new_zeros(1)) == 0
        return products.masked_fill_(idle[:, None, None], 0)
    padding, dtype = _padding(ends, rows.device), rows.dtype
    rows, grad = rows.to(matmul_dtype(rows)), grad.to(matmul_dtype(rows))
    products = torch.bmm(rows[padding.sources].mT, grad[padding.sources].masked_fill_(padding.is_padding.bool(), 0))
    for expert, rest in padding.overflow:
        products[expert].addmm_(rows[rest].t(), grad[rest])
    return products.to(dtype)


@register_flop_formula([torch.ops.ftkit.multiply_groups, torch.ops.ftkit.sum_groups])
def _flops(rows: Any, other: Any, *_: Any, **__: Any) -> int:
    return int(2 * rows[0] * rows[1] * other[-1])
