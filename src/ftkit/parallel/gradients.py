"""What is left to do to the gradients after FSDP has reduced them. It works across any number of meshes."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ftkit.parallel.mesh import TP, Meshes


def _gradients(parameters: Iterable[Tensor]) -> list[DTensor]:
    return [cast(DTensor, parameter.grad) for parameter in parameters if parameter.grad is not None]


def _shards(gradients: list[DTensor]) -> list[Tensor]:
    return [shard for gradient in gradients if (shard := gradient.to_local()).numel()]


@torch.no_grad()
def sum_replicated_gradients(parameters: Iterable[Tensor], meshes: Meshes) -> None:
    """What FSDP has not summed: over TP, what it does not cut, and over all ranks, what FSDP does not hold."""
    gradients = _gradients(parameters)
    if dist.get_world_size() > 1:
        _sum([each for each in gradients if _is_whole(each)], None)
    if meshes.tp is not None:
        _sum([each for each in gradients if _is_partial_over_tp(each)], meshes.tp.get_group())


def _is_whole(gradient: DTensor) -> bool:
    return all(cut.is_replicate() for cut in gradient.placements)


def _is_partial_over_tp(gradient: DTensor) -> bool:
    """It has met only this rank's tokens or heads. A norm is on no TP axis; the experts' mesh spans the TP ranks."""
    axes = gradient.device_mesh.mesh_dim_names or ()
    return "shard" in axes and not _is_whole(gradient) and (TP not in axes or gradient.placements[-1].is_replicate())


def _sum(gradients: list[DTensor], group: dist.ProcessGroup | None) -> None:
    """In one collective."""
    if shards := _shards(gradients):
        # Offloaded gradients are on the host, which a caller's own process group may not serve.
        flat = torch.cat([shard.flatten() for shard in shards]).to(gradients[0].device_mesh.device_type)
        dist.all_reduce(flat, group=group)
        sums = flat.to(shards[0].device).split([shard.numel() for shard in shards])
        torch._foreach_copy_(shards, [total.view_as(shard) for total, shard in zip(sums, shards, strict=True)])


@torch.no_grad()
def squared_norm_share(parameters: Iterable[Tensor], device: torch.device) -> Tensor:
    """The ranks' shares add up to the square of the global norm."""
    by_copies = defaultdict(list)
    for gradient in _gradients(parameters):
        cuts = (
            size
            for size, cut in zip(gradient.device_mesh.shape, gradient.placements, strict=True)
            if not cut.is_replicate()
        )
        by_copies[dist.get_world_size() // math.prod(cuts)].append(gradient)
    share = torch.zeros((), device=device)
    for copies, gradients in by_copies.items():
        if shards := _shards(gradients):
            share += torch.nn.utils.get_total_norm(shards).square().to(device) / copies
    return share


@torch.no_grad()
def clip(parameters: Iterable[Tensor], norm: float, limit: float | None) -> None:
    if limit is not None and (factor := limit / (norm + 1e-6)) < 1 and (shards := _shards(_gradients(parameters))):
        torch._foreach_mul_(shards, factor)
