"""Filling a sharded model with its base weights. Each rank reads its own slices, and none holds the whole."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from ftkit.adapters.lora import Adapter
from ftkit.adapters.nf4 import encode_box
from ftkit.adapters.projection import Projection
from ftkit.adapters.quantisation.matrix import QuantisedMatrix, Rows
from ftkit.checkpoint.stored_weights import AVERAGED_ROWS, StoredWeights
from ftkit.errors import UserError
from ftkit.models.vocabulary import VocabularyTable
from ftkit.runtime.shards import Box, fill, local, local_box

_READ_ELEMENTS = 2**20  # at a time, or one row if that is more

Ties = Mapping[str, list[str]]  # as `anatomy.tied_names` gives them, before any are parted
_NO_TIES: Ties = MappingProxyType({})


class Weights(Protocol):
    """A source of base weights, which are read a slice at a time by their names in the model."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, box: Box) -> Tensor: ...


class WeightsInMemory:
    """`Weights` from a state dict, as for the self-check's twin."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def read(self, name: str, box: Box) -> Tensor:
        return self.tensors[name][box]


@torch.no_grad()
def load_base_weights(
    model: nn.Module,
    weights: Weights,
    required_buffers: Iterable[str] = (),
    ties: Ties = _NO_TIES,
    device: torch.device | None = None,
    new: Mapping[str, Tensor] = MappingProxyType({}),
) -> None:
    """Fill this rank's part of each base parameter from `weights`, or from `new`, which has a new head's whole values.

    Any buffer that the files lack and that is not required keeps the value that the model computed. `device` does the
    quantising.
    """
    for name in required_buffers:
        _require(name, weights)
    for matrix in (module for module in model.modules() if isinstance(module, QuantisedMatrix)):
        matrix.load(partial(_read_codes, weights, matrix, device))
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    for parameter, aliases in names.items():
        path, _, kind = aliases[0].rpartition(".")
        if isinstance(module := model.get_submodule(path), Adapter | QuantisedMatrix):
            continue
        if aliases[0] in new:
            fill(parameter, new[aliases[0]])
            continue
        rows: Iterable[Rows]
        reordered = isinstance(module, Projection) and (len(module.names) > 1 or module.outputs_over.size > 1)
        if reordered and not parameter.requires_grad:
            rows = cast(Projection, module).stored_rows(kind)
        else:
            length = module.stored_size if isinstance(module, VocabularyTable) else len(parameter)
            rows = [Rows(_stored_alias(ties.get(aliases[0], aliases), weights), 0, length)]
        _read_shard(parameter, rows, weights)
    for name, buffer in model.named_buffers():
        if name in weights:
            buffer.copy_(weights.read(name, ()))


def _read_codes(
    weights: Weights, matrix: QuantisedMatrix, device: torch.device | None, name: str, box: Box, steps: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Read a part of a matrix as it is stored, if that is how it is held. Otherwise quantise it on `device`."""
    _require(name, weights)
    if isinstance(weights, StoredWeights) and weights.formats.get(name) == matrix.format:
        return weights.read_codes(name, box, steps)
    width = matrix.decoding.shape[-1] * matrix.cut.column_ranks
    return encode_box(lambda blocks: weights.read(name, blocks).to(device), width, box, steps[1])


def check_same_base(copies: Mapping[str, Tensor], weights: Weights, ties: Ties, where: str) -> None:
    """Refuse an adapter whose copies of frozen weights differ from the model's.

    PEFT would load an adapter's copies of frozen weights over the model's. Either may have been rounded.
    """
    for name, copy in copies.items():
        _require(stored := _stored_alias(ties.get(name, [name]), weights), weights)
        step = max(1, _READ_ELEMENTS // math.prod(copy.shape[1:]))
        for index, theirs in enumerate(copy.split(step)):
            ours = weights.read(stored, (slice(index * step, index * step + len(theirs)),))
            if ours.shape != theirs.shape or not torch.allclose(ours.float(), theirs.float(), rtol=2**-7, atol=1e-6):
                raise UserError(
                    f"The adapter in {where} brings its own values for the frozen {name}, which differ from the "
                    "model's. Set model.path to the model that it was trained on."
                )


def _require(name: str, weights: Weights) -> None:
    if name not in weights:
        raise UserError(f"The model's files have no {name}. They are incomplete, or not of the model in config.json.")


def _stored_alias(aliases: list[str], weights: Weights) -> str:
    """Return the name under which a weight is stored. Tied weights are stored once, under either name."""
    return next((name for name in aliases if name in weights), aliases[0])


def _read_shard(parameter: Tensor, rows: Iterable[Rows], weights: Weights) -> None:
    """Fill this rank's shard of a parameter, which is the concatenation of some stored `rows`."""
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


@torch.no_grad()
def start_trained_tokens(model: nn.Module, weights: Weights, ties: Ties = _NO_TIES) -> None:
    """Initialise the rows of trained tokens.

    A token that has a row starts from it. A new one starts from an average row, which disturbs the model least.
    """
    for path, table in model.named_modules():
        if not isinstance(table, VocabularyTable) or (table.trained is None and table.size == table.stored_size):
            continue
        name = _stored_alias(ties.get(f"{path}.weight", [f"{path}.weight"]), weights)
        average = weights.read(name, (slice(0, min(table.stored_size, AVERAGED_ROWS)),)).float().mean(0)
        if table.trained is None:
            local(table.weight)[max(0, table.stored_size - local_box(table.weight)[0].start) :] = average
            continue
        rows = [
            weights.read(name, (slice(token, token + 1),))[0].float() if token < table.size else average
            for token in table.trained.ids
        ]
        fill(table.trained.rows, torch.stack(rows))
