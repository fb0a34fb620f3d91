"""The part of a tensor that this rank holds."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

Box = tuple[slice, ...]


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_box(tensor: Tensor) -> Box:
    """Where the local shard lies in the whole tensor."""
    bounds = [(0, size) for size in tensor.shape]
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        # FSDP, on an outer axis of the mesh, cuts what TP or EP left on this rank.
        for axis, placement in reversed(list(enumerate(tensor.placements))):
            if (dim := getattr(placement, "dim", None)) is not None:
                start, stop = bounds[dim]
                step = -(-(stop - start) // mesh.size(axis))
                first = min(stop, start + step * mesh.get_local_rank(axis))
                bounds[dim] = (first, min(stop, first + step))
    return tuple(slice(*bound) for bound in bounds)


def fill(parameter: Tensor, whole: Tensor) -> None:
    """Give a sharded parameter its part of the whole value."""
    shard = local(parameter.detach())
    if shard.numel():
        shard.copy_(whole[local_box(parameter)])


def gather_whole(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Small sharded tensors, whole and on the host of every rank, in one collective."""
    everyones: list[Any] = [None] * dist.get_world_size()
    own = {name: (local_box(each), local(each).detach().to("cpu", copy=True)) for name, each in tensors.items()}
    dist.all_gather_object(everyones, own)
    whole = {name: torch.empty(each.shape, dtype=each.dtype) for name, each in tensors.items()}
    for shards in everyones:
        for name, (box, shard) in shards.items():
            if shard.numel():
                whole[name][box] = shard
    return whole
