"""Custom torch operators that skip the dispatcher, unless `torch.compile` or a dispatch mode needs to see them."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

F = TypeVar("F", bound=Callable[..., Any])

# The Python function behind each operator, by its qualified name.
IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {}


def operator(name: str, fake: Callable[..., Any], *, traceable: bool = False) -> Callable[[F], F]:
    """Register a function as `torch.ops.ftkit.<name>`. `fake` returns empty tensors of its results' shapes.

    `torch.compile` and dispatch modes (selective checkpointing, the FLOP counter, `ftkit plan`) see a call as one
    operator. An ordinary call runs the function directly, because dispatching back into Python takes longer than
    launching the kernels. With `traceable`, `torch.compile` traces into the function too, and can fuse it.

    The operator has no derivative, so call it inside an `autograd.Function`, with positional arguments.
    """

    def register(function: F) -> F:
        qualified = f"ftkit::{name}"
        torch.library.define(qualified, torch.library.infer_schema(function, mutates_args=()))
        torch.library.impl(qualified, "default", function)
        torch.library.register_fake(qualified, fake)
        IMPLEMENTATIONS[qualified] = function
        dispatched = getattr(torch.ops.ftkit, name).default

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            is_observed = not traceable if torch.compiler.is_compiling() else is_in_torch_dispatch_mode()
            return dispatched(*args) if is_observed else function(*args)

        return cast(F, call)

    return register
