"""The bytes that one rank sends in a collective, as a ring would send them."""

from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

Payload = Literal["weights", "gradients", "activations"]
PAYLOADS: tuple[Payload, ...] = ("weights", "gradients", "activations")

# FSDP and the step use the operators that work in place. TP, CP and EP use the functional ones.
IN_PLACE, FUNCTIONAL = "c10d", "_c10d_functional"


def sent_by(operator: Any, args: tuple[Any, ...], result: Any) -> tuple[Payload, int]:
    """Return what a collective carries, and how many bytes this rank sends in it."""
    name = operator._schema.name
    if (ranks := _ranks(operator, args)) == 1:
        return "activations", 0
    whole = max(each.nbytes for each in tree_leaves((args, result)) if isinstance(each, Tensor))
    passes = 2 if "allreduce" in name.replace("_", "") else 1
    payload: Payload = (
        "activations" if operator.namespace == FUNCTIONAL else "weights" if "gather" in name else "gradients"
    )
    return payload, passes * whole * (ranks - 1) // ranks


def _ranks(operator: Any, args: tuple[Any, ...]) -> int:
    """Return the size of a collective's process group."""
    for argument, value in zip(operator._schema.arguments, args, strict=False):
        if argument.name == "group_name":
            return dist.distributed_c10d._resolve_process_group(value).size()
        if argument.name == "process_group":
            return (dist.ProcessGroup.unbox(value) if isinstance(value, torch.ScriptObject) else value).size()
    return 1
