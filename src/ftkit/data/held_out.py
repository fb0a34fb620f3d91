"""Keeping validation data apart from training data."""

import numpy as np

from ftkit.data.selection import Pick
from ftkit.data.store import Store
from ftkit.errors import UserError

_HOLD_OUT_STREAM = 7001  # keeps this draw apart from other uses of the run's seed


def hold_out(picks: list[Pick], fraction: float, seed: int, by_row: bool) -> tuple[list[Pick], list[Pick]]:
    """Split each data set into training and validation examples.

    Rows with the same prompt, and the windows of one document, stay on one side, also across the data sets of a mix.
    With `by_row`, only the examples of one row do.
    """
    train, validation = [], []
    trained_keys = held_keys = np.empty(0, np.uint64)
    for store, indices in picks:
        rows = np.cumsum(store.records["opens_group"][indices]) - 1
        keys = np.arange(rows[-1] + 1, dtype=np.uint64) if by_row else _row_keys(store)
        if (keys == keys[0]).all():
            raise UserError(
                f"dataset.val_fraction needs at least two rows that differ, and {store.manifest.files[0]} gives one."
            )
        held = _draw(keys, np.isin(keys, held_keys), np.isin(keys, trained_keys), fraction, seed)
        if held.all():
            raise UserError(
                f"dataset.val_fraction holds out every prompt of {store.manifest.files[0]} from an earlier data set of "
                "the mix. Put the smaller set first."
            )
        if not by_row:
            held_keys, trained_keys = np.append(held_keys, keys[held]), np.append(trained_keys, keys[~held])
        train.append((store, indices[~held[rows]]))
        validation.append((store, indices[held[rows]]))
    return train, validation


def _row_keys(store: Store) -> np.ndarray:
    """Return a hash of each row's prompt or document, or of its content where those are all the same."""
    starts = np.flatnonzero(store.records["opens_group"])
    prompts = store.records["prompt"][starts]
    return prompts if (prompts != prompts[0]).any() else np.add.reduceat(store.records["digest"], starts)


def _draw(keys: np.ndarray, held: np.ndarray, trained: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return whether each row is held out: whole groups of equal `keys`, as near `fraction` of the rows as they allow.

    `held` and `trained` mark the rows whose side is already settled.
    """
    _, first_rows, groups, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    in_file_order = np.argsort(first_rows)
    shuffled = in_file_order[np.random.default_rng([seed, _HOLD_OUT_STREAM]).permutation(len(sizes))]
    free = shuffled[~(held | trained)[first_rows[shuffled]]]
    chosen = np.zeros(len(sizes), bool)
    wanted, count = min(max(round(fraction * len(keys)), 1), len(keys) - 1), int(held.sum())
    for group, size in zip(free.tolist(), sizes[free].tolist(), strict=True):
        if count >= wanted:
            break
        if size < 2 * (wanted - count) and count + size < len(keys):  # it brings the count closer
            chosen[group], count = True, count + size
    if not count and len(free):
        chosen[free[sizes[free].argmin()]] = True
    return held | chosen[groups]


def is_also_trained(validation: list[Pick], train: list[Pick], sides: int) -> list[np.ndarray]:
    """Return, for each validation example, whether the training set has the same tokens, labels and images."""
    trained = np.sort(np.concatenate([_contents(pick, sides) for pick in train]))
    contents = [_contents(pick, sides) for pick in validation]
    return [trained[np.searchsorted(trained, own) % len(trained)] == own for own in contents]


def _contents(pick: Pick, sides: int) -> np.ndarray:
    """Return a hash of each example, or of both sides of each pair."""
    store, indices = pick
    digests = store.records["digest"]
    return digests[indices] if sides == 1 else digests[indices] + np.uint64(3) * digests[indices + 1]
