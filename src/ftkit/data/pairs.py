"""Preference pairs as single examples, so that no step, rank or micro-batch parts them."""

import dataclasses
import hashlib
from functools import cached_property

import numpy as np

from ftkit.data import remarks
from ftkit.data.example import Example
from ftkit.data.prepare import Data
from ftkit.data.selection import Selection
from ftkit.errors import UserError


class Pairs(Selection):
    """The chosen sides as examples, each with its rejected side attached. A pair's length is the sum of both."""

    def __init__(self, chosen: Selection, rejected: Selection) -> None:
        super().__init__(chosen.picks)
        self._chosen, self._rejected = chosen, rejected

    @cached_property
    def lengths(self) -> np.ndarray:
        return self._chosen.lengths + self._rejected.lengths

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256((self._chosen.fingerprint + self._rejected.fingerprint).encode()).hexdigest()

    def __getitem__(self, index: int) -> Example:
        return dataclasses.replace(self._chosen[index], rejected=self._rejected[index])


def paired(data: Data) -> Data:
    """Return the result of `prepare_data(..., pairs=True)` with `Pairs` for training and for validation."""
    assert data.train_rejected is not None
    validation = None
    if data.validation is not None and data.validation_rejected is not None:
        validation = Pairs(data.validation, data.validation_rejected)
    return dataclasses.replace(data, train=Pairs(data.train, data.train_rejected), validation=validation)


def refuse_equal_answers(data: Data) -> None:
    """Refuse data in which no training pair has a preference to learn."""
    stores = [store for store, _ in data.train.picks]
    if all(2 * store.manifest.tally.count(remarks.SAME_ANSWERS) == len(store.records) for store in stores):
        raise UserError(
            "There is nothing to train on: in every pair, the chosen and the rejected answer are equal as far as "
            "dataset.max_seq_len keeps them. Raise it, or check dataset.columns."
        )
