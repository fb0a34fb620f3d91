"""A model's safetensors files, read a slice at a time under the names that the model uses in memory."""

import copy
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from ftkit.errors import UserError
from ftkit.models.description import ModelDescription
from ftkit.models.skeleton import build_skeleton
from ftkit.runtime.shards import Box


class StoredTensor(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]

    def read(self, box: Box = ()) -> Tensor:
        # Opened anew each time: the pages of a mapped file count as this rank's memory until it is closed.
        with safe_open(self.file, framework="pt") as tensors:
            tensor: Tensor = tensors.get_slice(self.key)[box] if box else tensors.get_tensor(self.key)
        return tensor


@dataclass
class Conversion:
    """Stored tensors that one of transformers' converters turns into the model's."""

    name: str
    converter: Any
    sources: dict[str, list[StoredTensor]] = field(default_factory=lambda: defaultdict(list))

    @property
    def stacks_experts(self) -> bool:
        first, *rest = self.converter.operations
        stacks = isinstance(first, MergeModulelist) and first.dim == 0 and len(self.converter.target_patterns) == 1
        return stacks and all(isinstance(step, Concatenate) and step.dim > 0 for step in rest)

    def run(
        self, model: Any, experts: slice = slice(None), read: Callable[[StoredTensor], Tensor] | None = None
    ) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, tensors in self.sources.items():
            for stored in tensors[experts]:
                converter.add_tensor(self.name, stored.key, pattern, partial(read, stored) if read else stored.read)
        results = converter.convert(self.name, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


class StoredWeights:
    """`tensors` is by the keys in the files; `shapes`, `direct` and `converted` are by the names in the model."""

    def __init__(self, folder: Path, description: ModelDescription) -> None:
        self.folder = folder
        self.model = build_skeleton(description.model_class, description.config, torch.float32)
        expected = self.model.state_dict()
        self.shapes = {name: tuple(tensor.shape) for name, tensor in expected.items()}
        self.tensors = _index(folder)
        self.direct: dict[str, StoredTensor] = {}
        self.converted: dict[str, Conversion] = {}
        self._latest: dict[str, Tensor] = {}
        transforms = get_model_conversion_mapping(self.model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        for key in sorted(self.tensors, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, self.model.base_model_prefix, expected)
            if name not in expected and key in expected:
                name, pattern = key, None
            if name in expected and pattern is None:
                self._add_direct(name, self.tensors[key])
            elif name in expected:
                self._add_converted(name, pattern, self.tensors[key], converters)

    def __contains__(self, name: str) -> bool:
        return name in self.direct or name in self.converted or f"{name}_blocks" in self.tensors

    def read(self, name: str, box: Box) -> Tensor:
        if name in self.direct:
            return self.direct[name].read(box)
        if name not in self.converted:
            from transformers.integrations.mxfp4 import convert_moe_packed_tensors

            packed = (self.tensors[f"{name}_{part}"].read(box[:1]) for part in ("blocks", "scales"))
            return convert_moe_packed_tensors(*packed)[(slice(None), *box[1:])]
        conversion = self.converted[name]
        if conversion.stacks_experts:
            stacked = conversion.run(self.model, box[0])[name]
            self._check_shape(name, (len(next(iter(conversion.sources.values()))), *stacked.shape[1:]))
            return stacked[(slice(None), *box[1:])]
        if name not in self._latest:
            self._latest = conversion.run(self.model)
            self._check_shape(name, tuple(self._latest[name].shape))
        return self._latest[name][box]

    def _add_direct(self, name: str, stored: StoredTensor) -> None:
        self._check_shape(name, stored.shape)
        self.direct[name] = stored

    def _add_converted(self, name: str, pattern: str, stored: StoredTensor, converters: list[Any]) -> None:
        converter = next(each for each in reversed(converters) if pattern in each.source_patterns)
        conversion = self.converted.setdefault(name, Conversion(name, converter))
        conversion.sources[pattern].append(stored)
        for target in converter.target_patterns[1:]:
            self.converted[name.replace(converter.target_patterns[0], target)] = conversion

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if shape != self.shapes[name]:
            raise UserError(
                f"The weights in {self.folder} do not fit its config.json: {name} is {list(shape)}, "
                f"and should be {list(self.shapes[name])}."
            )


def _index(folder: Path) -> dict[str, StoredTensor]:
    listing, file = folder / "model.safetensors.index.json", folder / "model.safetensors"
    if not file.is_file() and not listing.is_file():
        raise UserError(
            f"{folder} has no model.safetensors. ftkit reads no pickled weights such as pytorch_model.bin: "
            "if you trust them, load the model in transformers and call save_pretrained."
        )
    stored: dict[str, StoredTensor] = {}
    try:
        names = (
            [file.name] if file.is_file() else set(json.loads((file := listing).read_bytes())["weight_map"].values())
        )
        for file in (folder / name for name in sorted(names)):
            with safe_open(file, framework="pt") as tensors:
                keys = tensors.keys()
                stored |= {key: StoredTensor(file, key, tuple(tensors.get_slice(key).get_shape())) for key in keys}
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UserError(f"Cannot read the weights in {file}: {error}. Download or copy the model again.") from error
    return stored
