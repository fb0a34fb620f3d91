"""Masked language modelling: the mean negative log-probability of a step's hidden tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ftkit.config.objectives import MlmConfig
from ftkit.data.example import IGNORED, MASK_LATER, Example
from ftkit.errors import UserError
from ftkit.objectives.sft import NextTokenLoss
from ftkit.runtime.seeds import derive_seed

# As in BERT: of the predicted tokens, these shares become the mask token and a random one. The rest stay.
_MASKED, _RANDOM = 0.8, 0.1


class MaskedTokenLoss(NextTokenLoss):
    """The loss is the same sum over the labels. Which token's output predicts a label is the packing's matter."""

    def __init__(self, config: MlmConfig, tokenizer: Any, seed: int) -> None:
        self.probability, self.seed = config.mask_probability, seed
        self.mask_token = getattr(tokenizer, "mask_token_id", None)
        self.vocabulary = 0 if tokenizer is None else len(tokenizer)

    def open_step(self, examples: Mapping[int, Example], epoch: int | None) -> Mapping[int, Example]:
        return {row: self.masked(example, epoch, row) for row, example in examples.items()}

    def count(self, examples: Sequence[Example]) -> int:
        return sum(int((example.labels != IGNORED).sum()) for example in examples)

    def masked(self, example: Example, epoch: int | None, row: int) -> Example:
        """A row that brings its own labels stays as it is."""
        if not len(maskable := np.flatnonzero(example.labels == MASK_LATER)):
            return example
        if self.mask_token is None:
            raise UserError(
                "The data has rows without labels, and the model has no tokenizer with a mask token to hide some of "
                "their tokens with. Put its tokenizer in model.path, or give each row its own labels."
            )
        # NumPy promises a stable stream for bit generators only, and a resumed run needs the same masks.
        bits = np.random.PCG64(derive_seed(self.seed, "mask", "validation" if epoch is None else epoch, row))
        order, fate, substitute = (bits.random_raw(3 * len(maskable)) >> 11).reshape(3, -1) / 2**53
        # Rounding at random keeps the share exact on average, also for short rows.
        count = max(1, int(self.probability * len(maskable) + (bits.random_raw() >> 11) / 2**53))
        chosen, fate = maskable[order.argsort(kind="stable")[:count]], fate[:count]
        ids, labels = example.input_ids.astype(np.int64), np.full(len(example.labels), IGNORED)
        labels[chosen] = ids[chosen]
        random = np.where(fate < _MASKED + _RANDOM, (substitute[:count] * self.vocabulary).astype(int), ids[chosen])
        ids[chosen] = np.where(fate < _MASKED, self.mask_token, random)
        return Example(ids, labels)
