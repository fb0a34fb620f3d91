"""FSDP2 for the frozen weights that are sharded or offloaded. It holds nothing that is trained.

So it all-gathers weights, and never reduce-scatters a gradient. `trainable.py` reduces those.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import Shard

from ftkit.models.experts import Experts
from ftkit.parallel.mesh import Meshes
from ftkit.plan.plan import Plan
from ftkit.runtime.shards import local


def sharded_parameters(units: Sequence[nn.Module], plan: Plan) -> set[nn.Parameter]:
    """Return the frozen weights of the blocks and towers in `units` that the plan shards or offloads.

    What lies outside the units, such as the embeddings and the head, would be gathered throughout a step anyway.
    """
    dense, experts = plan.layout.gathers(plan.keep_gathered)
    routed = {
        each for unit in units for experts_module in _expert_modules(unit) for each in experts_module.parameters()
    }
    frozen = (each for unit in units for each in unit.parameters() if not each.requires_grad)
    return {each for each in frozen if (experts if each in routed else dense)}


def shard(root: nn.Module, units: Sequence[nn.Module], resident: set[nn.Parameter], plan: Plan, meshes: Meshes) -> None:
    """Apply `fully_shard` to every parameter but those in `resident`.

    `units` are the modules that are gathered one at a time, inner ones first. Under TP or EP, the experts are units of
    their own, on another mesh.
    """
    pinned = meshes.fsdp.device_type != "cpu"
    offload = CPUOffloadPolicy(pin_memory=pinned) if plan.layout.cpu_offload else OffloadPolicy()
    expert_modules = list(_expert_modules(root))
    routed = {each for experts_module in expert_modules for each in experts_module.parameters()}
    left = set(root.parameters()) - resident

    def wrap(module: Any, mesh: DeviceMesh) -> None:
        left.difference_update(module.parameters())
        fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=True,
            shard_placement_fn=lambda each: _even_axis(each, mesh.size(-1)) if each in routed else None,
            offload_policy=offload,
            ignored_params=resident,
        )

    if not left:
        return
    own_mesh = (
        []
        if meshes.expert_fsdp is None
        else [(experts_module, meshes.expert_fsdp) for experts_module in expert_modules]
    )
    for module, mesh in [*own_mesh, *((unit, meshes.fsdp) for unit in units)]:
        if not left.isdisjoint(module.parameters()):
            wrap(module, mesh)
    wrap(root, meshes.fsdp)  # it holds no weights, but the units share its streams and its order of gathering
    for method in ("decode", "call_model", "idle"):  # the root's other ways into the units
        register_fsdp_forward_method(root, method)


def prefetch_in_order(blocks: Sequence[nn.Module]) -> None:
    """Have each block start gathering the next one's weights before it computes.

    By itself, FSDP2 overlaps the two only while the host runs ahead of the device, and expert layers make it wait.
    """
    for current, following in itertools.pairwise(map(_units_of, blocks)):
        if current:
            current[0].set_modules_to_forward_prefetch(following)


def _units_of(block: nn.Module) -> list[FSDPModule]:
    return [module for module in block.modules() if isinstance(module, FSDPModule)]


def _expert_modules(module: nn.Module) -> Iterator[Experts]:
    return (each for each in module.modules() if isinstance(each, Experts))


def _even_axis(parameter: nn.Parameter, ranks: int) -> Shard:
    """Choose the axis to shard experts' weights on. With fewer experts than ranks, axis 0 would need padding."""
    count, rows = local(parameter).shape[:2]
    return Shard(1 if count % ranks and rows % ranks == 0 else 0)


def gathered_in_turn(module: nn.Module) -> Iterator[nn.Module]:
    """Yield every module, each while its weights are gathered. Every rank must go through all of them."""
    if isinstance(module, FSDPModule):
        module.unshard()
    yield module
    for child in module.children():
        yield from gathered_in_turn(child)
    if isinstance(module, FSDPModule):
        module.reshard()
