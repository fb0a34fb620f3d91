"""DoRA scales each row of W + Δ to a trained length. As in PEFT, no gradient flows through the row's own length."""

import torch
from torch import Tensor

from ftkit.runtime.collectives import Group
from ftkit.runtime.device import matmul_dtype
from ftkit.runtime.shards import local

_SHORTEST = 1e-12  # a vocabulary's unused rows can be all zeros


def row_lengths(weight: Tensor, a: Tensor, b: Tensor, scale: float, columns_over: Group) -> Tensor:
    """Of `weight + scale * b @ a`, in float32, without building it. `columns_over` holds the other columns."""
    weight, a, b, dtype = weight.detach(), a.detach(), b.detach().float() * scale, matmul_dtype(weight)
    crossed = (weight.to(dtype) @ a.to(dtype).t()).float()
    added = (b * (2 * crossed + b @ (a.float() @ a.float().t()))).sum(1)
    squares = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square() + added
    return columns_over.sum(squares).clamp_min(_SHORTEST**2).sqrt()


def on_device(magnitudes: Tensor | None, device: torch.device) -> Tensor:
    """Moved before it is unwrapped: `to_local` sends its gradient to the mesh's device, even from the host."""
    assert magnitudes is not None
    return local(magnitudes.to(device))


def growth(magnitudes: Tensor, lengths: Tensor) -> Tensor:
    """The share by which each output grows. In bfloat16 it keeps small changes, which the factor near 1 would lose."""
    return magnitudes / lengths - 1
