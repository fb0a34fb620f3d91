"""Linear layers with their adapters. Layers that read the same input are one matrix and one matmul."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ftkit.adapters import dora
from ftkit.adapters.lora import Lora
from ftkit.adapters.lora_matmul import lora_matmul
from ftkit.adapters.nf4 import BLOCK
from ftkit.adapters.packed import PackedMatrix
from ftkit.runtime.collectives import Group
from ftkit.runtime.shards import local


class Rows(NamedTuple):
    """Some rows of a tensor in the model's files."""

    tensor: str
    start: int
    stop: int


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D)


def linear_shape(module: Any) -> tuple[int, int]:
    """Outputs and inputs."""
    rows, columns = module.weight.shape
    return (rows, columns) if isinstance(module, nn.Linear) else (columns, rows)


class Projection(nn.Module):
    """Stands in for the first of `layers`; `part(i)` stands in for each of the others."""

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
        self.dropout = dropout
        self.uses_dora = any(lora.magnitude is not None for lora in loras.values())
        self.packed: PackedMatrix | None = None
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
        """The first part to be called computes them all, and the others collect theirs."""
        if len(self.widths) == 1:
            return self._project(hidden)
        if index not in self._waiting or self._waiting[index][0] is not hidden:
            outputs = self._project(hidden).split(self._local_widths(), dim=-1)
            self._waiting = {part: (hidden, output) for part, output in enumerate(outputs)}
        return self._waiting.pop(index)[1]

    def stored_rows(self, kind: str) -> Iterator[Rows]:
        """Where the rows of `weight` or `bias` come from. Each rank's rows of all the parts lie together."""
        for rank in range(self.outputs_over.size):
            yield from self._rows_of(rank, kind)

    def own_rows(self) -> list[Rows]:
        """Where the rows of this TP rank's `weight` come from."""
        return self._rows_of(self.outputs_over.rank, "weight")

    def stored_shape(self, tensor: str) -> tuple[int, int]:
        outputs = self.widths[self.names.index(tensor.rpartition(".")[0])]
        return (self.in_features, outputs) if self.transposed else (outputs, self.in_features)

    def pack(self) -> None:
        """After placement: hold the weight in four bits. The values under one scale must share a stored block."""
        width = self.weight.shape[1]
        edges = [width // self.inputs_over.size] if self.inputs_over.size > 1 else []
        for runs in (self._rows_of(rank, "weight") for rank in range(self.outputs_over.size)):
            edges += [run.start * width for run in runs] + [run.stop * width for run in runs[:-1]]
        self.packed = PackedMatrix(self.weight, self.transposed, math.gcd(BLOCK, *edges))
        del self.weight
        self.__class__ = _PackedProjection

    def start_magnitudes(self) -> None:
        """While the weight is gathered."""
        for index, (lora, lengths) in self._row_lengths(self._matrix()).items():
            whole = lengths.new_zeros(self.widths[index])
            whole[self._own(torch.arange(len(whole), device=whole.device))] = lengths
            local(cast(Tensor, lora.magnitude)).copy_(self.outputs_over.sum(whole))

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
        """This rank's [outputs, inputs]."""
        if self.packed is not None:
            return self.packed.values()
        return local(self.weight).t() if self.transposed else self._local(self.weight)

    def _project(self, hidden: Tensor) -> Tensor:
        weight = self._matrix()
        bias = None if self.bias is None else self._local(self.bias)
        partial = self.inputs_over.size > 1
        tokens = hidden.reshape(-1, hidden.shape[-1])
        loras = cast(list[Lora], list(self.loras))
        widths = self._local_widths()
        adapters = (
            [local(lora.A) for lora in loras],
            [self._local(lora.B) for lora in loras],
            [sum(widths[:index]) for index in self.adapted],
            [lora.scale for lora in loras],
        )
        dropped = nn.functional.dropout(tokens, self.dropout) if loras and self.dropout and self.training else None
        output = lora_matmul(tokens, dropped, weight, None if partial else bias, *adapters, self.packed)
        if self.uses_dora:
            adapted = output if partial or bias is None else output - bias
            if dropped is not None:  # as in PEFT, all that DoRA adds comes from the dropped input
                adapted = lora_matmul(dropped, None, weight, None, *adapters, self.packed)
            output = torch.addcmul(output, adapted, self._growth(weight).to(output.dtype))
        if not partial:
            return output.view(*hidden.shape[:-1], output.shape[-1])
        # The base's and the adapter's partial results are already added, so they share this one reduction.
        output = self.inputs_over.sum_and_split(output)
        output = output if bias is None else output + bias
        return output.view(*hidden.shape[:-2], -1, output.shape[-1])

    def _row_lengths(self, weight: Tensor) -> dict[int, tuple[Lora, Tensor]]:
        parts = weight.split(self._local_widths())
        return {
            index: (
                lora,
                dora.row_lengths(parts[index], local(lora.A), self._local(lora.B), lora.scale, self.inputs_over),
            )
            for index, lora in zip(self.adapted, cast(list[Lora], list(self.loras)), strict=True)
        }

    def _growth(self, weight: Tensor) -> Tensor:
        parts = [weight.new_zeros(width, dtype=torch.float32) for width in self._local_widths()]
        for index, (lora, lengths) in self._row_lengths(weight).items():
            parts[index] = dora.growth(self._own(dora.on_device(lora.magnitude, lengths.device)), lengths)
        return torch.cat(parts)

    def _local(self, parameter: Tensor) -> Tensor:
        # A rank's rows of a layer with sections are not one slice, so what is trained stays whole, in the file's order.
        return self._own(local(parameter)) if self.sections and parameter.requires_grad else local(parameter)

    def _own(self, whole: Tensor) -> Tensor:
        """This rank's rows, of a tensor with one for each output of a part."""
        return torch.cat([whole[start:stop] for start, stop in self._slices(len(whole), self.outputs_over.rank)])


class _PackedProjection(Projection):
    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Some models read a layer's weight, and do not call the layer."""
        return self._matrix().t() if self.transposed else self._matrix()


class _Part(nn.Module):
    def __init__(self, owner: Projection, index: int) -> None:
        super().__init__()
        self.owner = (owner,)  # in a tuple, so that it is not registered twice
        self.index = index

    def forward(self, hidden: Tensor) -> Tensor:
        return self.owner[0].output_of(self.index, hidden)


def _stacked(parts: list[Tensor]) -> nn.Parameter:
    shape = (sum(len(part) for part in parts), *parts[0].shape[1:])
    return nn.Parameter(torch.empty(shape, dtype=parts[0].dtype, device="meta"), requires_grad=False)
