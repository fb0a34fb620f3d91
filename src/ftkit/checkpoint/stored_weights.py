"""A model's safetensors files, read a slice at a time under the names that the model uses in memory."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.pytorch_utils import Conv1D

from ftkit.adapters.quantisation.formats import Format
from ftkit.adapters.quantisation.stored import Transposed, Weight, group_weights, refuse_unscaled
from ftkit.checkpoint.conversions import Conversion, with_fused_experts
from ftkit.errors import UserError
from ftkit.models import anatomy
from ftkit.models.description import ModelDescription, untied, with_quantisation
from ftkit.models.skeleton import build_skeleton
from ftkit.runtime.safetensors_files import index_tensors
from ftkit.runtime.shards import Box

AVERAGED_ROWS = 4096  # of a vocabulary's table, whose mean a new token starts from
_COMPARED_ELEMENTS = 2**22  # at a time


class StoredWeights:
    """The base model's weights on disk. A quantised one is dequantised by `read`, and left as it is by `read_codes`.

    `weights` is by the keys in the files; `shapes`, `direct`, `converted` and `formats` are by the names in the model.

    `description` is the model to build for these files. Its matrices are quantised as the files' are. As in
    transformers, it has a head of its own if the config ties the head and the files hold other values for it.
    """

    def __init__(self, folder: Path, description: ModelDescription) -> None:
        self.folder, self.description = folder, description
        self.model = build_skeleton(description.model_class, description.config, torch.float32)
        # Tensors that take the place of the stored ones: an adapter's resized tables or trained biases.
        self.replaced: dict[str, Tensor] = {}
        self._expected = self.model.state_dict()
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._expected.items()}
        quantisation = description.candidates.quantisation
        self.weights = group_weights(index_tensors(folder), quantisation, description.config.dtype)
        if quantisation is not None and description.family.dense_moe_block:
            self.weights = with_fused_experts(self.weights)
        self.direct: dict[str, Weight] = {}
        self.converted: dict[str, Conversion] = {}
        self._latest: dict[str, Tensor] = {}  # the results of the last conversion that was run whole
        self._match_keys()
        views = {name: conversion.view for name, conversion in self.converted.items() if conversion.view}
        for name, view in views.items():
            self._check_shape(name, view.shape)
        self._sliceable: dict[str, Weight] = self.direct | views
        self.formats: dict[str, Format] = {name: each.format for name, each in self._sliceable.items() if each.format}
        if quantisation is not None:
            self.description = with_quantisation(description, dataclasses.replace(quantisation, formats=self.formats))
        self.unties = self._ties_are_broken()
        if self.unties:
            self.description = untied(self.description)

    def __contains__(self, name: str) -> bool:
        return name in self.direct or name in self.converted

    def parts_of(self, name: str) -> list[Weight]:
        """Return the stored weights that the model's tensor of this name is made of."""
        if name in self.direct:
            return [self.direct[name]]
        return self.converted[name].weights if name in self.converted else []

    def read(self, name: str, box: Box) -> Tensor:
        """Return `tensor[box]` in its stored dtype, or in float32 if it is quantised."""
        if name in self.replaced:
            return self.replaced[name][box]
        if (weight := self._sliceable.get(name)) is not None:
            if weight.shape != self.shapes[name]:
                return read_resized(weight.read, weight.shape, self.shapes[name][0], box)
            return weight.read(box)
        if name not in self._latest:
            self._latest = self.converted[name].run(self.model)
            self._check_shape(name, tuple(self._latest[name].shape))
        return self._latest[name][box]

    def read_codes(self, name: str, box: Box, steps: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Read a part of a tensor in `formats`, as `QuantisedMatrix.load` asks for it."""
        weight = Transposed(self._sliceable[name]) if self.formats[name].transposed else self._sliceable[name]
        sparse = (slice(axis.start, axis.stop, step) for axis, step in zip(box[-2:], steps, strict=True))
        return weight.read(box, "codes"), weight.read((*box[:-2], *sparse), "scales")

    def _match_keys(self) -> None:
        """Find the model's name for each key in the files, as `from_pretrained` does. Keys with none are not read."""
        expected, transforms = self._expected, get_model_conversion_mapping(self.model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        is_new = self.description.classifies and type(self.model).__name__ not in (
            self.model.config.architectures or ()
        )
        other_labels = anatomy.output_path(self.model) if is_new else None  # a stored last layer is then of no use
        for key in sorted(self.weights, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, self.model.base_model_prefix, expected)
            if name not in expected and key in expected:
                name, pattern = key, None
            if name not in expected or name.rpartition(".")[0] == other_labels:
                continue
            if expected[name].is_floating_point() and expected[name].is_meta:
                refuse_unscaled(self.weights[key], self.description.candidates.quantisation)
            if pattern is None:
                self._add_direct(name, self.weights[key])
            else:
                self._add_converted(name, pattern, self.weights[key], converters)

    def _add_direct(self, name: str, weight: Weight) -> None:
        """Register a stored weight that needs no conversion as the model's tensor `name`, if its shape fits."""
        is_bitsandbytes = weight.format is not None and weight.format.is_bitsandbytes
        if is_bitsandbytes and isinstance(self.model.get_submodule(name.rpartition(".")[0]), Conv1D):
            weight = self.weights[weight.key] = Transposed(weight)  # bitsandbytes made a linear layer of it
        description, shape = self.description, weight.shape
        if shape[:1] == (description.stored_vocabulary,) and self.shapes[name][0] == description.sizes.vocabulary:
            shape = (description.sizes.vocabulary, *shape[1:])
        self._check_shape(name, shape)
        self.direct[name] = weight

    def _add_converted(self, name: str, pattern: str, weight: Weight, converters: list[Any]) -> None:
        converter = next(each for each in reversed(converters) if pattern in each.source_patterns)
        conversion = self.converted.setdefault(name, Conversion(name, converter, self.shapes[name]))
        conversion.sources[pattern].append(weight)
        for target in converter.target_patterns[1:]:
            self.converted[name.replace(converter.target_patterns[0], target)] = conversion

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if shape != self.shapes[name]:
            raise UserError(
                f"The weights in {self.folder} do not fit its config.json: {name} is {list(shape)}, "
                f"and should be {list(self.shapes[name])}."
            )

    def _ties_are_broken(self) -> bool:
        """Return whether the files hold different values for two tensors that the config ties."""
        for names in set(map(tuple, anatomy.tied_names(self.model).values())):
            for one, other in itertools.pairwise(self.direct[name] for name in names if name in self.direct):
                step = max(1, _COMPARED_ELEMENTS // math.prod(one.shape[1:]))
                boxes = ((slice(row, row + step),) for row in range(0, one.shape[0], step))
                if not all(torch.equal(one.read(box).float(), other.read(box).float()) for box in boxes):
                    return True
        return False


def read_resized(read: Callable[[Box], Tensor], stored_shape: tuple[int, ...], size: int, box: Box) -> Tensor:
    """Read a part of a vocabulary's table or bias that is cut or grown to `size` rows.

    A new token starts from an average row, which disturbs the model least, and has the mean bias.
    """
    length, (start, stop, _) = stored_shape[0], (box[0] if box else slice(None)).indices(size)
    parts = [read((slice(start, min(stop, length)), *box[1:]))] if start < length else []
    if stop > length:
        averaged = length if len(stored_shape) == 1 else min(length, AVERAGED_ROWS)
        average = read((slice(0, averaged), *box[1:])).float().mean(0, keepdim=True)
        parts = [*(part.float() for part in parts), average.expand(stop - max(start, length), *average.shape[1:])]
    return torch.cat(parts)
