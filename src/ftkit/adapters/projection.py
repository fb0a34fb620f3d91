"""Linear layers with their adapters. Layers that read the same input are one matrix and one matmul."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ftkit.adapters import dora
from ftkit.adapters.lora import Lora
from ftkit.adapters.lora_matmul import lora_matmul
from ftkit.adapters.quantisation.formats import Format
from ftkit.adapters.quantisation.matrix import Cut, QuantisedMatrix, Rows
from ftkit.runtime.collectives import Group
from ftkit.runtime.shards import local


class FusedFactor(NamedTuple):
    """A matrix that holds the same factor of several adapters, and zeros elsewhere."""

    shape: tuple[int, int]
    corners: dict[nn.Parameter, tuple[int, int]]  # the first row and column of each factor


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D)


def linear_shape(module: Any) -> tuple[int, int]:
    """Return a linear layer's numbers of outputs and inputs, also for GPT-2's transposed `Conv1D`."""
    rows, columns = module.weight.shape
    return (rows, columns) if isinstance(module, nn.Linear) else (columns, rows)


class Projection(nn.Module):
    """Computes one or more linear layers and their adapters, which all have the same scale.

    It stands in for the first of `layers`, and `part(i)` stands in for each of the others.
    """

    def __init__(self, layers: Mapping[str, Any], loras: Mapping[str, Lora], dropout: float) -> None:
        super().__init__()
        first = next(iter(layers.values()))
        self.names = tuple(layers)
        self.widths = [linear_shape(layer)[0] for layer in layers.values()]
        self.in_features, self.out_features = linear_shape(first)[1], self.widths[0]
        self.transposed = not isinstance(first, nn.Linear)  # GPT-2's Conv1D, which is never fused or split
        alone = len(layers) == 1
        self.weight = first.weight if alone else _stacked([layer.weight for layer in layers.values()])
        self.bias = first.bias if alone or first.bias is None else _stacked([layer.bias for layer in layers.values()])
        self.loras = nn.ModuleList(loras[name] for name in self.names if name in loras)
        self.adapted = [index for index, name in enumerate(self.names) if name in loras]
        self.scale = next((lora.scale for lora in loras.values()), 1.0)
        # The compute copies of `fused_factors`. The owner of the trainable parameters sets them.
        self.lora_a: Tensor | None = None
        self.lora_b: Tensor | None = None
        self.dropout = dropout if loras else 0.0
        self.uses_dora = any(lora.magnitude is not None for lora in loras.values())
        self.quantised: QuantisedMatrix | None = None
        # Tensor parallelism sets these three.
        self.outputs_over = Group()
        self.inputs_over = Group()
        self.sections: list[int] = []  # of a layer that packs q, k and v, or gate and up, in one matrix
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}

    def part(self, index: int) -> nn.Module:
        return self if index == 0 else _Part(self, index)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.output_of(0, hidden)

    def output_of(self, index: int, hidden: Tensor) -> Tensor:
        """Return one layer's output. The first to be called computes all of them, and the others collect theirs."""
        if len(self.widths) == 1:
            return self._project(hidden)
        if index not in self._waiting or self._waiting[index][0] is not hidden:
            outputs = self._project(hidden).split_with_sizes(self._local_widths(), -1)
            self._waiting = {part: (hidden, output) for part, output in enumerate(outputs)}
        return self._waiting.pop(index)[1]

    def stored_rows(self, kind: str) -> Iterator[Rows]:
        """Yield the stored rows that make up `weight` or `bias`. Each rank's rows of all the layers lie together."""
        for rank in range(self.outputs_over.size):
            yield from self._rows_of(rank, kind)

    def quantise(self, format: Format) -> None:
        """Replace the weight with a `QuantisedMatrix` for this TP rank's part of it. Call it after placement."""
        rows = [self._rows_of(rank, "weight") for rank in range(self.outputs_over.size)]
        if format.transposed:  # a `Conv1D` that bitsandbytes stored as a linear layer
            rows = [[Rows(f"{self.names[0]}.weight", 0, self.weight.shape[1])]]
        cut = Cut(rows, self.outputs_over.rank, self.inputs_over.size, self.inputs_over.rank)
        self.quantised = QuantisedMatrix(self.weight, format, cut, transposes=self.transposed)
        del self.weight
        self.__class__ = _QuantisedProjection

    def fused_factors(self) -> dict[str, FusedFactor]:
        """Describe how this rank's factors make up `lora_a` and `lora_b`. Call it after placement.

        The As are stacked, and the Bs are the blocks of a block-diagonal matrix. Any number of adapters then take the
        matmuls of one, and a GPU spends longer on launching such thin matmuls than on their zeros.
        """
        if not self.loras:
            return {}
        a, b = ([cast(Lora, lora).tensors()[name] for lora in self.loras] for name in "AB")
        *ranks, total = itertools.accumulate((len(each) for each in a), initial=0)
        widths = self._local_widths() if len(self.widths) > 1 else [len(local(b[0]))]
        rows = [sum(widths[:index]) for index in self.adapted]
        return {
            "lora_a": FusedFactor((total, local(a[0]).shape[1]), {x: (r, 0) for x, r in zip(a, ranks, strict=True)}),
            "lora_b": FusedFactor((sum(widths), total), dict(zip(b, zip(rows, ranks, strict=True), strict=True))),
        }

    def starting_magnitudes(self) -> Iterator[tuple[Lora, Tensor]]:
        """Yield each DoRA adapter with its whole weight's row norms. Call it while the weight is gathered."""
        for index, (lora, lengths) in self._row_lengths(self._matrix()).items():
            whole = lengths.new_zeros(self.widths[index])
            whole[self._own(torch.arange(len(whole), device=whole.device))] = lengths
            yield lora, self.outputs_over.all_reduce(whole)

    def _rows_of(self, rank: int, kind: str) -> list[Rows]:
        if self.transposed and kind == "weight":
            return [Rows(f"{self.names[0]}.weight", 0, self.in_features)]
        parts = zip(self.names, self.widths, strict=True)
        return [Rows(f"{name}.{kind}", *rows) for name, width in parts for rows in self._slices(width, rank)]

    def _slices(self, width: int, rank: int) -> Iterator[tuple[int, int]]:
        for start, stop in itertools.pairwise(itertools.accumulate(self.sections or [width], initial=0)):
            step = (stop - start) // self.outputs_over.size
            yield start + rank * step, start + (rank + 1) * step

    def _local_widths(self) -> list[int]:
        return [width // self.outputs_over.size for width in self.widths]

    def _matrix(self) -> Tensor:
        """Return this rank's weight as [outputs, inputs], dequantised if need be."""
        if self.quantised is not None:
            return self.quantised.values()
        return local(self.weight).t() if self.transposed else self._local(self.weight)

    def _project(self, hidden: Tensor) -> Tensor:
        """Compute all the layers' outputs, concatenated. A row-wise layer reduce-scatters them over the tokens."""
        weight = self._matrix()
        bias = None if self.bias is None else self._local(self.bias)
        partial = self.inputs_over.size > 1
        adapter = (self.lora_a, None if self.lora_b is None else self._local(self.lora_b), self.scale, self.quantised)
        dropped = nn.functional.dropout(hidden, self.dropout) if self.dropout and self.training else None
        output = lora_matmul(hidden, dropped, weight, None if partial else bias, *adapter)
        if self.uses_dora:
            adapted = output if partial or bias is None else output - bias
            if dropped is not None:  # as in PEFT, all that DoRA adds comes from the dropped input
                adapted = lora_matmul(dropped, None, weight, None, *adapter)
            output = torch.addcmul(output, adapted, self._growth(weight).to(output.dtype))
        if not partial:
            return output
        # The base's and the adapter's partial results are already added, so they share this one reduction.
        output = self.inputs_over.reduce_scatter(output.flatten(0, -2))
        output = output if bias is None else output + bias
        return output.view(*hidden.shape[:-2], -1, output.shape[-1])

    def _row_lengths(self, weight: Tensor) -> dict[int, tuple[Lora, Tensor]]:
        parts = weight.split(self._local_widths())
        return {
            index: (lora, dora.row_lengths(parts[index], lora.A, self._rows(lora.B), lora.scale, self.inputs_over))
            for index, lora in zip(self.adapted, cast(list[Lora], list(self.loras)), strict=True)
        }

    def _growth(self, weight: Tensor) -> Tensor:
        parts = [weight.new_zeros(width, dtype=torch.float32) for width in self._local_widths()]
        for index, (lora, lengths) in self._row_lengths(weight).items():
            parts[index] = dora.growth(self._own(cast(Tensor, lora.magnitude)), lengths)
        return torch.cat(parts)

    def _local(self, parameter: Tensor) -> Tensor:
        return self._rows(parameter) if parameter.requires_grad else local(parameter)

    def _rows(self, trained: Tensor) -> Tensor:
        # A rank's rows of a layer with sections are not one slice, so what is trained stays whole, in the file's order.
        return self._own(trained) if self.sections else trained

    def _own(self, whole: Tensor) -> Tensor:
        """Return this rank's rows of a tensor that has one for each output of a layer."""
        return torch.cat([whole[start:stop] for start, stop in self._slices(len(whole), self.outputs_over.rank)])


class _QuantisedProjection(Projection):
    """A `Projection` whose weight is a `QuantisedMatrix`."""

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Some models read a layer's weight, and do not call the layer."""
        return self._matrix().t() if self.transposed else self._matrix()


class _Part(nn.Module):
    """Stands in for one of the later layers of a `Projection`, under that layer's path."""

    def __init__(self, owner: Projection, index: int) -> None:
        super().__init__()
        self.owner = (owner,)  # in a tuple, so that it is not registered twice
        self.index = index

    def forward(self, hidden: Tensor) -> Tensor:
        return self.owner[0].output_of(self.index, hidden)


def _stacked(parts: list[Tensor]) -> nn.Parameter:
    shape = (sum(len(part) for part in parts), *parts[0].shape[1:])
    return nn.Parameter(torch.empty(shape, dtype=parts[0].dtype, device="meta"), requires_grad=False)
