"""Supervised fine-tuning: the mean negative log-probability of a step's supervised tokens."""

from collections.abc import Sequence

from torch import Tensor

from ftkit.batch import Batch
from ftkit.data.example import IGNORED, Example
from ftkit.models.network import Network, Outputs


def supervised_tokens(examples: Sequence[Example]) -> int:
    return sum(int((example.labels[1:] != IGNORED).sum()) for example in examples)


class NextTokenLoss:
    def prepare(self, batch: Batch, network: Network) -> Batch:
        return batch

    def count(self, examples: Sequence[Example]) -> int:
        return supervised_tokens(examples)

    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        return {"loss": -outputs.label_log_probs().sum()}
