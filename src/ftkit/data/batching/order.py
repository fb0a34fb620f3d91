"""The sampler: which examples each step takes, as a pure function of the seed and of how many were taken before."""

import functools
from dataclasses import dataclass

import numpy as np

from ftkit.runtime.seeds import derive_seed


@dataclass(frozen=True)
class Order:
    """The order of `size` examples over all epochs, cut into steps of `batch_size`."""

    size: int
    batch_size: int
    shuffle: bool = False
    seed: int = 0
    drop_last: bool = False
    most_steps: int | None = None  # in one epoch

    @property
    def epoch_size(self) -> int:
        """The number of examples that an epoch takes."""
        whole = self.size - self.size % self.batch_size
        size = whole if self.drop_last and whole else self.size
        return size if self.most_steps is None else min(size, self.most_steps * self.batch_size)

    def take(self, position: int) -> list[int]:
        """Return the indices of the step that starts at `position`, counted over all epochs. No step spans two."""
        epoch, first = divmod(position, self.epoch_size)
        indices = _permutation(self.size, self.seed, epoch) if self.shuffle else range(self.size)
        return [int(index) for index in indices[first : min(first + self.batch_size, self.epoch_size)]]

    def steps_to_finish(self, epochs: int, position: int = 0) -> int:
        """Return the number of steps from `position` to the end of `epochs` epochs."""
        size = self.epoch_size
        epoch, first = divmod(position, size)
        if epoch >= epochs:
            return 0
        return -((first - size) // self.batch_size) + (epochs - epoch - 1) * -(-size // self.batch_size)


@functools.lru_cache(maxsize=2)
def _permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy promises a stable stream for bit generators only, and a resumed run needs the same order.
    return np.argsort(np.random.PCG64(derive_seed(seed, "order", epoch)).random_raw(size), kind="stable")
