"""`ftkit eval` for a model with a head: a classifier's accuracy and F1, and a reward model's accuracy on pairs."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ftkit.config.head import REWARD_HEAD, Head
from ftkit.data.batching.packing import micro_batches
from ftkit.data.example import Example, Examples
from ftkit.data.labelled import LabelledTexts, label_values, reading_for, with_targets
from ftkit.data.labels import choose_head
from ftkit.data.pairs import paired
from ftkit.data.prepare import Data, refuse_images
from ftkit.errors import UserError
from ftkit.evaluate.intervals import Estimate, ratio_estimate, score_estimate
from ftkit.evaluate.lines_file import write_lines
from ftkit.evaluate.progress import reporting_progress
from ftkit.evaluate.scored_data import ScoredData
from ftkit.evaluate.settings import Settings
from ftkit.evaluate.trained_model import TrainedModel, open_trained_model
from ftkit.kernels.attention.sdpa import without_cudnn
from ftkit.objectives.classification import (
    example_losses,
    label_counts,
    macro_f1,
    moments,
    pearson,
    predicted_labels,
    targets_of,
)
from ftkit.plan.workload import measure_workload
from ftkit.runtime import log

_RESAMPLES = 1000
_CONFUSED_PAIRS = 10


class _Scored(NamedTuple):
    """A data set's figures, and a line of `--predictions` for each example."""

    figures: dict[str, Any]
    lines: list[dict[str, Any]]


def evaluate_head(settings: Settings, head: Head, wrong: Path | None, predictions: Path | None) -> dict[str, Any]:
    """Return the figures, the same on every rank, and write the files that are named."""
    if head.problem_type is None and len(head.labels) == 1 and settings.config.recipe == "lora_reward_distributed":
        head = REWARD_HEAD  # another tool's reward model looks like a regression
    if wrong and len(head.labels) == 1 and head.problem_type in (None, "regression"):
        raise UserError("--wrong does not apply to a model that predicts a number. Use --predictions.")
    settings = dataclasses.replace(settings, config=reading_for(head, settings.config))
    with open_trained_model(settings) as model:
        keys = dataclasses.replace(settings.config.model, vocab_size=model.adaptation.adapted.sizes.vocabulary)
        settings = dataclasses.replace(settings, config=dataclasses.replace(settings.config, model=keys))
        of_pairs = head.problem_type == "reward"
        keeps_rows = not of_pairs and bool(wrong or predictions)
        scored = ScoredData(settings, model.tokenizer, masked=False, keeps_rows=keeps_rows, labelled=not of_pairs)
        data = _pairs(scored.data) if of_pairs else with_targets(scored.data, _named(head, scored))
        model.plan(measure_workload(scored.config, data, model.tokenizer))
        logits = _logits(model, data.train)
        if not logits.isfinite().all():
            raise UserError("The model's outputs are not finite. Check model.path, or try model.dtype=float32.")
        if of_pairs:
            figures, lines = _score_pairs(logits, data.train)
        elif data.head is not None and data.head.problem_type == "regression":
            figures, lines = _score_numbers(logits, cast(LabelledTexts, data.train))
        else:
            figures, lines = _score_labels(logits, cast(LabelledTexts, data.train))
        if model.world.rank == 0:
            _write(predictions, lines)
            _write(wrong, [line for line in lines if not line.get("accuracy")])
        return scored.counts() | figures


def _pairs(data: Data) -> Data:
    if data.train_rejected is None:
        raise UserError("A reward model is scored on preference pairs, with a chosen and a rejected answer each.")
    refuse_images(data, "a reward model takes text only")
    return paired(data)


def _named(head: Head, scored: ScoredData) -> Head:
    """Return the head with names for its outputs. Another tool's has none, and their order is never guessed."""
    config = scored.config.classifier
    if head.problem_type is None and len(head.labels) == 1:
        config = dataclasses.replace(config, problem_type="regression")
    named = choose_head(label_values(scored.data.train), config, head, None)
    if head.problem_type is None and len(head.labels) > 1 and not (config.labels or named.labels[0].isdecimal()):
        raise UserError(
            "The model does not name its outputs, and the data's labels are names. List them in the outputs' order, "
            "as in recipe=lora_classifier_distributed classifier.labels=[negative,positive]."
        )
    return named


@torch.no_grad()
def _logits(model: TrainedModel, examples: Examples) -> Tensor:
    """Return the head's logits [examples, sides × outputs] on every rank."""
    network = model.network()
    found: dict[int, list[float]] = {}
    dealing = (network.plan.packing, network.meshes.data_rank, network.plan.layout.data_parallel)
    with reporting_progress("Scoring") as progress, without_cudnn(network.device):
        for first in range(0, len(examples), model.batch_size):
            progress(first / len(examples))
            step = {index: examples[index] for index in range(first, min(len(examples), first + model.batch_size))}
            batches = micro_batches(step, *dealing)
            logits = torch.cat([network(batch, lambda outputs, _: outputs.sequence_logits) for batch in batches])
            rows = logits.view(-1, network.plan.packing.sides * logits.shape[1]).tolist()
            found |= dict(zip((index for batch in batches for index in batch.examples), rows, strict=True))
    for theirs in model.world.all_gather(found if network.is_first_model_parallel_rank else {}):
        found |= theirs
    return torch.tensor([found[index] for index in range(len(examples))])


