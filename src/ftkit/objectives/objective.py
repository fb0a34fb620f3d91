"""The three things that the loop asks of an objective, and two that it may offer besides."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, runtime_checkable

from torch import Tensor

from ftkit.batch import Batch
from ftkit.data.example import Example
from ftkit.models.network import Network, Outputs


class Objective(Protocol):
    def prepare(self, batch: Batch, network: Network) -> Batch:
        """Work before the forward pass, such as masking or a reference pass. Every rank calls it equally often."""

    def count(self, examples: Sequence[Example]) -> int:
        """The divisor of a whole step's sums, known on the host before any forward pass."""

    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """Sums over the micro-batch: `loss`, which is minimised, and anything else to log."""


@runtime_checkable
class OpensSteps(Protocol):
    def open_step(self, examples: Mapping[int, Example], epoch: int | None) -> Mapping[int, Example]:
        """Work on a whole step, on every rank, before it is counted and dealt. `epoch` is None in validation."""


@runtime_checkable
class Remembers(Protocol):
    """What such an objective has gathered goes into each checkpoint. It may run the network without gradients."""

    def memory(self) -> AbstractContextManager[Mapping[str, Tensor]]:
        """Any thread may enter. Inside, these tensors hold still, and the network's parameters are its own."""

    def recall(self, stored: Mapping[str, Tensor]) -> None:
        """The tensors of `memory` as a checkpoint holds them. Sharded ones have already been filled in place."""
