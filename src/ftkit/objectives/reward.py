"""Reward models: the Bradley-Terry loss on the scores that a one-output head gives a pair's two sides."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import logsigmoid

from ftkit.batch import Batch
from ftkit.data.example import Example
from ftkit.data.pairs import refuse_equal_answers
from ftkit.data.prepare import Data, refuse_images
from ftkit.errors import UserError
from ftkit.models.network import Outputs
from ftkit.objectives.context import Setup
from ftkit.objectives.dpo import reward_sums
from ftkit.objectives.objective import Objective


class RewardLoss(Objective):
    """The mean over a step's pairs of -log sigmoid(the chosen side's reward - the rejected side's)."""

    config_sections = ("reward",)
    metrics = ("reward_accuracy", "reward_margin")
    trains_head = True
    model_dropout = False  # the two sides would see different models, and could not share their prompt

    @classmethod
    def check_data(cls, setup: Setup, data: Data) -> None:
        if data.train_rejected is None:
            raise UserError(f'{cls.__name__} needs preference pairs. Give its recipe data="preference".')
        refuse_images(data, "a reward model takes text only")
        refuse_equal_answers(data)

    def __init__(self, context: Setup) -> None:
        self.config = context.config.reward

    def count(self, examples: Sequence[Example]) -> int:
        return len(examples)

    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        chosen, rejected = outputs.sequence_logits.view(-1, 2).unbind(1)
        losses = -logsigmoid(chosen - rejected) + self.config.center_weight * (chosen + rejected).square()
        return {"loss": losses.sum(), **reward_sums(chosen.detach(), rejected.detach())}
