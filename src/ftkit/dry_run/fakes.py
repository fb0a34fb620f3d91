"""A cache in front of FakeTensorMode: it finds the result's shape once for each operator and input shapes.

A model's layers repeat the same calls, and a large model's step has 200,000. FakeTensorMode has a cache too, but with
it alone a trace of Llama 4 Scout takes three times as long (`benchmarks/plan_speed.py`).
"""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.utils._pytree import tree_map_only

_CPU, _META = torch.device("cpu"), torch.device("meta")


class _TensorMeta(NamedTuple):
    """All that a fake tensor has."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


class FakeOpCache:
    """Runs operators on fake tensors, and remembers the shape of each result that aliases no input."""

    def __init__(self) -> None:
        self._mode = FakeTensorMode()
        self._attributes = dict(vars(FakeTensor(self._mode, torch.empty(0, device=_META), _CPU)))
        self._results: dict[Hashable, _TensorMeta] = {}

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the fake result of an operator. Real tensors among its arguments count by their shapes."""
        if operator.is_view and isinstance(args[0], FakeTensor):
            with in_kernel_invocation_manager(self._mode):
                views = operator(*args, **kwargs)
            return self._wrap(views) if isinstance(views, Tensor) else [self._wrap(view) for view in views]
        if form := self._results.get(call := signature(operator, args, kwargs)):
            return self._new(form)
        args, kwargs = tree_map_only(Tensor, self._as_fake, (args, kwargs))
        with self._mode:
            result = operator(*args, **kwargs)
        if isinstance(result, FakeTensor) and result.fake_device == _CPU:
            given = [each.untyped_storage() for each in tensors_in((args, tuple(kwargs.values())))]
            if not any(storage is result.untyped_storage() for storage in given):
                self._results[call] = _meta_of(result)
        return result

    def _as_fake(self, tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, FakeTensor) else self._new(_meta_of(tensor))

    def _new(self, form: _TensorMeta) -> Tensor:
        return self._wrap(torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=_META))

    def _wrap(self, meta: Tensor) -> Tensor:
        """Make a fake tensor of a meta one. This skips the checks that take most of the constructor's time."""
        if isinstance(meta, FakeTensor):
            return meta
        fake = Tensor._make_subclass(FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=_CPU)
        vars(fake).update(self._attributes)
        return fake


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in a value, or in its nested lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)


def signature(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Return a key that is equal for two calls whose results have the same shapes."""
    return operator, _described(args), _described(tuple(kwargs.items()))


def _described(value: Any) -> object:
    """Return the part of an argument that can affect a result's shape or dtype."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return type(value) if isinstance(value, torch.ScriptObject) else (type(value), value)  # 1 and 1.0 promote apart


def _meta_of(tensor: Tensor) -> _TensorMeta:
    return _TensorMeta(tensor.shape, tensor.stride(), tensor.dtype)