def _score_labels(logits: Tensor, examples: LabelledTexts) -> _Scored:
    """Score one label or several. With several, an example is right only if all of its labels are."""
    head, kind = examples.head, examples.head.config_values()["problem_type"]
    texts, rows = [examples[index] for index in range(len(examples))], _origins(examples)
    targets, predicted = targets_of(texts), predicted_labels(logits, kind)
    right, counts = (predicted == targets).all(1).int().tolist(), label_counts(predicted, targets)
    figures: dict[str, Any] = score_estimate(right, rows).named("accuracy")
    figures |= _f1_estimate(counts).named("macro_f1")
    answers: list[Any] = [[head.labels[output] for output in own.nonzero()[:, 0]] for own in predicted]
    if head.problem_type == "multi_label":
        figures |= _f1_estimate(counts.sum(2, keepdim=True)).named("micro_f1")
        probabilities = [own[chosen > 0].tolist() for own, chosen in zip(logits.sigmoid(), predicted, strict=True)]
    else:
        answers, probabilities = [names[0] for names in answers], logits.softmax(1).amax(1).tolist()
    figures |= _mean(example_losses(logits, targets, kind), rows).named("loss")
    figures["most_confused"] = _most_confused(predicted, targets, head.labels)
    lines = [
        _line(examples, index, text, answers[index]) | {"probability": probabilities[index], "accuracy": right[index]}
        for index, text in enumerate(texts)
    ]
    return _Scored(figures, lines)


def _most_confused(predicted: Tensor, targets: Tensor, labels: Sequence[str]) -> list[dict[str, Any]]:
    """Return the commonest pairs of a label that was missed and one that was given to the same text by mistake."""
    pairs: Counter[tuple[str, str]] = Counter()
    for errors in (predicted - targets)[(predicted != targets).any(1)]:
        missed, given = ((errors == sign).nonzero()[:, 0].tolist() for sign in (-1, 1))
        pairs.update((labels[one], labels[other]) for one in missed for other in given)
    commonest = pairs.most_common(_CONFUSED_PAIRS)
    return [{"expected": expected, "answer": answer, "count": count} for (expected, answer), count in commonest]


def _score_numbers(logits: Tensor, examples: LabelledTexts) -> _Scored:
    """Score a regression. Its loss is the mean squared error."""
    texts, rows = [examples[index] for index in range(len(examples))], _origins(examples)
    targets = targets_of(texts)
    errors = (logits - targets)[:, 0]
    figures = _mean(errors.square(), rows).named("loss") | _mean(errors.abs(), rows).named("mean_absolute_error")
    figures |= _bootstrap(pearson, moments(logits, targets)).named("pearson")
    return _Scored(figures, [_line(examples, index, text, float(logits[index])) for index, text in enumerate(texts)])


def _score_pairs(rewards: Tensor, pairs: Examples) -> _Scored:
    """Score a reward model from `rewards` [pairs, 2]. A tie is wrong."""
    margins, rows = rewards[:, 0] - rewards[:, 1], _origins(pairs)
    right = (margins > 0).int().tolist()
    figures = score_estimate(right, rows).named("accuracy") | _mean(margins, rows).named("reward_margin")
    figures |= _mean(-torch.nn.functional.logsigmoid(margins), rows).named("loss")
    lines = [
        {"row": row, "reward_chosen": chosen, "reward_rejected": rejected, "accuracy": is_right}
        for row, (chosen, rejected), is_right in zip(rows, rewards.tolist(), right, strict=True)
    ]
    return _Scored(figures, lines)


def _origins(examples: Examples) -> list[str]:
    return [examples.origin(index) for index in range(len(examples))]


def _line(examples: LabelledTexts, index: int, example: Example, answer: Any) -> dict[str, Any]:
    text = example.row and example.row.text
    return {"row": examples.origin(index), "prompt": text, "expected": examples.shown(index), "answer": answer}


def _mean(values: Tensor, rows: Sequence[str]) -> Estimate:
    return ratio_estimate(values.tolist(), [1] * len(rows), rows)


def _f1_estimate(counts: Tensor) -> Estimate:
    """Estimate the macro F1 from `label_counts`. At 0 and 1 no resampling differs, so Wilson gives the interval."""
    estimate = _bootstrap(macro_f1, counts)
    return score_estimate([estimate.mean] * len(counts), range(len(counts))) if estimate.mean in (0, 1) else estimate


def _bootstrap(statistic: Callable[[Tensor], Tensor], terms: Tensor) -> Estimate:
    """Estimate `statistic(terms.sum(0))`, with the interval of its values on rows that are drawn with replacement."""
    value, rows = float(statistic(terms.sum(0))), len(terms)
    if rows < 2:
        return Estimate(value)
    distinct, counts = terms.flatten(1).double().unique(dim=0, return_counts=True)  # labels give few distinct rows
    drawn = np.random.default_rng(0)
    sums = [
        torch.from_numpy(drawn.multinomial(rows, counts.numpy() / rows)).double() @ distinct for _ in range(_RESAMPLES)
    ]
    low, high = statistic(torch.stack(sums).view(-1, *terms.shape[1:])).quantile(torch.tensor([0.025, 0.975]).double())
    return Estimate(value, min(value, float(low)), max(value, float(high)))


def _write(file: Path | None, lines: list[dict[str, Any]]) -> None:
    if file is None:
        return
    try:
        write_lines(file, lines)
        log.info(f"{len(lines):,} predictions are in {file}")
    except UserError as error:  # the figures took long, and are still good
        log.warn(str(error))
