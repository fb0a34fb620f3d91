"""Which stored examples make a set: held-out rows, a mix's repeats, one side of the pairs."""

import hashlib
from functools import cached_property

import numpy as np

from ftkit.data.example import Example
from ftkit.data.store import Store
from ftkit.errors import UserError

MAX_REPEATS = 1000
# They keep these draws apart from each other, and from other uses of the run's seed.
_HOLD_OUT_STREAM, _MIX_STREAM = 7001, 7002


class Selection:
    """`Examples` that are picked by index from some stores, without copying tokens."""

    def __init__(self, picks: list[tuple[Store, np.ndarray]]) -> None:
        self.picks = picks
        self._starts = np.cumsum([0, *(len(indices) for _, indices in picks)])

    def column(self, name: str) -> np.ndarray:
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
        index = range(len(self))[index]
        pick = int(np.searchsorted(self._starts, index, side="right")) - 1
        store, indices = self.picks[pick]
        return store, int(indices[index - self._starts[pick]])


def hold_out(store: Store, indices: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation indices. The turns of one chat stay on one side."""
    groups = np.cumsum(store.records["opens_group"][indices]) - 1
    count = int(groups[-1]) + 1
    if count < 2:
        raise UserError(f"dataset.val_fraction needs at least two rows, and {store.manifest.files[0]} gives one.")
    held = np.zeros(count, bool)
    wanted = min(max(round(fraction * count), 1), count - 1)
    held[np.random.default_rng([seed, _HOLD_OUT_STREAM]).permutation(count)[:wanted]] = True
    return indices[~held[groups]], indices[held[groups]]


def apply_weights(sets: list[np.ndarray], weights: list[float], seed: int) -> list[np.ndarray]:
    """The shortest epoch that has the weights' shares and leaves no example out: the other sets repeat."""
    scale = max(len(indices) / weight for indices, weight in zip(sets, weights, strict=True))
    repeated = []
    for number, (indices, weight) in enumerate(zip(sets, weights, strict=True)):
        if scale * weight > MAX_REPEATS * len(indices):
            raise UserError(
                f"dataset.mix[{number}].weight would repeat its {len(indices):,} examples more than {MAX_REPEATS:,} "
                "times an epoch. Lower it, or take less of the larger sets with a split such as train[:10%]."
            )
        passes, rest = divmod(round(scale * weight), len(indices))
        extra = np.random.default_rng([seed, _MIX_STREAM, number]).permutation(indices)[:rest]
        repeated.append(np.concatenate([np.tile(indices, passes), np.sort(extra)]))
    return repeated
