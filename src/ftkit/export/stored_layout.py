"""Merged weights under the keys, and in the layouts, of the base model's own files.

Servers read those files with loaders of their own, which may know no other layout.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ftkit.adapters.quantisation.stored import Transposed, Weight
from ftkit.checkpoint.conversions import Conversion, StackedExperts
from ftkit.checkpoint.merged.change import row_runs
from ftkit.checkpoint.merged.weights import MergedWeights
from ftkit.errors import UserError
from ftkit.runtime.safetensors_files import PendingTensor

Shard = dict[str, PendingTensor]  # the tensors of one file, by their keys
Pieces = Callable[[], Iterator[Tensor]]


class StoredLayout:
    """The files of a merged model. Without a `dtype`, tensors keep their own, and quantised ones get 16 bits."""

    def __init__(self, merged: MergedWeights, dtype: torch.dtype | None) -> None:
        self._merged, self._stored, self._dtype = merged, merged.stored, dtype
        formats = self._stored.formats
        # No quantised format can hold a sum, and a config cannot say that only some of the experts are in MXFP4.
        untouched_experts = all(each.kind == "mxfp4" and not merged.differs(name) for name, each in formats.items())
        is_quantised = any(each.format for each in self._stored.weights.values())
        self.dequantises = is_quantised and not (formats and untouched_experts)

    @functools.cached_property
    def shards(self) -> dict[str, Shard]:
        """The tensors to write, by the name of the base model's file that they belong in."""
        stored, merged = self._stored, self._merged
        shards: dict[str, Shard] = defaultdict(dict)
        used = {part.key for name in merged.shapes for part in stored.parts_of(name)}
        for weight in stored.weights.values():
            if stored.description.classifies and weight.key not in used:
                continue  # the language model's head
            as_stored = weight.format is not None and not self.dequantises
            for each in map(Weight, weight.tensors) if as_stored else [weight]:
                shards[each.file.name][each.key] = self._pending(each, partial(_unchanged, each))
        for name, weight in stored.direct.items():
            if merged.differs(name):
                shards[weight.file.name][weight.key] = self._whole(name, weight)
        changed = {each.name: each for name, each in stored.converted.items() if merged.differs(name)}
        for conversion in changed.values():
            for weight, pieces in self._unconverted(conversion):
                shards[weight.file.name][weight.key] = self._pending(weight, pieces)
        for name in self._not_stored():
            (key,) = revert_weight_conversion(stored.model, {name: torch.empty(0)})
            like = self._like(name)
            shards[like.file.name][key] = self._whole(name, like)
        return dict(shards)

    def dtype_for(self, name: str) -> torch.dtype:
        """Return the dtype in which the model's tensor of that name is written."""
        parts = self._stored.parts_of(self._merged.source(name)) or [self._like(name)]
        return self._dtype_of(parts[0])

    def dequantised_dtype(self) -> torch.dtype:
        """Return the dtype in which the base model's quantised weights are written."""
        return next(self._dtype_of(each) for each in self._stored.weights.values() if each.format)

    def size(self) -> int:
        """Return the bytes of all tensors that are written."""
        return sum(tensor.nbytes for shard in self.shards.values() for tensor in shard.values())

    def is_float32(self) -> bool:
        """Return whether no weight is written in fewer bits."""
        dtypes = {tensor.dtype for shard in self.shards.values() for tensor in shard.values()}
        return all(each == torch.float32 for each in dtypes if each.is_floating_point)

    def _not_stored(self) -> list[str]:
        """Return the tensors that need a new place: a new head, and tied ones that the adapter parts."""
        adaptation = self._merged.adaptation
        untied = [name for name in adaptation.aliases if adaptation.unties and name not in self._stored]
        return untied + [name for name in adaptation.changes if self._merged.source(name) not in self._stored]

    def _like(self, name: str) -> Weight:
        """Return the stored weight whose file and dtype such a tensor takes: its twin, or else the embeddings."""
        stored = self._stored
        embeddings = f"{stored.description.candidates.ends[0]}.weight"
        return stored.direct.get(self._merged.source(name)) or stored.direct[self._merged.source(embeddings)]

    def _dtype_of(self, weight: Weight) -> torch.dtype:
        return self._dtype if self._dtype and weight.dtype.is_floating_point else weight.dtype

    def _pending(self, weight: Weight, pieces: Pieces) -> PendingTensor:
        return PendingTensor(weight.shape, self._dtype_of(weight), pieces)

    def _whole(self, name: str, like: Weight) -> PendingTensor:
        dtype = self._dtype_of(like)
        return PendingTensor(self._merged.shapes[name], dtype, partial(self._merged.pieces, name, dtype))

    def _unconverted(self, conversion: Conversion) -> Iterator[tuple[Weight, Pieces]]:
        """Yield each stored weight of a conversion, with what computes its merged values in its stored layout."""
        view, name = conversion.view, conversion.name
        if isinstance(view, StackedExperts):
            for part, group in enumerate(view.groups):
                for expert, weight in enumerate(group):
                    yield weight, partial(self._one_expert, name, view, expert, part)
            return
        for weight in conversion.weights:
            pieces = partial(self._merged.pieces, name, self._dtype_of(weight))
            if view is weight:
                yield weight, pieces
            elif isinstance(view, Transposed) and len(view.shape) > 2:
                yield weight, partial(_transposed, pieces)
            else:
                yield weight, partial(self._by_tracing, conversion, weight)

    def _one_expert(self, name: str, stack: StackedExperts, expert: int, part: int) -> Iterator[Tensor]:
        values = self._merged.rounded_rows(name, self._dtype_of(stack.groups[part][expert]), slice(expert, expert + 1))
        yield values[0].split(stack.lengths, stack.axis)[part]

    def _by_tracing(self, conversion: Conversion, weight: Weight) -> Iterator[Tensor]:
        """Undo any rearrangement, by sending numbered elements through it and seeing where they land."""
        count = math.prod(weight.shape)

        def numbered(each: Weight) -> Tensor:
            return torch.arange(count).view(each.shape) if each is weight else torch.tensor(-1).expand(each.shape)

        values, landed = torch.empty(count, dtype=self._dtype_of(weight)), 0
        for name, places in conversion.run(self._stored.model, read=numbered).items():
            if places.dtype == torch.int64:
                ours = places >= 0
                values[places[ours]] = self._merged.rounded(name, values.dtype)[ours]
                landed += int(ours.sum())
        if landed != count:
            raise UserError(
                f"ftkit cannot write {weight.key} as this model stores it: transformers recomputes it while loading. "
                "Load the model, call save_pretrained with save_original_format=False, and set model.path to that."
            )
        yield values.view(weight.shape)


def _unchanged(weight: Weight) -> Iterator[Tensor]:
    boxes = [(rows,) for rows in row_runs(weight.shape)] if weight.shape and all(weight.shape) else [()]
    return map(weight.read, boxes)


def _transposed(pieces: Pieces) -> Iterator[Tensor]:
    return (experts.mT for experts in pieces())
