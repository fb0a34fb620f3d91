"""Preference optimisation: the mean over a step's pairs of a loss on their margin."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ftkit.batch import Batch
from ftkit.config.objectives import DpoConfig
from ftkit.data.example import IGNORED, Example
from ftkit.data.pairs import refuse_equal_answers
from ftkit.data.prepare import Data
from ftkit.errors import UserError
from ftkit.models.network import Network, Outputs
from ftkit.objectives.context import RunContext, Setup
from ftkit.objectives.objective import Objective
from ftkit.objectives.reference import Reference, sum_by_side
from ftkit.objectives.sft import supervised_tokens

_WITHOUT_REFERENCE = ("orpo", "simpo")
_NEARLY_CERTAIN = -1e-7  # as a log-probability. The odds of a certain answer would be infinite


class PreferenceLoss(Objective):
    """The DPO, IPO, hinge, ORPO or SimPO loss, as a mean over a step's pairs.

    The first three compare with a reference, which is the model at step 0.
    """

    config_sections = ("dpo",)
    metrics = ("reward_accuracy", "reward_margin")
    model_dropout = False  # it would part the policy from its reference at step 0

    @classmethod
    def check(cls, setup: Setup) -> None:
        """Refuse a key that the chosen loss would not read."""
        config = setup.config.dpo
        if config.label_smoothing and config.loss not in ("sigmoid", "simpo"):
            raise UserError(
                f"dpo.label_smoothing applies to dpo.loss=sigmoid or simpo, not to {config.loss}. Set it to 0."
            )
        if config.simpo_gamma != DpoConfig.simpo_gamma and config.loss != "simpo":
            raise UserError(f"dpo.simpo_gamma applies to dpo.loss=simpo, not to {config.loss}. Leave it out.")
        if config.loss == "orpo" and not config.sft_weight:
            raise UserError(
                "dpo.loss=orpo needs its supervised term, and dpo.sft_weight is 0, as in the config.yaml of a run with "
                "another loss. For ORPO's own values, set dpo.sft_weight=auto dpo.sft_on_prompt=auto dpo.beta=auto."
            )
        if config.sft_on_prompt and not config.sft_weight:
            raise UserError("dpo.sft_on_prompt applies to the term of dpo.sft_weight, which is 0. Leave it out.")

    @classmethod
    def check_data(cls, setup: Setup, data: Data) -> None:
        """Refuse data without pairs, or whose pairs give no gradient."""
        if data.train_rejected is None:
            raise UserError(f'{cls.__name__} needs preference pairs. Give its recipe data="preference".')
        if not setup.config.dpo.sft_weight:
            refuse_equal_answers(data)

    def __init__(self, context: RunContext) -> None:
        self.config = context.config.dpo
        self.reference = None if self.config.loss in _WITHOUT_REFERENCE else Reference(context)
        self._beta, self._sft_weight = float(self.config.beta), float(self.config.sft_weight)
        # Of the open step, by each pair's index in the data.
        self._reference_log_probs: Mapping[int, list[float]] = {}
        self._in_answers: Mapping[int, list[np.ndarray]] = {}  # for each side, whether each label is its answer's
        self._pairs_per_token = 0.0

    def open_step(self, examples: Mapping[int, Example], epoch: int | None) -> Mapping[int, Example]:
        """Run the reference on the step's pairs, and label the chosen side's prompt if the SFT term includes it."""
        if self.reference is not None:
            self._reference_log_probs = self.reference.log_probs(examples)
        trained = examples
        if self._sft_weight and self.config.sft_on_prompt:
            trained = {index: _with_prompt_labelled(pair) for index, pair in examples.items()}
        self._in_answers = {
            index: [
                answer.labels[1:][side.labels[1:] != IGNORED] != IGNORED
                for answer, side in zip(pair.sides, trained[index].sides, strict=True)
            ]
            for index, pair in examples.items()
        }
        # The SFT term is a mean over the step's chosen tokens, and every sum is divided by its pairs.
        self._pairs_per_token = len(examples) / max(1, supervised_tokens(list(trained.values())))
        return trained

    def prepare(self, batch: Batch, network: Network) -> Batch:
        """Add `in_answer` [labels], and the answers' `lengths` and `reference` log-probabilities, each [pairs, 2]."""
        sides = [side for index in batch.examples for side in self._in_answers[index]]
        batch = batch.with_extras(
            in_answer=torch.from_numpy(np.concatenate([np.empty(0, bool), *sides])),
            lengths=torch.tensor([max(1, int(side.sum())) for side in sides]).view(-1, 2),
        )
        if self.reference is None:
            return batch
        reference = torch.tensor([self._reference_log_probs[index] for index in batch.examples])
        return batch.with_extras(reference=reference.view(-1, 2))

    def count(self, examples: Sequence[Example]) -> int:
        return len(examples)

    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """Sum the pairs' losses and rewards. A side's log-probability is relative to the reference, or else a mean."""
        log_probs = outputs.label_log_probs()
        device = log_probs.device
        answers = sum_by_side(log_probs * batch.extra("in_answer", device), batch)
        if self.reference is None:
            gains = answers / batch.extra("lengths", device)
        else:
            gains = answers - batch.extra("reference", device)
        chosen, rejected = (self._beta * gains.detach()).unbind(1)
        sums = {"loss": self._pair_losses(gains, batch).sum(), **reward_sums(chosen, rejected)}
        if self._sft_weight:
            sums["sft_loss"] = -sum_by_side(log_probs, batch)[:, 0].sum() * self._pairs_per_token
            sums["loss"] = sums["loss"] + self._sft_weight * sums["sft_loss"]
        return sums

    def _pair_losses(self, gains: Tensor, batch: Batch) -> Tensor:
        """Return each pair's loss from `gains` [pairs, 2].

        A gain is the policy's log-probability of an answer less the reference's, or without one its mean per token.
        """
        config, beta = self.config, self._beta
        if config.loss == "ipo":  # by the token, as its authors ran it
            chosen, rejected = (gains / batch.extra("lengths", gains.device)).unbind(1)
            return (chosen - rejected - 1 / (2 * beta)).square()
        if config.loss == "orpo":
            log_odds = gains - torch.log(-torch.expm1(gains.clamp(max=_NEARLY_CERTAIN)))
            return -beta * logsigmoid(log_odds[:, 0] - log_odds[:, 1])
        margin = beta * (gains[:, 0] - gains[:, 1])
        if config.loss == "hinge":
            return torch.relu(1 - margin)
        if config.loss == "simpo":
            margin = margin - config.simpo_gamma
        return -(1 - config.label_smoothing) * logsigmoid(margin) - config.label_smoothing * logsigmoid(-margin)

    def state_dict(self) -> Mapping[str, Tensor]:
        return {} if self.reference is None else self.reference.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if self.reference is not None:
            self.reference.load_state_dict(state)


def reward_sums(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    """Return the sums that are logged of the rewards of some pairs' two sides, each [pairs]."""
    return {
        "reward_chosen": chosen.sum(),
        "reward_rejected": rejected.sum(),
        "reward_margin": (chosen - rejected).sum(),
        "reward_accuracy": (chosen > rejected).sum(),
    }


def _with_prompt_labelled(pair: Example) -> Example:
    """Label every token of the chosen side, but for those that stand for images."""
    labels = pair.input_ids.astype(np.int64)
    for image in pair.images:
        labels[image.start : image.stop] = IGNORED
    return dataclasses.replace(pair, labels=labels)
