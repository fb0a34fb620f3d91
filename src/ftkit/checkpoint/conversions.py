"""Tensors that a model's files lay out differently from the model, by transformers' conversion tables."""

import copy
import dataclasses
import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose

from ftkit.adapters.quantisation.formats import Format
from ftkit.adapters.quantisation.stored import Part, Transposed, Weight, whole_box
from ftkit.errors import UserError
from ftkit.runtime.shards import Box

_UNFUSED_EXPERT = re.compile(r"(.*\.feed_forward\.experts)\.0\.down_proj\.weight")


class StackedExperts(Weight):
    """A tensor [experts, ...] that is stored expert by expert.

    Each of `groups` has one weight for each expert. An expert's weights, such as its gate and its up projection, are
    concatenated along their `axis`.
    """

    def __init__(self, key: str, groups: Sequence[Sequence[Weight]], axis: int = 0) -> None:
        first = groups[0][0]
        self.key, self.file, self.dtype, self.groups, self.axis = key, first.file, first.dtype, groups, axis
        self.tensors = [tensor for group in groups for weight in group for tensor in weight.tensors]
        if any(len(group) != len(groups[0]) or len({each.shape for each in group}) > 1 for group in groups):
            raise UserError(f"The experts of {key} in {first.file.parent} are incomplete, or differ in their shapes.")
        self.lengths = [group[0].shape[axis] for group in groups]
        self.shape = (len(groups[0]), *first.shape[:axis], sum(self.lengths), *first.shape[axis + 1 :])
        self.format = self._common_format()

    def _common_format(self) -> Format | None:
        """Return the experts' format, with blocks so small that none spans two of the concatenated weights."""
        format, *others = {weight.format for group in self.groups for weight in group}
        if format is None or others or self.axis or format.transposed:
            return None
        (rows, columns), seams = format.block, self.lengths[:-1]
        if format.is_bitsandbytes:
            return dataclasses.replace(format, block=(1, math.gcd(columns, *(self.shape[2] * each for each in seams))))
        return dataclasses.replace(format, block=(math.gcd(rows, *seams), columns))

    def read(self, box: Box = (), part: Part = "values") -> Tensor:
        """Read a slice of the stacked tensor from the experts that it covers."""
        experts, *inner = whole_box(box, self.shape)
        wanted, offset, boxes = inner[self.axis], 0, []
        for group, length in zip(self.groups, self.lengths, strict=True):
            start, stop = max(wanted.start - offset, 0), min(wanted.stop - offset, length)
            if start < stop:
                boxes.append((group, (*inner[: self.axis], slice(start, stop, wanted.step), *inner[self.axis + 1 :])))
            offset += length
        if not boxes or experts.start >= experts.stop:
            return torch.empty(torch.empty(self.shape, device="meta")[box].shape, dtype=self.dtype)
        numbers = range(experts.start, experts.stop)
        return _joined(
            [_joined([group[each].read(own, part) for group, own in boxes], self.axis)[None] for each in numbers], 0
        )


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


@dataclass
class Conversion:
    """Stored weights that one of transformers' converters turns into the model's tensor `name`, and perhaps others."""

    name: str
    converter: Any
    shape: tuple[int, ...]  # of the model's tensor
    sources: dict[str, list[Weight]] = field(default_factory=lambda: defaultdict(list))  # by the converter's patterns

    @property
    def weights(self) -> list[Weight]:
        return [weight for group in self.sources.values() for weight in group]

    @functools.cached_property
    def view(self) -> Weight | None:
        """The model's tensor as a `Weight`, if the converter only stacks experts or transposes. Others must `run`."""
        first, *rest = self.converter.operations
        if len(self.converter.target_patterns) > 1:
            return None
        if isinstance(first, Transpose) and not rest and len(self.weights) == 1:
            (weight,), ndim = self.weights, len(self.shape)
            if first.check_dims and weight.shape == self.shape:
                return weight
            return Transposed(weight) if {first.dim0 % ndim, first.dim1 % ndim} == {ndim - 2, ndim - 1} else None
        joins = len(rest) == 1 and isinstance(rest[0], Concatenate) and rest[0].dim > 0
        if isinstance(first, MergeModulelist) and first.dim == 0 and (joins or not rest):
            groups = [self.sources[pattern] for pattern in self.converter.source_patterns if pattern in self.sources]
            return StackedExperts(self.name, groups, rest[0].dim - 1 if joins else 0)
        return None

    def run(self, model: Any, read: Callable[[Weight], Tensor] = lambda weight: weight.read()) -> dict[str, Tensor]:
        """Run the converter on the whole weights, and return the model's tensors by name."""
        converter = copy.deepcopy(self.converter)
        for pattern, weights in self.sources.items():
            for weight in weights:
                converter.add_tensor(self.name, weight.key, pattern, functools.partial(read, weight))
        results = converter.convert(self.name, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def with_fused_experts(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Fuse Llama 4's experts again, which transformers turns into linear layers for bitsandbytes to quantise.

    No conversion table undoes that. The model's tensors are [experts, in, out].
    """
    left = dict(weights)
    for bank in (found[1] for key in weights if (found := _UNFUSED_EXPERT.fullmatch(key))):
        count = next(number for number in range(len(weights)) if f"{bank}.{number}.down_proj.weight" not in weights)
        for name, leaves in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
            keys = [[f"{bank}.{number}.{leaf}.weight" for number in range(count)] for leaf in leaves]
            if all(key in left for group in keys for key in group):
                groups = [[left.pop(key) for key in group] for group in keys]
                left[f"{bank}.{name}"] = Transposed(StackedExperts(f"{bank}.{name}", groups))
    return left
