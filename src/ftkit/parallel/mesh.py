"""The ranks, arranged as dp_replicate × dp_shard × cp × tp, and the views of that which each part needs."""

from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ftkit.plan.plan import Layout
from ftkit.runtime.collectives import Group

TP, EP = "tp", "ep"


@dataclass(frozen=True)
class Meshes:
    layout: Layout
    data_rank: int  # which of the step's shares this rank takes
    dense: DeviceMesh
    experts: DeviceMesh | None
    fsdp: DeviceMesh  # shards the dense weights, over dp_shard × cp
    tp: DeviceMesh | None
    cp: DeviceMesh | None
    expert_fsdp: DeviceMesh | None  # None where the experts are sharded like everything else
    ep: DeviceMesh | None


def build_meshes(layout: Layout, device_type: str, timeout: timedelta) -> Meshes:
    """Inner axes are neighbouring ranks, so TP and EP stay inside a node."""

    def view(**sizes: int) -> DeviceMesh:
        kept = {name: size for name, size in sizes.items() if size > 1 or name.endswith("shard")}
        mesh = init_device_mesh(device_type, tuple(kept.values()), mesh_dim_names=tuple(kept))
        for group in mesh.get_all_groups():  # a mesh's groups do not inherit the world's timeout
            _set_timeout(timeout, group)
        return mesh

    def outer(mesh: DeviceMesh, inner: str) -> DeviceMesh:
        return mesh[tuple(name for name in mesh.mesh_dim_names or () if name != inner)]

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
    )


def group_of(mesh: DeviceMesh | None) -> Group:
    return Group() if mesh is None else Group(mesh.get_group().group_name, mesh.size(), mesh.get_local_rank())


# It has a public name in later releases only.
_set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
