"""Compiling each block, once for all lengths."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ftkit.models.attention.interface import Context
from ftkit.models.experts import Experts
from ftkit.plan.plan import Plan

_MODES = {True: "default", "reduce-overhead": "reduce-overhead", "max-autotune": "max-autotune-no-cudagraphs"}
_SELECTIVE_BUDGET = 0.6  # of the memory that the compiler would keep for the backward pass


def compile_blocks(blocks: Sequence[nn.Module], plan: Plan) -> None:
    experts_apart = plan.layout.tp > 1 or plan.layout.ep > 1
    for block in blocks:
        for part in _around_experts(block) if experts_apart else [block]:
            part.forward = partial(_call, torch.compile(part.forward, dynamic=False, mode=_MODES[plan.compile]), plan)


def _around_experts(module: nn.Module) -> Iterator[nn.Module]:
    """Experts on a mesh of their own gather their weights and exchange rows, which no graph can hold."""
    if not any(isinstance(each, Experts) for each in module.modules()):
        yield module
    elif not isinstance(module, Experts):
        for child in module.children():
            yield from _around_experts(child)


def _call(compiled: Callable[..., Any], plan: Plan, *args: Any, **kwargs: Any) -> Any:
    if not plan.packing.fixed_sizes:
        _mark_token_axes((args, kwargs))
    budget = _SELECTIVE_BUDGET if plan.recomputation == "selective" else 1.0
    # Dynamo runs eagerly past its limit. Each kind of layer has a graph for each size, to train and to evaluate.
    with torch._dynamo.config.patch(recompile_limit=64), torch._functorch.config.patch(activation_memory_budget=budget):
        return compiled(*args, **kwargs)


def _mark_token_axes(inputs: Any) -> None:
    """Only these are symbolic. Widths stay constants, which the kernels are tuned to."""
    for value in tree_leaves(inputs):
        if isinstance(value, Tensor):
            rows_of_tokens = value.ndim == 2 and value.is_floating_point()  # the others are [1, tokens, ...]
            torch._dynamo.maybe_mark_dynamic(value, 0 if rows_of_tokens else 1)
        elif isinstance(value, Context):
            for index in tree_leaves((value.views, value.positions)):
                if isinstance(index, Tensor):
                    torch._dynamo.maybe_mark_dynamic(index, 0)


def compiled_graphs() -> int:
    """Since the process started."""
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def last_recompile_cause() -> str:
    failures = [failure for of_code in torch._dynamo.utils.guard_failures.values() for failure in of_code]
    return str(failures[-1]).splitlines()[0] if failures else "code ran that the warm-up had not reached"
