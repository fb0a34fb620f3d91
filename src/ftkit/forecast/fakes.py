"""Operators on fake tensors. torch's fake mode answers each kind of call once; a model's layers then repeat it."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.utils._pytree import tree_map_only

_CPU, _META = torch.device("cpu"), torch.device("meta")


class _Form(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


class Fakes:
    """The mode's own cache takes several times as long for a call, and a large model's step has 200,000."""

    def __init__(self) -> None:
        self._mode = FakeTensorMode()
        self._attributes = dict(vars(FakeTensor(self._mode, torch.empty(0, device=_META), _CPU)))
        self._answers: dict[Hashable, _Form] = {}

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator.is_view and isinstance(args[0], FakeTensor):
            with in_kernel_invocation_manager(self._mode):
                views = operator(*args, **kwargs)
            return self._wrap(views) if isinstance(views, Tensor) else [self._wrap(view) for view in views]
        if form := self._answers.get(call := signature(operator, args, kwargs)):
            return self._new(form)
        args, kwargs = tree_map_only(Tensor, self._as_fake, (args, kwargs))
        with self._mode:
            result = operator(*args, **kwargs)
        if isinstance(result, FakeTensor) and result.fake_device == _CPU:
            given = [each.untyped_storage() for each in tensors_in((args, tuple(kwargs.values())))]
            if not any(storage is result.untyped_storage() for storage in given):
                self._answers[call] = _form(result)
        return result

    def _as_fake(self, tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, FakeTensor) else self._new(_form(tensor))

    def _new(self, form: _Form) -> Tensor:
        return self._wrap(torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=_META))

    def _wrap(self, meta: Tensor) -> Tensor:
        """FakeTensor's constructor, without the checks that take three quarters of its time."""
        if isinstance(meta, FakeTensor):
            return meta
        fake = Tensor._make_subclass(FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=_CPU)
        vars(fake).update(self._attributes)
        return fake


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)


def signature(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Equal for two calls whose results have the same shapes."""
    return operator, _described(args), _described(tuple(kwargs.items()))


def _described(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return type(value) if isinstance(value, torch.ScriptObject) else (type(value), value)  # 1 and 1.0 promote apart


def _form(tensor: Tensor) -> _Form:
    return _Form(tensor.shape, tensor.stride(), tensor.dtype)
