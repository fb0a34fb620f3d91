"""Regional `torch.compile`: each decoder block is compiled once, with a dynamic token axis."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ftkit.kernels.compiling import compile_function
from ftkit.kernels.short_convolution import Windows
from ftkit.models.context import Context
from ftkit.models.experts import Experts
from ftkit.models.recurrent.layer import RecurrentLayer
from ftkit.plan.plan import Plan

_MODES = {True: "default", "reduce-overhead": "reduce-overhead", "max-autotune": "max-autotune-no-cudagraphs"}
_SELECTIVE_BUDGET = 0.6  # of the memory that the compiler would keep for the backward pass
_MOST_GRAPHS = 64  # each kind of layer has one for each fixed size, to train and to evaluate


def compile_blocks(decoder: nn.Module, blocks: Sequence[nn.Module], tiled: Collection[nn.Module], plan: Plan) -> None:
    """Replace the `forward` of each block, or of its compilable parts, by a compiled one. Like blocks share a graph.

    `tiled` are the modules that will be called once for each tile of tokens.
    """
    layout = plan.layout
    experts_apart = layout.ep > 1 or (layout.tp > 1 and layout.gathers(plan.keep_gathered).experts)
    marker = _TokenAxes()

    def stays_apart(module: nn.Module) -> bool:
        """Return whether no graph can hold the module: it communicates, or loops over chunks or tiles."""
        has_recurrence = isinstance(module, RecurrentLayer) and module.state_shape is not None
        return has_recurrence or module in tiled or (experts_apart and isinstance(module, Experts))

    for block in blocks:
        for part, method in _compilable(block, stays_apart):
            compiled = compile_function(getattr(part, method), _MODES[plan.compile])
            # A convolution's layout grows with the number of examples, even among micro-batches of one size.
            is_static = (
                plan.packing.fixed_sizes
                and part not in tiled
                and not any(isinstance(each, RecurrentLayer) for each in part.modules())
            )
            setattr(part, method, compiled if is_static else partial(marker.call, compiled))
    decoder.forward = partial(_run_decoder, decoder.forward, plan)


def _compilable(module: nn.Module, stays_apart: Callable[[nn.Module], bool]) -> Iterator[tuple[nn.Module, str]]:
    """Yield the largest pieces of a module that can be one graph each, as a module and the name of a method."""
    if not any(map(stays_apart, module.modules())):
        yield module, "forward"
    elif isinstance(module, RecurrentLayer):
        yield from ((module, method) for method in module.COMPILED)
    elif not stays_apart(module):
        for child in module.children():
            yield from _compilable(child, stays_apart)
    elif not isinstance(module, Experts):
        yield module, "forward"  # which will be called once for each tile


def _run_decoder(forward: Callable[..., Any], plan: Plan, *args: Any, **kwargs: Any) -> Any:
    """Call the decoder under the compiler's settings. Applying them around each block would take longer."""
    if plan.compile == "reduce-overhead":
        # Without the mark, each block of a pass with no backward would overwrite the output of the one before.
        torch.compiler.cudagraph_mark_step_begin()
    budget = _SELECTIVE_BUDGET if plan.recomputation == "selective" else 1.0
    with (
        torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS),  # past its limit, Dynamo would run eagerly
        torch._functorch.config.patch(activation_memory_budget=budget),
    ):
        return forward(*args, **kwargs)


class _TokenAxes:
    """Marks the token axis of a block's inputs as dynamic. Widths stay constants, which the kernels are tuned to."""

    def __init__(self) -> None:
        self._marked: dict[str, Any] = {}  # all blocks of a micro-batch get the same keyword arguments

    def call(self, compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Mark the arguments, and call the compiled function."""
        for value in args:
            _mark_token_axes(value)
        for name, value in kwargs.items():
            if isinstance(value, Tensor) or self._marked.get(name) is not value:
                _mark_token_axes(value)
                self._marked[name] = None if isinstance(value, Tensor) else value  # an activation must not be kept
        return compiled(*args, **kwargs)


def _mark_token_axes(value: Any) -> None:
    """Tell Dynamo that the token axis of each tensor in `value` is dynamic."""
    if isinstance(value, Tensor):
        rows_of_tokens = value.ndim == 2 and value.is_floating_point()  # the others are [1, tokens, ...]
        torch._dynamo.maybe_mark_dynamic(value, 0 if rows_of_tokens else 1)
    elif isinstance(value, Context | Windows):
        indices = (value.views, value.positions, value.rotation, value.windows) if isinstance(value, Context) else value
        for index in tree_leaves(indices):
            if isinstance(index, Tensor):
                torch._dynamo.maybe_mark_dynamic(index, 0)
    elif isinstance(value, tuple | list | dict):
        for each in tree_leaves(value):
            _mark_token_axes(each)


def compiled_graphs() -> int:
    """Return how many graphs Dynamo has compiled since the process started."""
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def failed_guards() -> dict[Any, list[str]]:
    """Return, for each compiled function, the guards that have caused a recompilation, oldest first."""
    failures = torch._dynamo.utils.guard_failures
    return {code: [str(each).splitlines()[0] for each in reasons] for code, reasons in failures.items()}
