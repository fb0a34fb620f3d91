"""Refusing an objective that has parameters of its own, which would be neither trained nor saved."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ftkit.errors import UserError

_DEPTH = 6  # of attributes and containers below the objective


def refuse_own_parameters(objective: Any, network: nn.Module) -> None:
    """Refuse an objective that holds a tensor which requires gradients and is no part of `network`."""
    seen = {id(each) for each in (network, *network.modules(), *network.parameters())}
    for path, tensor in _tensors(objective, type(objective).__name__, seen, _DEPTH):
        if tensor.requires_grad and tensor.is_leaf:
            raise UserError(
                f"{path} requires gradients, and ftkit would neither train nor save it: only the adapter learns. To "
                "train a module of the model, name it in lora.modules_to_save. If this one is meant to stay fixed, "
                "call requires_grad_(False) on it."
            )


def _tensors(value: Any, path: str, seen: set[int], depth: int) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that `value` holds, up to `depth` levels down, each with the Python that reaches it."""
    if id(value) in seen or isinstance(value, type | types.ModuleType | str | int | float):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield path, value
        return
    if isinstance(value, nn.Module):
        yield from ((f"{path}.{name}", each) for name, each in value.named_parameters() if id(each) not in seen)
    for name, part in _parts(value) if depth else ():
        yield from _tensors(part, path + name, seen, depth - 1)


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what an object holds, each with the Python that would follow the object's name."""
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in list(value.items()))
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, types.MethodType):
        yield ".__self__", value.__self__
    elif isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                yield f".{name}", cell.cell_contents
    elif not _is_ftkits_own(value):
        for holder in (value, *type(value).__mro__):
            yield from ((f".{name}", item) for name, item in dict(getattr(holder, "__dict__", {})).items())


def _is_ftkits_own(value: Any) -> bool:
    """Return whether an object is one of ftkit's helpers, which may lead to the adapter's own tensors."""
    return type(value).__module__.startswith("ftkit.") and not hasattr(value, "loss")
