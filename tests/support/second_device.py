"""An accelerator made of Python: a device type of its own, whose tensors hold CPU tensors and keep a GPU's rules.

Registering it cannot be undone, so it needs ranks that serve nothing else.
"""

import contextlib
import functools
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from ftkit.kernels.operators import IMPLEMENTATIONS
from ftkit.train.trainer import Trainer
from tests.support.cases import run_ftkit

NAME = "toy"
aten = torch.ops.aten
_COPIES = (aten.copy_.default, aten._foreach_copy_.default)
_READ_BACK = (aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default, aten.masked_select.default)

waits = []  # why the host has waited for the device
_being_read = set()  # host memory that a copy to the device may not have read yet


def _wait(why):
    waits.append(why)
    _being_read.clear()


class OnDevice(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        form = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = Tensor._make_wrapper_subclass(cls, held.shape, device=torch.device(NAME, 0), **form)
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"OnDevice({self.held!r})"

    def untyped_storage(self):
        return self.held.untyped_storage()

    def tolist(self):
        _wait("tolist")
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})


def _run(operator, args, kwargs):
    if operator is aten._conj.default:  # a lazy conjugate is a flag, which a wrapper would lose
        operator = aten._conj_physical.default
    given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    wrappers = {id(each.held): each for each in given if isinstance(each, OnDevice)}
    wanted = kwargs.get("device")
    lands_there = bool(wrappers) if wanted is None else wanted.type == NAME
    _keep_the_rules(operator, args, kwargs, given, lands_there)
    inner, options = tree_map_only(OnDevice, lambda each: each.held, (args, kwargs))
    result = operator(*inner, **(options | {"device": torch.device("cpu")} if lands_there and wanted else options))
    if not lands_there:
        return result
    same = {id(each): each for each in given} | wrappers if operator._schema.is_mutable else {}
    result = tree_map_only(Tensor, lambda each: same[id(each)] if id(each) in same else OnDevice(each), result)
    if torch.Tag.inplace_view in operator.tags:
        return return_and_correct_aliasing(operator, args, kwargs, result)
    return result


def _keep_the_rules(operator, args, kwargs, given, lands_there):
    there = any(isinstance(each, OnDevice) for each in given)
    on_host = [each for each in given if not isinstance(each, OnDevice) and each.ndim and not each.is_meta]
    copies = operator in _COPIES or operator is aten._to_copy.default
    # An operator on lists pairs their members, and each pair may be on another device.
    rows = zip(*(each for each in args if isinstance(each, list)), strict=True)
    for row in rows if operator._schema.name.startswith("aten::_foreach") else [given]:
        kinds = {type(each) is OnDevice for each in row if isinstance(each, Tensor) and each.ndim}
        assert copies or len(kinds) < 2, f"{operator} got tensors on the host and on the device"
    if operator._schema.is_mutable:
        written = [each for each in tree_leaves(args[0]) if type(each) is Tensor and each.numel()]
        racing = _being_read & {each.untyped_storage().data_ptr() for each in written}
        assert not racing, f"{operator} writes host memory that the device may still be reading"
    in_background = copies and (kwargs.get("non_blocking") or True in [each is True for each in args])
    from_device = there and copies and not (isinstance(args[0], OnDevice | list) and lands_there)
    masks = operator is aten.index.Tensor and any(each.dtype == torch.bool for each in given[1:])
    if (from_device and not in_background) or (there and (masks or operator in _READ_BACK)):
        _wait(str(operator))
    elif in_background and lands_there:
        _being_read.update(each.untyped_storage().data_ptr() for each in on_host)


class _Dispatch(TorchDispatchMode):
    """For the operators that make a tensor on the device from nothing, and those that change one on the host."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return operator(*args, **kwargs)
        if operator is aten.is_pinned.default:
            return True
        if operator.namespace == "ftkit":  # the rules hold inside our own operators too
            with self:
                return IMPLEMENTATIONS[operator._schema.name](*args, **kwargs)
        return _run(operator, args, kwargs)


class _Queue:
    """A stream or an event. All work is done at once, so only the host's waits mean anything."""

    def __init__(self, *_, **__):
        pass

    def record(self, *_):
        return self

    record_event = wait_event = wait_stream = record

    def synchronize(self, *_):
        _wait("synchronize")


class _Backend(_DummyBackendModule):
    Stream = Event = current_stream = _Queue
    stream = device = contextlib.nullcontext

    def get_device_properties(self, _):
        return SimpleNamespace(total_memory=2**34)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


@functools.cache
def _register():
    _setup_privateuseone_for_python_backend(NAME, _Backend())
    torch._C._set_only_lift_cpu_tensors(True)  # or `torch.tensor` would copy to the device past the mode
    torch.autograd.set_multithreading_enabled(False)
    torch.accelerator.device_count = lambda: 2
    torch.accelerator.set_device_index = torch.accelerator.max_memory_allocated = lambda _: 0
    torch.accelerator.current_stream, torch.accelerator.synchronize = _Queue, _Queue().synchronize


def run_on_it(overrides):
    """On a rank: a whole run. Returns the waits of each step."""
    _register()
    steps = []

    def observed(*args, gradients=Trainer.gradients, **kwargs):
        waits.clear()
        result = gradients(*args, **kwargs)
        steps.append(list(waits))
        return result

    with pytest.MonkeyPatch.context() as patch, _Dispatch():
        patch.setattr(Trainer, "gradients", observed)
        patch.setattr("ftkit.runtime.world.choose_device", lambda *_: torch.device(NAME, 0))
        patch.setattr("ftkit.train.loop.matmul_rate", lambda *_: 1e12)  # its matrices are sized for a GPU
        run_ftkit(overrides)
    return steps
