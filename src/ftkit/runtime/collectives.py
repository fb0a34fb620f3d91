"""Differentiable collectives.

Each rank's loss is its share of the whole, so the gradient of anything that several ranks hold is the sum of theirs.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# torch.compile traces these operators. Their Python wrappers change names between releases.
_ops = torch.ops._c10d_functional


@dataclass(frozen=True)
class Group:
    """Some ranks. The default is this rank alone, whose collectives do nothing."""

    name: str = ""
    size: int = 1
    rank: int = 0

    def gather(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """Concatenate the ranks' tensors."""
        return self._run("gather", tensor, dim)

    def sum_and_split(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """Add the ranks' tensors, and keep this rank's slice."""
        return self._run("split", tensor, dim)

    def sum(self, tensor: Tensor) -> Tensor:
        return self._run("sum", tensor, 0)

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send `sent[r]` rows to rank r, and take `received[r]` from it."""
        return _Exchange.apply(rows, sent, received, self.name)

    def _run(self, kind: str, tensor: Tensor, dim: int) -> Tensor:
        if self.size == 1:
            return tensor
        return _Collective.apply(tensor.movedim(dim, 0), kind, self.size, self.name).movedim(0, dim)


def _communicate(tensor: Tensor, kind: str, size: int, name: str) -> Tensor:
    tensor = tensor.contiguous()
    if kind == "gather":
        return _ops.wait_tensor(_ops.all_gather_into_tensor(tensor, size, name))
    if kind == "split":
        return _ops.wait_tensor(_ops.reduce_scatter_tensor(tensor, "sum", size, name))
    return _ops.wait_tensor(_ops.all_reduce(tensor, "sum", name))


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, kind: str, size: int, name: str) -> Tensor:
        ctx.adjoint = ({"gather": "split", "split": "gather", "sum": "sum"}[kind], size, name)
        return _communicate(tensor, kind, size, name)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _communicate(grad, *ctx.adjoint), None, None, None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], name: str) -> Tensor:
        ctx.way_back = (sent, received, name)
        return _ops.wait_tensor(_ops.all_to_all_single(rows.contiguous(), received, sent, name))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _ops.wait_tensor(_ops.all_to_all_single(grad.contiguous(), *ctx.way_back)), None, None, None
