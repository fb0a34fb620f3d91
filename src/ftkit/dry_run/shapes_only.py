"""A mode in which weights and activations are fake tensors, and token ids, positions and counts are real.

Under torch's own fake mode everything is fake, and the step could neither lay out a batch nor route it to experts.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from ftkit.dry_run.allocations import AllocationLog
from ftkit.dry_run.fakes import FakeOpCache, signature, tensors_in
from ftkit.dry_run.traffic import FUNCTIONAL, IN_PLACE, Payload, sent_by
from ftkit.kernels.operators import IMPLEMENTATIONS

_LARGEST_REAL = 2**22  # elements; what is larger is a mask, whose values nothing reads
_LAST_QUERIES = 512
_MAKERS = ("aten::empty", "aten::new_", "aten::zeros", "aten::ones", "aten::full", "aten::rand")
_DEVICE, _GROUPED_MM = torch.ops.prim.device.default, torch.ops.aten._grouped_mm.default
_WAIT = torch.ops._c10d_functional.wait_tensor.default
_ALL_TO_ALL = torch.ops._c10d_functional.all_to_all_single.default


class ShapesOnly(TorchDispatchMode):
    """A dispatch mode that records every tensor in `allocations`, and adds every collective's bytes to `sent`."""

    def __init__(self, opaque: tuple[str, ...] = ()) -> None:
        """`opaque` names operators of ours that stand in for a kernel, and so take no memory beside their results."""
        super().__init__()
        self.allocations, self.opaque = AllocationLog(), opaque
        self.sent: Counter[Payload] = Counter()
        self._fakes = FakeOpCache()
        self._scratch: dict[Hashable, int] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under this mode, and the guard would cost a third of each call

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # it comes back with its shards
        if operator is _DEVICE and isinstance(args[0], FakeTensor) and not args[0].fake_mode.in_kernel_invocation:
            return args[0].fake_device
        in_skeleton = args and type(args[0]) is Tensor and args[0].is_meta and "device" not in kwargs
        # Under a fake mode of its own, DTensor works out the shape of a whole tensor that no rank holds.
        if in_skeleton or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return operator(*args, **kwargs)
        namespace = operator.namespace
        if namespace == "ftkit" and operator._schema.name not in self.opaque:
            self.allocations.record_scratch(self._scratch_of(operator, args, kwargs))
        result = self._run(operator, args, kwargs)
        for tensor in () if operator.is_view else tensors_in(result):
            if isinstance(tensor, FakeTensor) or not tensor.is_meta:
                self.allocations.record(tensor)
        if namespace in (IN_PLACE, "fsdp"):
            for entry in map(self.allocations.record, tensors_in((args, kwargs.get("out")))):
                entry.kind = "communication" if entry.kind == "activations" else entry.kind
        if namespace in (IN_PLACE, FUNCTIONAL):
            payload, size = sent_by(operator, args, result)
            self.sent[payload] += size
        return result

    def _run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operator for real if it only handles indices and scalars, and otherwise on fake tensors."""
        given = list(tensors_in((args, tuple(kwargs.values()))))
        if operator is _WAIT:
            return args[0]
        if not any(isinstance(each, FakeTensor) for each in given):
            if operator is _ALL_TO_ALL:
                return args[0].clone()  # the experts' counts, which are the same on every rank
            if not _should_be_fake(operator, args, kwargs, given):
                return operator(*args, **kwargs)
        if _only_writes_values(operator):
            return kwargs.get("out", args[0]) if operator._schema.returns else None
        if operator is _GROUPED_MM:  # torch's own rule for its shape refuses float32
            left, right, ends = args[:3]
            return left.new_empty(*[len(ends)] * (right.ndim == 2), len(left), right.shape[-1])
        return self._fakes.run(operator, args, kwargs)

    def _scratch_of(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """Return the most bytes that one of ftkit's own operators holds while it runs, by tracing it once."""
        if (call := signature(operator, args, kwargs)) not in self._scratch:
            start = self.allocations.now()
            with self:
                IMPLEMENTATIONS[operator._schema.name](*_last_queries(operator, args), **kwargs)
            self._scratch[call] = self.allocations.growth_since(start)
        return self._scratch[call]


def _last_queries(operator: Any, args: tuple[Any, ...]) -> list[Any]:
    """Cut an attention call's arguments down to the last queries of its longest example.

    Attention takes a block of queries at a time, and holds the most memory for those.
    """
    named = dict(zip((each.name for each in operator._schema.arguments), args, strict=False))
    if "cu_seqlens_q" in named:
        longest = int(named["cu_seqlens_k"].diff().argmax())
        first, last = named["cu_seqlens_q"][longest : longest + 2].tolist()
        named["cu_seqlens_q"] = torch.tensor([max(first, last - _LAST_QUERIES), last])
        named["cu_seqlens_k"] = named["cu_seqlens_k"][longest : longest + 2]
    return list(named.values())


@functools.cache
def _only_writes_values(operator: Any) -> bool:
    """Return whether an operator works in place and changes no shape, so that a trace can skip it."""
    name, returns = operator._schema.name, operator._schema.returns
    if operator.namespace == "fsdp":
        return not returns
    in_place = name.endswith("_") and torch.Tag.inplace_view not in operator.tags
    return operator.namespace == "aten" and (in_place or operator is torch.ops.aten.cat.out)


def _should_be_fake(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], given: list[Tensor]) -> bool:
    """Return whether an operator with no fake input makes something other than an index or a scalar."""
    device = kwargs.get("device") or (given[0].device if given else None)
    if device is not None and device.type == "meta":
        return False
    if (name := operator._schema.name).startswith(_MAKERS):
        shape = args[0].shape if name.endswith("_like") else next((x for x in args if isinstance(x, list | tuple)), ())
        dtype = kwargs.get("dtype") or (given[0].dtype if given else torch.float32)
        numbers = dtype.is_floating_point or dtype.is_complex or dtype == torch.uint8  # bytes hold 4-bit weights
        return (numbers and len(shape) > 0) or math.prod(shape) > _LARGEST_REAL
    axes = itertools.zip_longest(*(reversed(each.shape) for each in given), fillvalue=1)
    return torch.Tag.pointwise in operator.tags and math.prod(map(max, axes)) > _LARGEST_REAL
