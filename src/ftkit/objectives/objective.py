"""The three things that the loop asks of an objective."""

from collections.abc import Sequence
from typing import Protocol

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
