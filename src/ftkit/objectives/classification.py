"""Sequence classification: the mean over a step's examples of a loss on the head's logits."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot

from ftkit.batch import Batch
from ftkit.data.example import Example
from ftkit.data.prepare import Data
from ftkit.errors import UserError
from ftkit.models.network import Outputs
from ftkit.objectives.context import RunContext, Setup
from ftkit.objectives.objective import Objective
from ftkit.runtime.device import to_device

_VALIDATED_AT_A_TIME = 1024  # examples


class ClassificationLoss(Objective):
    """transformers' loss for the kind of labels: cross-entropy, binary cross-entropy, or the squared error."""

    config_sections = ("classifier",)
    metrics = ("accuracy", "macro_f1", "pearson")
    trains_head = True

    @classmethod
    def check_data(cls, setup: Setup, data: Data) -> None:
        if data.head is None:
            raise UserError(f'{cls.__name__} needs labelled texts. Give its recipe data="labelled".')
        measured = ("pearson",) if data.head.problem_type == "regression" else ("accuracy", "macro_f1")
        if (select := setup.config.eval.select) in ClassificationLoss.metrics and select not in measured:
            raise UserError(
                f"eval.select={select} is not measured for {data.head.problem_type}. Use {', '.join(measured)} or loss."
            )

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self.problem_type: str = context.description.config.problem_type

    def count(self, examples: Sequence[Example]) -> int:
        return len(examples)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return each example's loss [examples], from logits and targets [examples, outputs]. Override it to weigh."""
        return example_losses(logits, targets, self.problem_type)

    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        logits = outputs.sequence_logits
        if batch.targets is None:  # an empty micro-batch
            return self._sums(logits, torch.zeros_like(logits))
        return self._sums(logits, to_device(batch.targets, logits.device))

    def _sums(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        sums = {"loss": self.losses(logits, targets).sum()}
        if self.problem_type == "regression":
            return sums | {"mean_absolute_error": (logits.detach() - targets).abs().sum()}
        return sums | {"accuracy": (predicted_labels(logits, self.problem_type) == targets).all(1).sum()}

    def validate(self, examples: Mapping[int, Example]) -> Mapping[str, float]:
        """Return the means of a step's sums, and the macro F1 or the correlation, which are no such means."""
        indices, parts = list(examples), []
        for first in range(0, len(indices), _VALIDATED_AT_A_TIME):
            some = {index: examples[index] for index in indices[first : first + _VALIDATED_AT_A_TIME]}
            found = self._context.infer(some, lambda outputs, _: outputs.sequence_logits)
            parts.append(torch.tensor([found[index] for index in some]))
        logits, targets = torch.cat(parts), targets_of(examples.values())
        device = self._context.network.device  # a subclass may keep its class weights there
        means = {
            name: float(each) / len(logits) for name, each in self._sums(logits.to(device), targets.to(device)).items()
        }
        if self.problem_type == "regression":
            return means | {"pearson": float(pearson(moments(logits, targets).sum(0)))}
        counts = label_counts(predicted_labels(logits, self.problem_type), targets)
        return means | {"macro_f1": float(macro_f1(counts.sum(0)))}


def targets_of(examples: Iterable[Example]) -> Tensor:
    """Return a classifier's targets [examples, outputs]."""
    return torch.from_numpy(np.array([example.target for example in examples]))


def example_losses(logits: Tensor, targets: Tensor, problem_type: str) -> Tensor:
    """Return each example's loss [examples], from logits and targets [examples, outputs]."""
    if problem_type == "single_label_classification":
        return cross_entropy(logits, targets, reduction="none")
    if problem_type == "multi_label_classification":
        return binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1)
    return (logits - targets).square().mean(1)


def predicted_labels(logits: Tensor, problem_type: str) -> Tensor:
    """Return 1 for the likeliest label, or among several for each whose probability is over a half, and else 0."""
    if problem_type == "multi_label_classification":
        return (logits > 0).float()
    return one_hot(logits.argmax(1), logits.shape[1]).float()


def label_counts(predicted: Tensor, targets: Tensor) -> Tensor:
    """Return [examples, 2, labels]: each label's true positives, and its predictions plus its occurrences."""
    return torch.stack([predicted * targets, predicted + targets], dim=1)


def macro_f1(counts: Tensor) -> Tensor:
    """Return the mean F1 over the labels that occur or are predicted, from summed `label_counts` [..., 2, labels]."""
    hits, totals = counts.double().unbind(-2)
    return (2 * hits / totals.clamp(min=1)).sum(-1) / (totals > 0).sum(-1).clamp(min=1)


def moments(predicted: Tensor, targets: Tensor) -> Tensor:
    """Return [examples, 6]: the terms whose sums give a correlation, from two columns [examples, 1]."""
    x, y = predicted.double(), targets.double()
    return torch.cat([torch.ones_like(x), x, y, x * x, y * y, x * y], dim=1)


def pearson(sums: Tensor) -> Tensor:
    """Return the correlation from summed `moments` [..., 6]. It is 0 where either side is constant."""
    _, x, y, xx, yy, xy = (sums / sums[..., :1]).unbind(-1)
    variances = (xx - x * x) * (yy - y * y)
    varies = (xx - x * x > 1e-12 * xx) & (yy - y * y > 1e-12 * yy)
    return torch.where(varies, (xy - x * y) / variances.sqrt(), 0).clamp(-1, 1)
