"""How likely a model finds each example's labels."""

import math
from typing import NamedTuple

import torch

from ftkit.data.example import IGNORED, Example, Examples
from ftkit.evaluate.progress import reporting_progress
from ftkit.evaluate.trained_model import TrainedModel
from ftkit.objectives.mlm import MaskedTokenLoss
from ftkit.objectives.sft import NextTokenLoss
from ftkit.scorers.questions import Question
from ftkit.train.trainer import Trainer

# A token with more than half of the probability is the one that greedy decoding picks. The rest is for rounding.
_CERTAIN = math.log(0.6)


class Likelihood(NamedTuple):
    log_probability: float  # of all its labels
    labels: int
    uncertain: list[int]  # the places, among its labels, of those that greedy decoding might not produce

    def proves(self, question: Question, example: Example, limit: int) -> bool:
        """Return whether greedy decoding of up to `limit` tokens must give the reference, token for token."""
        start, reference = len(question.prompt), question.reference or []
        first = int((example.labels[1:start] != IGNORED).sum())  # among the example's labels
        is_fed = example.input_ids[start : start + len(reference)].tolist() == reference
        is_certain = not any(first <= label < first + len(reference) for label in self.uncertain)
        return 0 < len(reference) <= limit and is_fed and is_certain


@torch.no_grad()
def likelihoods(model: TrainedModel, examples: Examples, with_adapter: bool) -> list[Likelihood]:
    """Return a `Likelihood` for each example, on every rank."""
    config, network, found = model.settings.config, model.network(with_adapter), {}
    masked = model.adaptation.base.bidirectional
    trainer = Trainer(network, MaskedTokenLoss(config.mlm, model.tokenizer, config.seed) if masked else NextTokenLoss())
    with reporting_progress("Scoring") as progress:
        for first in range(0, len(examples), model.batch_size):
            progress(first / len(examples))
            step = {index: examples[index] for index in range(first, min(len(examples), first + model.batch_size))}
            batches = trainer.pack(step, epoch=None).batches
            values = [network(batch, lambda outputs, _: outputs.label_log_probs()) for batch in batches]
            for batch, log_probs in zip(batches, values, strict=True):
                for index, own in zip(batch.examples, log_probs.cpu().double().split(batch.label_counts), strict=False):
                    found[index] = Likelihood(float(own.sum()), len(own), (own <= _CERTAIN).nonzero()[:, 0].tolist())
    for theirs in model.world.all_gather(found if network.is_first_model_parallel_rank else {}):
        found |= theirs
    return [Likelihood(*found[index]) for index in range(len(examples))]
