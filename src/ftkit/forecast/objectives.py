"""Each bundled recipe's objective, without what only a real run has: a tokenizer, weights and other ranks."""

from collections.abc import Mapping

import torch

from ftkit.batch import Batch
from ftkit.config.schema import Config
from ftkit.data.example import Example
from ftkit.data.prepare import recipe_options
from ftkit.forecast.job import Job
from ftkit.forecast.lengths import Step
from ftkit.models.network import Network
from ftkit.objectives.dpo import PreferenceLoss
from ftkit.objectives.kd import DistillationLoss
from ftkit.objectives.mlm import MaskedTokenLoss
from ftkit.objectives.objective import Objective
from ftkit.objectives.reference import Reference, answer_log_probs
from ftkit.objectives.sft import NextTokenLoss
from ftkit.parallel import fsdp
from ftkit.parallel.mesh import Meshes
from ftkit.plan.plan import Plan


class _AnyTokenizer:
    mask_token_id = 0

    def __len__(self) -> int:
        return 1


class _NoReference(Reference):
    """It holds the reference's copy of the adapter. Its answers, which a fake pass cannot give, are zeros."""

    def log_probs(self, pairs: Mapping[int, Example]) -> dict[int, list[float]]:
        return {index: [0.0, 0.0] for index in pairs}


def opened(config: Config, examples: Step) -> Step:
    """The examples as the step takes them: for a masked LM, with the usual share of their tokens to predict."""
    if not recipe_options(config)["masked"]:
        return examples
    return MaskedTokenLoss(config.mlm, _AnyTokenizer(), config.seed).open_step(examples, epoch=0)


def objective_for(
    job: Job, batch: Batch, network: Network, teacher: Network | None, plan: Plan, meshes: Meshes
) -> Objective:
    if teacher is not None:
        return DistillationLoss(job.config.kd, teacher, job.model.sizes.vocabulary)
    if not recipe_options(job.config)["pairs"]:
        return NextTokenLoss()  # a masked LM's too, once its batch is masked
    preference = PreferenceLoss(job.config.dpo, _NoReference(network, plan, meshes, job.world))
    any_pair = Example(batch.input_ids.numpy(), batch.input_ids.numpy())
    preference.open_step(dict.fromkeys(batch.examples, any_pair), epoch=0)
    return preference


@torch.no_grad()
def reference_pass(network: Network, batch: Batch) -> None:
    """What DPO does with a micro-batch of pairs that it has not seen before."""
    network(batch, answer_log_probs)
    fsdp.reshard(network)
