"""A view of stored examples: the training set, the validation set, or one side of the pairs."""

import hashlib
from functools import cached_property

import numpy as np

from ftkit.data.example import Example
from ftkit.data.store import Store

Pick = tuple[Store, np.ndarray]  # some examples of a store, by index; of a pair, the index of its chosen side


class Selection:
    """A sequence of examples that are picked by index from some stores, without copying their tokens."""

    def __init__(self, picks: list[Pick]) -> None:
        self.picks = picks
        self._starts = np.cumsum([0, *(len(indices) for _, indices in picks)])

    def column(self, name: str) -> np.ndarray:
        """Return one field of the examples' records, such as `supervised`, with shape [examples]."""
        return np.concatenate([store.records[name][indices] for store, indices in self.picks])

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.column("length").astype(np.int64)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.column("digest").tobytes()).hexdigest()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Example:
        store, position = self._find(index)
        return store.example(position)

    def origin(self, index: int) -> str:
        store, position = self._find(index)
        return store.origin(position)

    def _find(self, index: int) -> tuple[Store, int]:
        """Return the store that holds an example, and its index there."""
        index = range(len(self))[index]
        pick = int(np.searchsorted(self._starts, index, side="right")) - 1
        store, indices = self.picks[pick]
        return store, int(indices[index - self._starts[pick]])
