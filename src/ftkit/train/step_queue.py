"""The training steps in order, each read and packed while the device runs the one before."""

import contextlib

from ftkit.data.batching.order import Order
from ftkit.data.example import Example, Examples
from ftkit.errors import UserError
from ftkit.train.step import PackedStep
from ftkit.train.trainer import Trainer

_Step = tuple[dict[int, Example], PackedStep]


class StepQueue:
    """Prefetches one step. A step is named by its position: the number of examples that were trained on before it."""

    def __init__(self, trainer: Trainer, examples: Examples, order: Order) -> None:
        self._trainer, self._examples, self._order = trainer, examples, order
        self._ready: dict[int, _Step] = {}

    def take(self, position: int) -> _Step:
        """Return the step's examples by their index, and this rank's micro-batches."""
        return self._ready.pop(position, None) or self._pack(position)

    def pack_ahead(self, position: int) -> None:
        """Pack a step for a later `take`, which is also left to raise a bad row's error, after the running step."""
        if self._trainer.can_pack_ahead:
            with contextlib.suppress(UserError):
                self._ready = {position: self._pack(position)}

    def epochs_at(self, position: int) -> float:
        """Return how many epochs are done at a position."""
        return position / self._order.epoch_size

    def _pack(self, position: int) -> _Step:
        examples = {index: self._examples[index] for index in self._order.take(position)}
        return examples, self._trainer.pack(examples, position // self._order.epoch_size)
