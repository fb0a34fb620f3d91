"""Merged weights under the keys, and in the layouts, of the base model's own files.

Servers read those files with loaders of their own, which may know no other layout.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers.core_model_loading import Transpose, revert_weight_conversion

from ftkit.checkpoint.stored_weights import Conversion, StoredTensor
from ftkit.errors import UserError
from ftkit.inference.merged_weights import MergedWeights

Shard = dict[str, Callable[[], Tensor]]


class StoredLayout:
    def __init__(self, merged: MergedWeights, dtype: torch.dtype | None) -> None:
        """Without a `dtype`, each tensor keeps the one that it is stored in."""
        self._merged, self._stored, self._dtype = merged, merged.stored, dtype
        packed = [name for name in merged.shapes if f"{name}_blocks" in self._stored.tensors]
        # MXFP4 cannot hold a sum, and a model is either packed or not.
        self.unpacked = packed if any(map(merged.differs, packed)) else []

    def shards(self) -> dict[str, Shard]:
        """For each file, what makes each of its tensors."""
        stored, merged = self._stored, self._merged
        makers: Shard = {key: partial(self._copy, tensor) for key, tensor in stored.tensors.items()}
        files = {key: tensor.file.name for key, tensor in stored.tensors.items()}
        for name, tensor in stored.direct.items():
            if merged.differs(name):
                makers[tensor.key] = partial(self._whole, name, tensor)
        targets = defaultdict(list)
        for name, conversion in stored.converted.items():
            targets[conversion.name].append(name)
        for first, names in targets.items():
            if any(map(merged.differs, names)):
                makers |= self._unconverted(stored.converted[first])
        for name in self.unpacked:
            del makers[f"{name}_blocks"], makers[f"{name}_scales"]
            makers[name] = partial(merged.rounded, name, self._dtype or torch.bfloat16)
            files[name] = files[f"{name}_blocks"]
        for name in merged.adaptation.aliases if merged.adaptation.unties else ():
            if name not in stored:
                (key,) = revert_weight_conversion(stored.model, {name: torch.empty(0)})
                like = stored.direct[merged.source(name)]
                makers[key], files[key] = partial(self._whole, name, like), like.file.name
        shards: dict[str, Shard] = defaultdict(dict)
        for key, maker in makers.items():
            shards[files[key]][key] = maker
        return dict(shards)

    def _copy(self, tensor: StoredTensor) -> Tensor:
        values = tensor.read()
        return values.to(self._dtype) if self._dtype and values.is_floating_point() else values

    def _dtype_of(self, tensor: StoredTensor) -> torch.dtype:
        own = tensor.read((slice(0, 1),) * len(tensor.shape)).dtype
        return self._dtype if self._dtype and own.is_floating_point else own

    def _whole(self, name: str, like: StoredTensor) -> Tensor:
        return self._merged.rounded(name, self._dtype_of(like))

    def _unconverted(self, conversion: Conversion) -> Shard:
        steps = conversion.converter.operations
        undo = self._by_tracing
        if conversion.stacks_experts:
            undo = self._one_expert
        elif len(steps) == 1 and isinstance(steps[0], Transpose):
            undo = self._transposed
        return {each.key: partial(undo, conversion, each) for group in conversion.sources.values() for each in group}

    def _one_expert(self, conversion: Conversion, tensor: StoredTensor) -> Tensor:
        sources = conversion.sources
        groups = [sources[pattern] for pattern in conversion.converter.source_patterns if pattern in sources]
        part, expert = next((part, group.index(tensor)) for part, group in enumerate(groups) if tensor in group)
        values = self._merged.rounded(conversion.name, self._dtype_of(tensor), slice(expert, expert + 1))[0]
        if len(groups) == 1:
            return values
        dim = conversion.converter.operations[1].dim - 1
        return values.split([group[expert].shape[dim] for group in groups], dim)[part].clone()

    def _transposed(self, conversion: Conversion, tensor: StoredTensor) -> Tensor:
        step, values = conversion.converter.operations[0], self._whole(conversion.name, tensor)
        return values if step.check_dims and values.shape == tensor.shape else values.transpose(step.dim0, step.dim1)

    def _by_tracing(self, conversion: Conversion, tensor: StoredTensor) -> Tensor:
        """Any rearrangement is undone by sending numbered elements through it, and seeing where they land."""
        count = math.prod(tensor.shape)

        def numbered(each: StoredTensor) -> Tensor:
            return torch.arange(count).view(each.shape) if each == tensor else torch.tensor(-1).expand(each.shape)

        values, landed = torch.empty(count, dtype=self._dtype_of(tensor)), 0
        for name, places in conversion.run(self._stored.model, read=numbered).items():
            if places.dtype == torch.int64:
                ours = places >= 0
                values[places[ours]] = self._merged.rounded(name, values.dtype)[ours]
                landed += int(ours.sum())
        if landed != count:
            raise UserError(
                f"ftkit cannot write {tensor.key} as this model stores it: transformers recomputes it while loading. "
                "Load the model, call save_pretrained with save_original_format=False, and set model.path to that."
            )
        return values.view(tensor.shape)
