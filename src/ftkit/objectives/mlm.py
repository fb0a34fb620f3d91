"""Masked language modelling: the mean negative log-probability of a step's hidden tokens."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from ftkit.config.objectives import MlmConfig
from ftkit.config.schema import Config
from ftkit.data.example import IGNORED, MASK_LATER, Example
from ftkit.data.prepare import Data
from ftkit.errors import UserError
from ftkit.objectives.context import Setup
from ftkit.objectives.sft import NextTokenLoss
from ftkit.runtime.seeds import derive_seed

# As in BERT: of the predicted tokens, these shares become the mask token and a random one. The rest stay.
_MASKED, _RANDOM = 0.8, 0.1


class MaskedTokenLoss(NextTokenLoss):
    """The cross-entropy of a masked language model, as a mean over the tokens that a step hides.

    `loss` is the causal model's. The packing decides that a label is predicted from its own position.
    """

    config_sections = ("mlm",)
    opens_with_model = False

    @classmethod
    def check(cls, setup: Setup) -> None:
        if not setup.description.bidirectional:
            raise UserError(f'{cls.__name__} needs an encoder. Give its recipe data="masked".')

    @classmethod
    def check_data(cls, setup: Setup, data: Data) -> None:
        MaskedTokenLoss(setup).masked(data.train[0], epoch=0, row=0)  # it refuses a tokenizer that cannot mask

    def __init__(self, context: Setup | MlmConfig, tokenizer: Any = None, seed: int = 0) -> None:
        if isinstance(context, MlmConfig):  # from `ftkit eval`
            context = Setup(Config(mlm=context, seed=seed), context, tokenizer, cast(Any, None))
        self.probability, self.seed = context.config.mlm.mask_probability, context.config.seed
        self.mask_token = getattr(context.tokenizer, "mask_token_id", None)
        self.vocabulary = 0 if context.tokenizer is None else len(context.tokenizer)

    def open_step(self, examples: Mapping[int, Example], epoch: int | None) -> Mapping[int, Example]:
        return {row: self.masked(example, epoch, row) for row, example in examples.items()}

    def count(self, examples: Sequence[Example]) -> int:
        return sum(int((example.labels != IGNORED).sum()) for example in examples)

    def masked(self, example: Example, epoch: int | None, row: int) -> Example:
        """Hide some of an example's tokens, chosen by the seed, the epoch and the row. One with labels is kept."""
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
