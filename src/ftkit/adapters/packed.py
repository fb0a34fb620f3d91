"""A rank's part of a frozen matrix, held in four bits. Its full values exist only while one matmul runs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from ftkit.adapters.nf4 import BLOCK, decode
from ftkit.runtime.shards import local


class PackedMatrix(nn.Module):
    """Takes the place of `weight`, [rows, columns] or [experts, rows, columns], once TP and EP have cut it.

    The local matrix is flattened into chunks of 64 values, which FSDP may cut anywhere. The values of a chunk can come
    from several blocks of the whole matrix, so there is a scale for each `group` of them.
    """

    def __init__(self, weight: Tensor, transposed: bool, group: int = BLOCK) -> None:
        super().__init__()
        self.shape, self.dtype = list(local(weight).shape), weight.dtype
        self.transposed, self.group = transposed, group
        self.chunks = -(-math.prod(self.shape[-2:]) // BLOCK)
        self.codes = self._bytes(weight, BLOCK // 2)
        self.scales = self._bytes(weight, torch.float32.itemsize * BLOCK // group)  # FSDP would round floats

    def _bytes(self, weight: Tensor, per_chunk: int) -> nn.Parameter:
        part = torch.empty(*self.shape[:-2], self.chunks, per_chunk, dtype=torch.uint8, device="meta")
        if isinstance(weight, DTensor):
            cuts = [cut if cut.is_replicate() else Shard(0) for cut in weight.placements]
            part = DTensor.from_local(part, weight.device_mesh, cuts)
        return nn.Parameter(part, requires_grad=False)

    def parts(self) -> tuple[Tensor, Tensor, bool]:
        """What a backward pass keeps, to call `unpack` again."""
        return local(self.codes), local(self.scales), self.transposed

    def values(self) -> Tensor:
        shape = _swapped(self.shape) if self.transposed else self.shape
        return unpack(*self.parts(), shape, self.dtype, None)


def _swapped(shape: Sequence[int]) -> list[int]:
    return [*shape[:-2], shape[-1], shape[-2]]


@torch.library.custom_op("ftkit::unpack", mutates_args=())
def unpack(
    codes: Tensor, scales: Tensor, transposed: bool, shape: Sequence[int], dtype: torch.dtype, after: Tensor | None
) -> Tensor:
    """`shape` is the result's. A backward pass gives its gradient as `after`, which is not read: without it, the
    compiler would find the same call in the forward pass, and keep that one's result."""
    chunks = decode(codes.flatten(0, -2), scales.flatten(0, -2).view(torch.float32), dtype)
    values = chunks.view(*shape[:-2], -1)[..., : shape[-2] * shape[-1]].contiguous()
    return values.view(_swapped(shape)).mT if transposed else values.view(shape)


@unpack.register_fake
def _unpacked_shape(
    codes: Tensor, scales: Tensor, transposed: bool, shape: Sequence[int], dtype: torch.dtype, after: Tensor | None
) -> Tensor:
    return codes.new_empty(_swapped(shape), dtype=dtype).mT if transposed else codes.new_empty(shape, dtype=dtype)
