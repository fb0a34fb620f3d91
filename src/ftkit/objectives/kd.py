"""Distillation: the forward KL divergence from a frozen teacher, mixed with the loss on the labels."""

import dataclasses
import random
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ftkit.batch import Batch
from ftkit.config.objectives import KdConfig
from ftkit.data.example import IGNORED, Example
from ftkit.data.prepare import Data, refuse_images
from ftkit.errors import UserError
from ftkit.kernels.log_sum_exp import ACCELERATOR_LOGITS
from ftkit.models.network import Labelled, Network, Outputs
from ftkit.objectives.context import FrozenModel, RunContext, Setup
from ftkit.objectives.rollouts import AnswerSampler, answered, with_generation
from ftkit.objectives.sft import NextTokenLoss
from ftkit.plan.workload import Workload
from ftkit.runtime.device import acts_as_cpu
from ftkit.runtime.seeds import derive_seed

# Logits of one model that are held at a time. A chunk of fewer positions would leave a CPU waiting for the head's rows.
_CPU_LOGITS, _ACCELERATOR_LOGITS = 2**23, ACCELERATOR_LOGITS // 4
_SAMPLED = 2**31 - 1  # the label of a token that the student sampled, which is no token's id
_CHECKED_EXAMPLES = 1000
_EXCLUDED = -1e30  # as a logit; -inf would give NaN on a TP rank that holds only padding


