"""Tokenised examples, as the data pipeline hands them to training."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ftkit.data.images.image import Image
from ftkit.data.row_values import RowValues
from ftkit.errors import UserError

IGNORED = -100
MASK_LATER = -1  # as a label: masked-LM training may hide this token and predict it


@dataclass(frozen=True)
class Example:
    """One sequence: `input_ids` and `labels`, both of shape [length], and any images among its tokens."""

    input_ids: np.ndarray
    labels: np.ndarray  # unshifted, `IGNORED` where nothing is supervised; a causal model never predicts the first
    rejected: "Example | None" = None  # of a preference pair, whose chosen side is this example itself
    images: tuple[Image, ...] = ()
    row: RowValues | None = None  # where the recipe or a scorer asks for it
    target: np.ndarray | None = None  # of a classifier: [outputs] in float32, with 1 for each label, or the number
    token_types: np.ndarray | None = None  # [length]: 1 in the second text of a pair, where the tokenizer marks it

    @property
    def columns(self) -> Mapping[str, Any]:
        """Its row's columns by name. They are kept only for a `Recipe` with `keeps_rows=True`."""
        if self.row is None:
            raise UserError("An example has its row's columns only in a Recipe with keeps_rows=True.")
        return self.row.columns

    @property
    def keys(self) -> np.ndarray:
        """What a shared prefix must agree in: the ids, with each image's checksum in the place of its tokens."""
        keys = self.input_ids.astype(np.int64, copy=bool(self.images))
        for image in self.images:
            keys[image.start : image.stop] = image.digest >> 2 | 1 << 62
        return keys

    @property
    def sides(self) -> tuple["Example", ...]:
        """The sequences that must share a micro-batch."""
        return (self,) if self.rejected is None else (self, self.rejected)


@dataclass(frozen=True, kw_only=True)
class Continued(Example):
    """An example of a long chat on its way to the store, which keeps the chat's history once for all its examples.

    The untrained tokens of `history` come before `input_ids`. Each later example's history extends an earlier one's.
    """

    history: np.ndarray

    def whole(self) -> Example:
        """Return the example with its history written out."""
        untrained = np.full(len(self.history), IGNORED, self.labels.dtype)
        return Example(np.concatenate([self.history, self.input_ids]), np.concatenate([untrained, self.labels]))


def labelled(ids: np.ndarray, supervised: np.ndarray) -> Example:
    """Return an example that trains the tokens for which `supervised` is true."""
    return Example(ids, np.where(supervised, ids, IGNORED))


class Examples(Protocol):
    """Tokenised examples in file order."""

    @property
    def lengths(self) -> np.ndarray: ...

    @property
    def fingerprint(self) -> str:
        """Equal for two sets exactly when they hold the same ids, labels and images in the same order."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Example: ...

    def origin(self, index: int) -> str:
        """Return where the example came from, such as `chats.jsonl:17`."""
