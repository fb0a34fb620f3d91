"""The root module once it is placed on the ranks."""

from collections.abc import Callable
from typing import TypeVar

from ftkit.batch import Batch
from ftkit.models.context import Cache
from ftkit.models.network import Network, Outputs
from ftkit.parallel.mesh import Meshes
from ftkit.parallel.trainable import Trainable
from ftkit.plan.plan import Plan

T = TypeVar("T")


class ParallelNetwork(Network):
    """A `Network` with the plan and the meshes that it was built for, and its trainable state."""

    plan: Plan
    meshes: Meshes
    trainable: Trainable

    def forward(self, batch: Batch, read: Callable[[Outputs, Batch], T], cache: Cache | None = None) -> T:
        """Bring the adapters' compute copies up to date, and run `Network.forward`."""
        self.trainable.refresh()
        return super().forward(batch, read, cache)