class DistillationLoss(NextTokenLoss):
    """A mix of the next-token loss and the KL divergence from a teacher, as a mean over the supervised tokens.

    Neither model's full logits are ever held: both are made from the hidden states, a chunk of positions at a time.
    """

    config_sections = ("kd",)

    @classmethod
    def frozen_models(cls, setup: Setup) -> Sequence[FrozenModel]:
        """Declare the teacher."""
        config = setup.config.kd
        if config.teacher is None:
            raise UserError("kd.teacher is not set. Name the folder or hub id of the model to learn from.")
        if config.max_new_tokens != KdConfig.max_new_tokens and not config.on_policy:
            raise UserError("kd.max_new_tokens applies to the student's own answers, and kd.on_policy is 0.")
        return [FrozenModel("teacher", config.teacher, config.teacher_revision, key="kd.teacher")]

    @classmethod
    def check_data(cls, setup: Setup, data: Data) -> None:
        """Refuse images, and for on-policy distillation, examples without a prompt."""
        refuse_images(data, "distillation takes text only")
        some = range(0, len(data.train), 1 + len(data.train) // _CHECKED_EXAMPLES)
        for index in (each for each in some if setup.config.kd.on_policy and _prompt_of(data.train[each]) is None):
            raise UserError(
                f"kd.on_policy needs prompts to answer, and {data.train.origin(index)} is trained from its start."
            )

    @classmethod
    def workload(cls, setup: Setup, work: Workload) -> Workload:
        """Add the KV cache of the student's own answers to the plan."""
        config = setup.config.kd
        if not config.on_policy:
            return work
        return with_generation(setup, work, setup.config.train.global_batch_size, config.max_new_tokens)

    def __init__(self, context: RunContext) -> None:
        teacher, vocabulary = context.frozen["teacher"]
        self.config, self.teacher, self._vocabulary = context.config.kd, teacher, vocabulary
        held = _CPU_LOGITS if acts_as_cpu(teacher.device) else _ACCELERATOR_LOGITS
        self._chunk = max(1, held * teacher.tp.size // vocabulary)
        self._teacher_logits: Callable[[Tensor], tuple[Tensor, Tensor]]
        self._seed, self._progress = context.config.seed, context.progress
        self._sampler = AnswerSampler(context, self.config.max_new_tokens) if self.config.on_policy else None
        self.opens_with_model = self._sampler is not None

    def open_step(self, examples: Mapping[int, Example], epoch: int | None) -> Mapping[int, Example]:
        """Put an answer that the student samples in the place of the last answer of some examples."""
        if self._sampler is None or epoch is None:
            return examples
        draws = {
            index: random.Random(derive_seed(self._seed, "on policy", self._progress.step, index)) for index in examples
        }
        chosen = (index for index, draw in draws.items() if draw.random() < self.config.on_policy)
        prompts = {index: prompt for index in chosen if (prompt := _prompt_of(examples[index])) is not None}
        own = dict(examples)
        for (index, prompt), completion in zip(prompts.items(), self._sampler.sample(prompts, 1, 1.0), strict=True):
            example = answered(prompt, completion.tokens)
            own[index] = dataclasses.replace(example, labels=np.where(example.labels == IGNORED, IGNORED, _SAMPLED))
        return own

    @torch.no_grad()
    def prepare(self, batch: Batch, network: Network) -> Batch:
        """Run the teacher, and add its hidden states at the labelled positions."""
        states, _, self._teacher_logits = self.teacher(batch, _labelled)
        return batch.with_extras(teacher=states)

    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """Sum the cross-entropy and the KL divergence from the teacher, a chunk of positions at a time."""
        states, labels, logits = _labelled(outputs, batch)
        chunks = zip(*(each.split(self._chunk) for each in (states, batch.extras["teacher"], labels)), strict=True)
        job = (self._shares, logits, self._teacher_logits)
        shares = torch.cat([checkpoint(*job, *chunk, use_reentrant=False) for chunk in chunks], dim=1)
        # Five numbers a position are all that the TP ranks need from each other.
        total, own, student, teacher, gap = self.teacher.tp.all_gather(shares[None]).unbind(1)
        divergence = (teacher.softmax(0) * gap).sum(0) - teacher.logsumexp(0) + student.logsumexp(0)
        divergence = self.config.temperature**2 * divergence
        # The student's own tokens are nothing to imitate, so there the teacher's term has all the weight.
        is_sampled, ratio = labels == _SAMPLED, self.config.ratio
        imitation = (total.logsumexp(0) - own.sum(0)).masked_fill(is_sampled, 0).sum()
        sft, kd, on_policy = self.teacher.cp.all_reduce(
            torch.stack([imitation, divergence.sum(), (divergence * is_sampled).sum()])
        )
        return {"loss": (1 - ratio) * (sft + on_policy) + ratio * kd, "sft_loss": sft, "kd_loss": kd}

    def _shares(
        self,
        student_logits: Callable[[Tensor], tuple[Tensor, Tensor]],
        teacher_logits: Callable[[Tensor], tuple[Tensor, Tensor]],
        states: Tensor,
        teacher_states: Tensor,
        labels: Tensor,
    ) -> Tensor:
        """Reduce a chunk's logits over this TP rank's slice of the vocabulary, to [5, positions].

        The rows are the student's log-sum-exp, its logit of the label, both models' log-sum-exps at the temperature,
        and the teacher's expectation of the difference of their logits.
        """
        logits, tokens = student_logits(states)
        own = logits.masked_fill(tokens != labels[:, None], 0).sum(1)
        student, teacher = (
            (each / self.config.temperature).masked_fill_(tokens >= self._vocabulary, _EXCLUDED)
            for each in (logits, teacher_logits(teacher_states)[0])
        )
        gap = (teacher.softmax(1) * (teacher - student)).sum(1)
        return torch.stack([logits.logsumexp(1), own, student.logsumexp(1), teacher.logsumexp(1), gap])


def _prompt_of(example: Example) -> Example | None:
    """Return what comes before an example's last answer. None for a document, which has no prompt."""
    supervised = example.labels != IGNORED
    starts = np.flatnonzero(supervised[2:] & ~supervised[1:-1]) + 2
    return Example(ids := example.input_ids[: starts[-1]], ids) if len(starts) else None


def _labelled(outputs: Outputs, _: Batch) -> Labelled:
    assert outputs.labelled is not None
    return outputs.labelled()
