"""Device meshes: the ranks arranged as dp_replicate × dp_shard × cp × tp, and the submesh for each parallelism."""

from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from ftkit.plan.plan import Layout
from ftkit.runtime.collectives import Group

TP, EP = "tp", "ep"


@dataclass(frozen=True)
class Meshes:
    """The device meshes and process groups of one layout. A parallelism of degree 1 has None."""

    layout: Layout
    data_rank: int  # which of the step's shares this rank takes
    dense: DeviceMesh
    experts: DeviceMesh | None
    fsdp: DeviceMesh  # shards the dense weights, over dp_shard × cp
    tp: DeviceMesh | None
    cp: DeviceMesh | None
    expert_fsdp: DeviceMesh | None  # None where the experts are sharded like everything else
    ep: DeviceMesh | None
    tp_replicas: dist.ProcessGroup | None  # the ranks with the same place in their TP group
    ep_replicas: dist.ProcessGroup | None  # the ranks with the same experts

    def replicas_of(self, parameter: DTensor) -> dist.ProcessGroup:
        """Return the ranks that hold the same part of a parameter outside FSDP. Its gradient is their sum."""
        cut = self.ep_replicas if EP in (parameter.device_mesh.mesh_dim_names or ()) else self.tp_replicas
        group = dist.group.WORLD if all(each.is_replicate() for each in parameter.placements) else cut
        assert group is not None
        return group


def build_meshes(layout: Layout, device_type: str, timeout: timedelta) -> Meshes:
    """Create the meshes of a layout. Inner axes are neighbouring ranks, so TP and EP stay inside a node."""

    def view(**sizes: int) -> DeviceMesh:
        """Arrange all ranks along these axes, leaving out those of size 1 that FSDP does not need."""
        kept = {name: size for name, size in sizes.items() if size > 1 or name.endswith("shard")}
        mesh = init_device_mesh(device_type, tuple(kept.values()), mesh_dim_names=tuple(kept))
        for group in mesh.get_all_groups():  # a mesh's groups do not inherit the world's timeout
            _set_timeout(timeout, group)
        return mesh

    def outer(mesh: DeviceMesh, inner: str) -> DeviceMesh:
        return mesh[tuple(name for name in mesh.mesh_dim_names or () if name != inner)]

    def replicas(mesh: DeviceMesh | None, inner: str, size: int) -> dist.ProcessGroup | None:
        """Return the group of the ranks that have this rank's place on the `inner` axis."""
        if mesh is None or size == 1:
            return None
        if layout.dp_replicate == 1:
            return outer(mesh, inner).get_group()
        return view(replicas=mesh.size() // size, inner=size).get_group("replicas")

    dense = view(replicate=layout.dp_replicate, shard=layout.dp_shard * layout.cp, tp=layout.tp)
    # Sequence parallelism leaves each TP rank its own tokens, so to the experts it is one more data-parallel rank.
    experts = None
    if layout.tp > 1 or layout.ep > 1:
        experts = view(expert_replicate=layout.dp_replicate, expert_shard=layout.shards // layout.ep, ep=layout.ep)
    return Meshes(
        layout=layout,
        data_rank=dist.get_rank() // (layout.cp * layout.tp),
        dense=dense,
        experts=experts,
        fsdp=outer(dense, TP),
        tp=dense[TP] if layout.tp > 1 else None,
        cp=view(data=layout.data_parallel, cp=layout.cp, tp=layout.tp)["cp"] if layout.cp > 1 else None,
        expert_fsdp=None if experts is None else outer(experts, EP),
        ep=experts[EP] if experts is not None and layout.ep > 1 else None,
        tp_replicas=replicas(dense, TP, layout.tp),
        ep_replicas=replicas(experts, EP, layout.ep),
    )


def group_of(mesh: DeviceMesh | None) -> Group:
    """Return the differentiable collectives over a one-dimensional mesh, or over this rank alone."""
    return Group() if mesh is None else Group(mesh.get_group().group_name, mesh.size(), mesh.get_local_rank())


# It has a public name in later releases only.
_set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
