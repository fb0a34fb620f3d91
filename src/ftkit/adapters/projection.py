"""Frozen linear layers with their adapters. Layers that read the same input are one matrix and one matmul."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ftkit.adapters.lora import Lora
from ftkit.adapters.lora_matmul import lora_matmul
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
        ranks = self.outputs_over.size
        for rank in range(ranks):
            for name, width in zip(self.names, self.widths, strict=True):
                for start, stop in self._slices(width, rank):
                    yield Rows(f"{name}.{kind}", start, stop)

    def _slices(self, width: int, rank: int) -> Iterator[tuple[int, int]]:
        for start, stop in itertools.pairwise(itertools.accumulate(self.sections or [width], initial=0)):
            step = (stop - start) // self.outputs_over.size
            yield start + rank * step, start + (rank + 1) * step

    def _local_widths(self) -> list[int]:
        return [width // self.outputs_over.size for width in self.widths]

    def _project(self, hidden: Tensor) -> Tensor:
        weight = local(self.weight).t() if self.transposed else local(self.weight)
        bias = None if self.bias is None else local(self.bias)
        partial = self.inputs_over.size > 1
        tokens = hidden.reshape(-1, hidden.shape[-1])
        loras = cast(list[Lora], list(self.loras))
        widths = self._local_widths()
        output = lora_matmul(
            tokens,
            nn.functional.dropout(tokens, self.dropout) if loras and self.dropout and self.training else None,
            weight,
            None if partial else bias,
            [local(lora.A) for lora in loras],
            [self._local_b(lora) for lora in loras],
            [sum(widths[:index]) for index in self.adapted],
            [lora.scale for lora in loras],
        )
        if not partial:
            return output.view(*hidden.shape[:-1], output.shape[-1])
        # The base's and the adapter's partial results are already added, so they share this one reduction.
        output = self.inputs_over.sum_and_split(output)
        output = output if bias is None else output + bias
        return output.view(*hidden.shape[:-2], -1, output.shape[-1])

    def _local_b(self, lora: Lora) -> Tensor:
        if not self.sections:
            return local(lora.B)
        # A rank's rows of a packed layer are not one slice, so B stays whole and in the order of PEFT's file.
        slices = self._slices(self.widths[0], self.outputs_over.rank)
        return torch.cat([local(lora.B)[start:stop] for start, stop in slices])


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
