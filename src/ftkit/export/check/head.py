"""Comparing a merged classifier or reward model with the trained one: the texts' tokens, and the head's outputs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ftkit.data.batching.packing import micro_batches
from ftkit.data.example import IGNORED, Example
from ftkit.evaluate.trained_model import TrainedModel
from ftkit.export.check.comparison import Precision
from ftkit.export.check.engine import Probe
from ftkit.export.check.transformers_engine import LoadedModel
from ftkit.kernels.attention.sdpa import without_cudnn
from ftkit.plan.workload import Workload, added_token_ids


@torch.no_grad()
def trained_outputs(model: TrainedModel, probes: Sequence[Probe]) -> Tensor:
    """Return the trained head's logits [probes, outputs]."""
    longest, added = max(len(each.tokens) for each in probes), added_token_ids(model.settings.config, model.tokenizer)
    model.plan(Workload(len(probes), longest, longest, added_tokens=added))
    network = model.network()
    examples = (Example(np.array(each.tokens), np.full(len(each.tokens), IGNORED)) for each in probes)
    batches = (batch for example in examples for batch in micro_batches({0: example}, network.plan.packing))
    with without_cudnn(network.device):
        return torch.cat([network(batch, lambda outputs, _: outputs.sequence_logits) for batch in batches]).cpu()


def compare_head(
    loaded: LoadedModel, probes: Sequence[Probe], trained: Tensor, precision: Precision
) -> tuple[str, list[str]]:
    """Return the agreement in words, and a sentence for each difference that fails the check."""
    tokens, logits = zip(*map(loaded.classify, probes), strict=True)
    equal = sum(own == probe.tokens for own, probe in zip(tokens, probes, strict=True))
    faults = [] if equal == len(probes) else ["The merged model's tokenizer gives other tokens than the trained one."]
    gap, size = float((torch.stack(logits) - trained).abs().mean()), float(trained.abs().mean())
    if not precision.explains(gap / max(1, size)):  # a large output has a large rounding error
        faults.append(f"Its outputs differ by {gap:.2g}, and are {size:.2g} in size, which rounding does not explain.")
    return (
        f"{equal} of {len(probes)} texts have the same tokens, and the outputs differ by {gap:.2g} on average",
        faults,
    )
