"""Compiling each block, once for all lengths."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ftkit.models.attention.interface import Context
from ftkit.models.experts import Experts
from ftkit.plan.plan import Plan

_MODES = {True: "default", "reduce-overhead": "reduce-overhead", "max-autotune": "max-autotune-no-cudagraphs"}


def compile_blocks(blocks: Sequence[nn.Module], plan: Plan, backend: str = "inductor") -> None:
    options = {"mode": _MODES[plan.compile]} if backend == "inductor" else {}
    for block in blocks:
        for experts in block.modules():
            if isinstance(experts, Experts) and experts.dispatch is not None:
                experts.forward = torch.compiler.disable(experts.forward)  # type: ignore[method-assign]
        compiled = torch.compile(block.forward, backend=backend, dynamic=False, **options)  # type: ignore[call-overload]
        block.forward = compiled if plan.packing.fixed_sizes else partial(_with_any_length, compiled)


def _with_any_length(compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Only the token axis is symbolic. Widths stay constants, which the kernels are tuned to."""
    for value in tree_leaves((args, kwargs)):
        if isinstance(value, Tensor):
            torch._dynamo.maybe_mark_dynamic(value, 1)
        elif isinstance(value, Context):
            for index in tree_leaves((value.views, value.positions)):
                if isinstance(index, Tensor):
                    torch._dynamo.maybe_mark_dynamic(index, 0)
    return compiled(*args, **kwargs)


def compiled_graphs() -> int:
    """Since the process started."""
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def last_recompile_cause() -> str:
    failures = [failure for of_code in torch._dynamo.utils.guard_failures.values() for failure in of_code]
    return str(failures[-1].reason).splitlines()[0] if failures else "code ran that the warm-up had not reached"
