"""FSDP2 over what TP and EP leave on each rank."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

from ftkit.adapters.projection import Projection
from ftkit.models.experts import Experts
from ftkit.models.vocabulary import VocabularyTable
from ftkit.parallel.mesh import Meshes
from ftkit.plan.plan import Plan
from ftkit.runtime.shards import local


def shard(root: nn.Module, units: Sequence[nn.Module], plan: Plan, meshes: Meshes) -> None:
    """`units` are gathered one at a time, inner ones first; `root` takes every parameter that is left."""
    # Adapters are kept, and their gradients added up, in float32. They compute in the base's dtype.
    precision = MixedPrecisionPolicy(param_dtype=plan.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    pinned = meshes.fsdp.device_type != "cpu"
    offload = CPUOffloadPolicy(pin_memory=pinned) if plan.layout.cpu_offload else OffloadPolicy()

    shared: dict[str, Any] = {"mp_policy": precision, "offload_policy": offload}
    if plan.fast and not plan.layout.cpu_offload:  # on the plain path, a model may read a `weight` itself
        shared["ignored_params"] = _place_unsharded_weights(root, meshes)

    def wrap(module: Any, mesh: DeviceMesh, reshard: bool, **options: Any) -> None:
        fully_shard(module, mesh=mesh, reshard_after_forward=reshard, **shared, **options)
        # Each rank's loss is already divided by the step's global count, so gradients are added, not averaged.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)

    if (expert_mesh := meshes.expert_fsdp) is not None:
        ranks = expert_mesh.size(-1)
        for experts in [module for module in root.modules() if isinstance(module, Experts)]:
            wrap(experts, expert_mesh, not plan.keep_gathered, shard_placement_fn=lambda each: _even_axis(each, ranks))
    for unit in units:
        wrap(unit, meshes.fsdp, not plan.keep_gathered)
    wrap(root, meshes.fsdp, False)


def _place_unsharded_weights(root: nn.Module, meshes: Meshes) -> set[nn.Parameter]:
    """Over one rank, FSDP would copy each frozen matrix for every pass. Our own layers can read it where it lies."""
    placed: dict[nn.Parameter, nn.Parameter] = {}  # tied weights stay tied
    for module in root.modules():
        apart = isinstance(module, Experts) and meshes.experts is not None
        mesh, sharding = (meshes.experts, meshes.expert_fsdp) if apart else (meshes.dense, meshes.fsdp)
        assert mesh is not None and sharding is not None
        if sharding.size(-1) > 1 or not isinstance(module, Projection | Experts | VocabularyTable):
            continue
        for name, weight in list(module.named_parameters(recurse=False)):
            inner = weight.placements if isinstance(weight, DTensor) else ()
            whole = DTensor.from_local(local(weight), mesh, [*[Replicate()] * (mesh.ndim - len(inner)), *inner])
            setattr(module, name, placed.setdefault(weight, nn.Parameter(whole, requires_grad=False)))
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


def begin_micro_batch(root: Any, *, last: bool, keep_gathered: bool) -> None:
    """Gradients are reduced once a step, in its last backward pass."""
    root.set_requires_gradient_sync(last)
    root.set_reshard_after_backward(last or not keep_gathered)


def reshard(root: nn.Module) -> None:
    """A forward pass with no backward leaves weights gathered, and the next one would use them stale."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
