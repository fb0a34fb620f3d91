"""FSDP2 over what TP and EP leave on each rank."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

from ftkit.adapters.lora import Lora
from ftkit.adapters.packed import PackedMatrix
from ftkit.adapters.projection import Projection
from ftkit.models.experts import Experts
from ftkit.models.vocabulary import VocabularyTable
from ftkit.parallel.mesh import Meshes
from ftkit.plan.plan import Plan
from ftkit.runtime.shards import local


def shard(
    root: nn.Module, units: Sequence[nn.Module], plan: Plan, meshes: Meshes, casting: Collection[nn.Module] = ()
) -> None:
    """`units` are gathered one at a time, inner ones first; `root` takes every parameter that is left.

    The units in `casting` bring their inputs to the dtype that they compute in.
    """
    pinned = meshes.fsdp.device_type != "cpu"
    offload = CPUOffloadPolicy(pin_memory=pinned) if plan.layout.cpu_offload else OffloadPolicy()
    ignored = _replicate_magnitudes(root, meshes)
    if plan.fast and not plan.layout.cpu_offload:  # on the plain path, a model may read a `weight` itself
        ignored |= _place_unsharded_weights(root, meshes)
    banks = [module for module in root.modules() if isinstance(module, Experts)]
    own_mesh = meshes.expert_fsdp is not None
    by_expert = {each for bank in banks for each in bank.parameters() if own_mesh or not each.requires_grad}

    def wrap(module: Any, mesh: DeviceMesh, reshard: bool) -> None:
        # Adapters are kept, and their gradients added up, in float32. They compute in the base's dtype.
        precision = MixedPrecisionPolicy(plan.dtype, reduce_dtype=torch.float32, cast_forward_inputs=module in casting)
        fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=reshard,
            shard_placement_fn=lambda each: _even_axis(each, mesh.size(-1)) if each in by_expert else None,
            mp_policy=precision,
            offload_policy=offload,
            ignored_params=ignored,
        )
        # Each rank's loss is already divided by the step's global count, so gradients are added, not averaged.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)

    if meshes.expert_fsdp is not None:
        for experts in banks:
            wrap(experts, meshes.expert_fsdp, not plan.keep_gathered)
    for unit in units:
        wrap(unit, meshes.fsdp, not plan.keep_gathered)
    wrap(root, meshes.fsdp, False)


def _replicate_magnitudes(root: nn.Module, meshes: Meshes) -> set[nn.Parameter]:
    """DoRA's magnitudes stay whole and in float32 on each rank. FSDP would round away most of what they learn."""
    placed = set()
    for lora in root.modules():
        if isinstance(lora, Lora) and lora.magnitude is not None:
            whole = DTensor.from_local(lora.magnitude.detach(), meshes.dense, [Replicate()] * meshes.dense.ndim)
            lora.magnitude = nn.Parameter(whole)
            placed.add(lora.magnitude)
    return placed


def _place_unsharded_weights(root: nn.Module, meshes: Meshes) -> set[nn.Parameter]:
    """Over one rank, FSDP would copy each frozen matrix for every pass. Our own layers can read it where it lies."""
    placed: dict[nn.Parameter, nn.Parameter] = {}  # tied weights stay tied
    for module in root.modules():
        apart = isinstance(module, Experts) and meshes.experts is not None
        mesh, sharding = (meshes.experts, meshes.expert_fsdp) if apart else (meshes.dense, meshes.fsdp)
        assert mesh is not None and sharding is not None
        if sharding.size(-1) > 1 or not isinstance(module, Projection | Experts | VocabularyTable):
            continue
        for holder in [module, *(each for each in module.modules() if isinstance(each, PackedMatrix))]:
            for name, weight in list(holder.named_parameters(recurse=False)):
                if not weight.requires_grad:
                    inner = weight.placements if isinstance(weight, DTensor) else ()
                    whole = DTensor.from_local(local(weight), mesh, [*[Replicate()] * (mesh.ndim - len(inner)), *inner])
                    setattr(holder, name, placed.setdefault(weight, nn.Parameter(whole, requires_grad=False)))
    return set(placed.values())


def _even_axis(parameter: nn.Parameter, ranks: int) -> Shard:
    """With fewer experts than ranks, cutting by expert would pad every rank to a whole one."""
    count, rows = local(parameter).shape[:2]
    return Shard(1 if count % ranks and rows % ranks == 0 else 0)


def prime(units: Sequence[nn.Module]) -> None:
    """FSDP2 cannot accumulate gradients past a unit that was never gathered, such as a tower on a text-only run."""
    for unit in units:
        if isinstance(unit, FSDPModule):
            unit.unshard()
            unit.reshard()


def gathered_in_turn(module: nn.Module) -> Iterator[nn.Module]:
    """Every module, each while its weights are gathered. Every rank must go through all of them."""
    if isinstance(module, FSDPModule):
        module.unshard()
    yield module
    for child in module.children():
        yield from gathered_in_turn(child)
    if isinstance(module, FSDPModule):
        module.reshard()


def begin_micro_batch(root: Any, *, last: bool, keep_gathered: bool) -> None:
    """Gradients are reduced once a step, in its last backward pass."""
    root.set_requires_gradient_sync(last)
    root.set_reshard_after_backward(last or not keep_gathered)


def reshard(root: nn.Module) -> None:
    """A forward pass with no backward leaves weights gathered, and the next one would use them stale."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
