"""Direct preference optimisation: the mean over a step's pairs of a loss on their margin."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ftkit.batch import Batch
from ftkit.config.objectives import DpoConfig
from ftkit.data.example import Example
from ftkit.errors import UserError
from ftkit.models.network import Network, Outputs
from ftkit.objectives.reference import Reference, answer_log_probs
from ftkit.objectives.sft import supervised_tokens


def check_dpo(config: DpoConfig) -> None:
    if config.label_smoothing and config.loss != "sigmoid":
        raise UserError(f"dpo.label_smoothing applies to dpo.loss=sigmoid, not to {config.loss}. Set it to 0.")


class PreferenceLoss:
    def __init__(self, config: DpoConfig, reference: Reference) -> None:
        self.config, self.reference = config, reference
        self._of_the_reference: Mapping[int, list[float]] = {}
        self._pairs_per_token = 0.0

    def open_step(self, examples: Mapping[int, Example], epoch: int | None) -> Mapping[int, Example]:
        self._of_the_reference = self.reference.log_probs(examples)
        # The SFT term is a mean over the step's chosen tokens, and every sum is divided by its pairs.
        self._pairs_per_token = len(examples) / max(1, supervised_tokens(list(examples.values())))
        return examples

    def prepare(self, batch: Batch, network: Network) -> Batch:
        reference = torch.tensor([self._of_the_reference[index] for index in batch.examples]).view(-1, 2)
        return batch.with_extras(reference=reference, lengths=torch.tensor(batch.label_counts).view(-1, 2).clamp(1))

    def count(self, examples: Sequence[Example]) -> int:
        return len(examples)

    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        policy = answer_log_probs(outputs, batch)
        gains = policy - batch.extra("reference", policy.device)
        chosen, rejected = (self.config.beta * gains.detach()).unbind(1)
        sums = {
            "loss": self._pair_losses(gains, batch).sum(),
            "reward_chosen": chosen.sum(),
            "reward_rejected": rejected.sum(),
            "reward_margin": (chosen - rejected).sum(),
            "reward_accuracy": (chosen > rejected).sum(),
        }
        if self.config.sft_weight:
            sums["sft_loss"] = -policy[:, 0].sum() * self._pairs_per_token
            sums["loss"] = sums["loss"] + self.config.sft_weight * sums["sft_loss"]
        return sums

    def _pair_losses(self, gains: Tensor, batch: Batch) -> Tensor:
        config = self.config
        if config.loss == "ipo":  # by the token, as its authors ran it
            chosen, rejected = (gains / batch.extra("lengths", gains.device)).unbind(1)
            return (chosen - rejected - 1 / (2 * config.beta)).square()
        margin = config.beta * (gains[:, 0] - gains[:, 1])
        if config.loss == "hinge":
            return torch.relu(1 - margin)
        return -(1 - config.label_smoothing) * logsigmoid(margin) - config.label_smoothing * logsigmoid(-margin)

    def memory(self) -> AbstractContextManager[Mapping[str, Tensor]]:
        return self.reference.memory()

    def recall(self, stored: Mapping[str, Tensor]) -> None:
        self.reference.recall(stored)
