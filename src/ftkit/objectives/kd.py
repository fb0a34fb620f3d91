"""Distillation: the forward KL divergence from a frozen teacher, mixed with the loss on the labels."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ftkit.batch import Batch
from ftkit.config.objectives import KdConfig
from ftkit.models.log_sum_exp import ACCELERATOR_LOGITS
from ftkit.models.network import Labelled, Network, Outputs
from ftkit.objectives.sft import NextTokenLoss
from ftkit.runtime.device import acts_as_cpu

# Logits of one model that are held at a time. A chunk of fewer positions would leave a CPU waiting for the head's rows.
_CPU_LOGITS, _ACCELERATOR_LOGITS = 2**23, ACCELERATOR_LOGITS // 4


class DistillationLoss(NextTokenLoss):
    """The teacher's output head stays gathered, so its logits are made a chunk at a time, beside the student's."""

    def __init__(self, config: KdConfig, teacher: Network, vocabulary: int) -> None:
        self.config, self.teacher = config, teacher.eval()
        held = _CPU_LOGITS if acts_as_cpu(teacher.device) else _ACCELERATOR_LOGITS
        self._chunk = max(1, held * teacher.tp.size // vocabulary)
        self._teacher_logits: Callable[[Tensor], tuple[Tensor, Tensor]]

    @torch.no_grad()
    def prepare(self, batch: Batch, network: Network) -> Batch:
        states, _, self._teacher_logits = self.teacher(batch, _labelled)
        return batch.with_extras(teacher=states)

    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        states, labels, logits = _labelled(outputs, batch)
        chunks = zip(*(each.split(self._chunk) for each in (states, batch.extras["teacher"], labels)), strict=True)
        job = (self._shares, logits, self._teacher_logits)
        shares = torch.cat([checkpoint(*job, *chunk, use_reentrant=False) for chunk in chunks], dim=1)
        # Five numbers a position are all that the TP ranks need from each other.
        total, own, student, teacher, gap = self.teacher.tp.gather(shares[None]).unbind(1)
        divergence = (teacher.softmax(0) * gap).sum(0) - teacher.logsumexp(0) + student.logsumexp(0)
        terms = torch.stack([(total.logsumexp(0) - own.sum(0)).sum(), self.config.temperature**2 * divergence.sum()])
        sft, kd = self.teacher.cp.sum(terms)
        return {"loss": (1 - self.config.ratio) * sft + self.config.ratio * kd, "sft_loss": sft, "kd_loss": kd}

    def _shares(
        self,
        student_logits: Callable[[Tensor], tuple[Tensor, Tensor]],
        teacher_logits: Callable[[Tensor], tuple[Tensor, Tensor]],
        states: Tensor,
        teacher_states: Tensor,
        labels: Tensor,
    ) -> Tensor:
        """Over this rank's slice of the vocabulary."""
        logits, tokens = student_logits(states)
        own = logits.masked_fill(tokens != labels[:, None], 0).sum(1)
        student, teacher = (each / self.config.temperature for each in (logits, teacher_logits(teacher_states)[0]))
        gap = (teacher.softmax(1) * (teacher - student)).sum(1)
        return torch.stack([logits.logsumexp(1), own, student.logsumexp(1), teacher.logsumexp(1), gap])


def _labelled(outputs: Outputs, _: Batch) -> Labelled:
    assert outputs.labelled is not None
    return outputs.labelled()
