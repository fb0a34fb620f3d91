"""Helpers for DTensors: this rank's shard, and where it lies in the whole tensor."""

from torch import Tensor
from torch.distributed.tensor import DTensor

Box = tuple[slice, ...]


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, or a plain tensor as it is."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_box(tensor: Tensor) -> Box:
    """Return the slices, one for each axis, at which this rank's shard lies in the whole tensor."""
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
    """Copy this rank's part of a whole tensor into a sharded parameter."""
    shard = local(parameter.detach())
    if shard.numel():
        shard.copy_(whole[local_box(parameter)])
