"""DoRA scales each row of W + Δ to a trained length. As in PEFT, no gradient flows through the row's own length."""

import torch
from torch import Tensor

from ftkit.runtime.collectives import Group
from ftkit.runtime.device import matmul_dtype

_SHORTEST = 1e-12  # a vocabulary's unused rows can be all zeros


def row_lengths(weight: Tensor, a: Tensor, b: Tensor, scale: float, columns_over: Group) -> Tensor:
    """Return the row norms of `weight + scale * b @ a`, in float32, without building that matrix.

    `columns_over` is the group of ranks that hold the other columns.
    """
    weight, a, b, dtype = weight.detach(), a.detach(), b.detach().float() * scale, matmul_dtype(weight)
    crossed = (weight.to(dtype) @ a.to(dtype).t()).float()
    added = (b * (2 * crossed + b @ (a.float() @ a.float().t()))).sum(1)
    squares = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square() + added
    return columns_over.all_reduce(squares).clamp_min(_SHORTEST**2).sqrt()


def growth(magnitudes: Tensor, lengths: Tensor) -> Tensor:
    """Return the share by which DoRA scales each output up. Unlike the factor near 1, it survives bfloat16."""
    return magnitudes / lengths - 1
