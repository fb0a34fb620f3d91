"""Supervised fine-tuning: the mean negative log-probability of a step's supervised tokens."""

from collections.abc import Sequence

from torch import Tensor

from ftkit.batch import Batch
from ftkit.data.example import IGNORED, Example
from ftkit.errors import UserError
from ftkit.models.network import Outputs
from ftkit.objectives.context import Setup
from ftkit.objectives.objective import Objective


def supervised_tokens(examples: Sequence[Example]) -> int:
    """Count the labels that a causal model predicts. It never predicts an example's first token."""
    return sum(int((example.labels[1:] != IGNORED).sum()) for example in examples)


class NextTokenLoss(Objective):
    """The cross-entropy of a causal language model, as a mean over a step's supervised tokens."""

    @classmethod
    def check(cls, setup: Setup) -> None:
        if setup.description.bidirectional:
            raise UserError(f"{cls.__name__} predicts the next token. For masked data, subclass ftkit.MaskedTokenLoss.")

    def count(self, examples: Sequence[Example]) -> int:
        return supervised_tokens(examples)

    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        return {"loss": -outputs.label_log_probs().sum()}
