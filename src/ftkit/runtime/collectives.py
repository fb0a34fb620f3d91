"""Differentiable collectives: all-gather, reduce-scatter, all-reduce and all-to-all.

Each rank's loss is its share of the whole, so the gradient of anything that several ranks hold is the sum of theirs.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# torch.compile traces these operators. Their Python wrappers change names between releases.
_ops = torch.ops._c10d_functional
_ADJOINTS = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather", "all_reduce": "all_reduce"}


@dataclass(frozen=True)
class Group:
    """A process group with differentiable collectives. The default is this rank alone, where they do nothing."""

    name: str = ""
    size: int = 1
    rank: int = 0

    def all_gather(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """Concatenate the ranks' tensors along `dim`."""
        return self._run("all_gather", tensor, dim)

    def reduce_scatter(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """Sum the ranks' tensors, and return this rank's slice along `dim`."""
        return self._run("reduce_scatter", tensor, dim)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum the ranks' tensors."""
        return self._run("all_reduce", tensor, 0)

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send `sent[r]` rows to rank r, and take `received[r]` from it."""
        return _AllToAll.apply(rows, sent, received, self.name)

    def _run(self, kind: str, tensor: Tensor, dim: int) -> Tensor:
        if self.size == 1:
            return tensor
        return _Collective.apply(tensor.movedim(dim, 0), kind, self.size, self.name).movedim(0, dim)


def _communicate(tensor: Tensor, kind: str, size: int, name: str) -> Tensor:
    """Run one collective along axis 0 in the group called `name`, and wait for it."""
    tensor = tensor.contiguous()
    if kind == "all_gather":
        return _ops.wait_tensor(_ops.all_gather_into_tensor(tensor, size, name))
    if kind == "reduce_scatter":
        return _ops.wait_tensor(_ops.reduce_scatter_tensor(tensor, "sum", size, name))
    return _ops.wait_tensor(_ops.all_reduce(tensor, "sum", name))


class _Collective(torch.autograd.Function):
    """A collective whose backward pass is its adjoint: all-gather and reduce-scatter are each other's."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, kind: str, size: int, name: str) -> Tensor:
        ctx.adjoint = (_ADJOINTS[kind], size, name)
        return _communicate(tensor, kind, size, name)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _communicate(grad, *ctx.adjoint), None, None, None


class _AllToAll(torch.autograd.Function):
    """An all-to-all whose backward pass sends the gradients back the way that the rows came."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], name: str) -> Tensor:
        ctx.way_back = (sent, received, name)
        return _ops.wait_tensor(_ops.all_to_all_single(rows.contiguous(), received, sent, name))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _ops.wait_tensor(_ops.all_to_all_single(grad.contiguous(), *ctx.way_back)), None, None, None
