"""DPO's reference model: the network with the adapter that it had at step 0, and its log-probability of each pair."""

import threading
from collections.abc import Mapping

import numpy as np
import torch
import xxhash
from torch import Tensor

from ftkit.batch import Batch
from ftkit.data.example import Example
from ftkit.models.network import Outputs
from ftkit.objectives.context import RunContext

_PAIRS, _LOG_PROBS, _BITS = "pairs", "log_probs", "bits"


def answer_log_probs(outputs: Outputs, batch: Batch) -> Tensor:
    """Return the log-probabilities of each pair's chosen and rejected answer, as [pairs, 2]."""
    return sum_by_side(outputs.label_log_probs(), batch)


def sum_by_side(values: Tensor, batch: Batch) -> Tensor:
    """Add up `values` [labels] over each side of each pair, to [pairs, 2]."""
    # The empty last piece keeps a micro-batch without pairs joined to the backward pass.
    pieces = values.split([*batch.label_counts, 0])
    return torch.stack([piece.sum() for piece in pieces])[:-1].view(-1, 2)


class Reference:
    """The model as it is when this is built. It shares the base weights, and holds its own copy of the adapter."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._adapter = context.network.trainable.copy_values()
        self._known: dict[int, list[float]] = {}  # by a pair's content, whichever data set or rank it turns up in
        self._bits = torch.finfo(context.network.dtype).bits
        self._lock = threading.Lock()  # after a signal, another thread saves `_known`

    def log_probs(self, pairs: Mapping[int, Example]) -> dict[int, list[float]]:
        """Return the log-probabilities of each pair's two answers. Only pairs that are new go through the model."""
        keys = {index: _checksum(pair) for index, pair in pairs.items()}
        if new := {index: pair for index, pair in pairs.items() if keys[index] not in self._known}:
            found = self._run(new)
            with self._lock:
                self._known |= {keys[index]: values for index, values in found.items()}
        return {index: self._known[key] for index, key in keys.items()}

    def _run(self, pairs: Mapping[int, Example]) -> dict[int, list[float]]:
        with self._context.network.trainable.using(self._adapter):
            return self._context.infer(pairs, answer_log_probs)

    def state_dict(self) -> Mapping[str, Tensor]:
        """Return the reference's adapter, and the log-probabilities that have been computed so far."""
        with self._lock:
            table = {_PAIRS: torch.tensor(list(self._known)), _LOG_PROBS: torch.tensor(list(self._known.values()))}
        table[_BITS] = torch.tensor([self._bits])
        return self._adapter.named | (table if len(table[_PAIRS]) else {})

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Take back the stored log-probabilities, unless they are of another dtype, whose rounding shifts a margin."""
        if _BITS in state and int(state[_BITS]) == self._bits:
            self._known = dict(zip(state[_PAIRS].tolist(), state[_LOG_PROBS].tolist(), strict=True))


def _checksum(pair: Example) -> int:
    parts = [part for side in pair.sides for part in ([len(side.input_ids)], side.keys, side.labels)]
    return xxhash.xxh3_64_intdigest(np.concatenate(parts, dtype="<i8").tobytes()) >> 1
