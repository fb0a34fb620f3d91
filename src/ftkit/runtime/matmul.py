"""A linear layer's product, for code that writes its own backward pass."""

import torch
from torch import Tensor

from ftkit.runtime.device import acts_as_cpu

# Past this, MKL's float32 matmul loses up to 7% of its rate.
_COLUMNS_PER_THREAD = 384


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In the dtype of `x`. Autograd cannot follow it."""
    step = _COLUMNS_PER_THREAD * torch.get_num_threads()
    on_mkl = acts_as_cpu(x.device) and x.dtype == torch.float32 and torch.backends.mkl.is_available()
    bias = None if bias is None else bias.to(x.dtype)
    if not on_mkl or len(weight) < 2 * step:
        return torch.nn.functional.linear(x, weight.to(x.dtype), bias)
    output = x.new_empty(len(x), len(weight))
    for rows, columns in zip(weight.split(step), output.split(step, dim=1), strict=True):
        torch.mm(x, rows.to(x.dtype).t(), out=columns)
    return output if bias is None else output.add_(bias)
