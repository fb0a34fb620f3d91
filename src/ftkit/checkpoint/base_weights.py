"""Filling a sharded model with its base weights. Each rank reads its own slices, and none holds the whole."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Protocol

import torch
from torch import Tensor, nn

from ftkit.adapters.projection import Projection, Rows
from ftkit.errors import UserError
from ftkit.models.vocabulary import VocabularyTable
from ftkit.runtime.shards import Box, fill, local, local_box

_READ_ELEMENTS = 2**20  # at a time, or one row if that is more
_AVERAGED_ROWS = 4096


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, box: Box) -> Tensor: ...


class WeightsInMemory:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def read(self, name: str, box: Box) -> Tensor:
        return self.tensors[name][box]


@torch.no_grad()
def load_base_weights(model: nn.Module, weights: Weights, required_buffers: Iterable[str] = ()) -> None:
    """Any other buffer that the files lack keeps the value that the model computed."""
    for name in required_buffers:
        _require(name, weights)
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad:
            names[parameter].append(name)
    for parameter, aliases in names.items():
        path, _, kind = aliases[0].rpartition(".")
        module = model.get_submodule(path)
        rows: Iterable[Rows]
        if isinstance(module, Projection) and (len(module.names) > 1 or module.outputs_over.size > 1):
            rows = module.stored_rows(kind)
        else:
            length = module.size if isinstance(module, VocabularyTable) else len(parameter)
            rows = [Rows(_stored_alias(aliases, weights), 0, length)]
        _read_shard(parameter, rows, weights)
    for name, buffer in model.named_buffers():
        if name in weights:
            buffer.copy_(weights.read(name, ()))


def _require(name: str, weights: Weights) -> None:
    if name not in weights:
        raise UserError(f"The model's files have no {name}. They are incomplete, or not of the model in config.json.")


def _stored_alias(aliases: list[str], weights: Weights) -> str:
    """Tied weights are stored once, under either name."""
    stored = [name for name in aliases if name in weights] or aliases[:1]
    first_row = (slice(0, 1),)
    for other in stored[1:]:
        if not torch.equal(weights.read(stored[0], first_row), weights.read(other, first_row)):
            raise UserError(
                f"The model's config.json ties {stored[0]} to {other}, but its files hold different values for them. "
                'Set "tie_word_embeddings": false there.'
            )
    return stored[0]


def _read_shard(parameter: Tensor, rows: Iterable[Rows], weights: Weights) -> None:
    shard, (own, *others) = local(parameter), local_box(parameter)
    step = max(1, _READ_ELEMENTS // math.prod(parameter.shape[1:]))
    offset = 0  # of the next run, in the whole parameter
    for name, start, stop in rows:
        _require(name, weights)
        first, last = max(own.start, offset), min(own.stop, offset + stop - start)
        for row in range(first, last, step):
            end = min(last, row + step)
            source = slice(start + row - offset, start + end - offset)
            shard[row - own.start : end - own.start] = weights.read(name, (source, *others))
        offset += stop - start
    shard[max(0, offset - own.start) :] = 0  # the padding of a vocabulary


def start_trained_tokens(model: nn.Module, weights: Weights) -> None:
    """A token that has a row starts from it. A new one starts from an average row, which disturbs the model least."""
    tables = [
        (name, each) for name, each in model.named_modules() if isinstance(each, VocabularyTable) and each.trained
    ]
    for _, table in tables:
        assert table.trained is not None
        aliases = [f"{path}.weight" for path, other in tables if other.trained is table.trained]
        name = _stored_alias(aliases, weights)
        average = weights.read(name, (slice(0, min(table.size, _AVERAGED_ROWS)),)).float().mean(0)
        rows = [
            weights.read(name, (slice(token, token + 1),))[0].float() if token < table.size else average
            for token in table.trained.ids
        ]
        fill(table.trained.rows, torch.stack(rows))
