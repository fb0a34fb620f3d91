"""A compiler backend that runs graphs as they are, after checking that no kernel in them gets mixed dtypes."""

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.utils._pytree import tree_leaves

KERNELS = ("aten::mm", "aten::addmm", "aten::bmm", "ftkit::multiply_groups", "ftkit::eager_attention")
checked = []


def _check(graph, _):
    for node in graph.graph.nodes:
        if getattr(getattr(node.target, "_schema", None), "name", None) in KERNELS:
            values = [each.meta["val"] for each in tree_leaves(node.args) if isinstance(each, torch.fx.Node)]
            dtypes = {value.dtype for value in values if value.is_floating_point()}
            assert len(dtypes) == 1, f"{node.target} gets {dtypes}"
            checked.append(node.target._schema.name)
    return make_boxed_func(graph.forward)


backend = aot_autograd(fw_compiler=_check, bw_compiler=_check, partition_fn=min_cut_rematerialization_partition)
