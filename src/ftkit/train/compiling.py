"""Compiling everything before the first step, and speaking up if anything compiles later."""

import numpy as np
import torch

from ftkit.data.batching.packing import pack
from ftkit.data.example import Example
from ftkit.models.network import Outputs
from ftkit.parallel.compilation import compiled_graphs, failed_guards
from ftkit.runtime import log
from ftkit.train.trainer import Trainer


def warm_up(trainer: Trainer, evaluates: bool) -> "RecompileMonitor":
    """Compile all that the run will need, if its plan compiles. Every rank must call it."""
    plan = trainer.plan
    if not plan.compile and not plan.packing.fixed_sizes:  # attention that needs them is always compiled
        return RecompileMonitor(expected=None)
    log.info(f"Compiling {'the blocks' if plan.compile else 'attention'}. Later runs find it in the cache.")
    _warm_up(trainer, evaluates or not trainer.can_pack_ahead)  # `open_step` may run the model without gradients
    return RecompileMonitor(expected=compiled_graphs())


class RecompileMonitor:
    """Warns once if there are ever more compiled graphs than `expected`."""

    def __init__(self, expected: int | None) -> None:
        self.expected = expected
        self._failed_before = failed_guards()

    def check(self, step: int) -> None:
        if self.expected is not None and compiled_graphs() > self.expected:
            log.warn(f"Step {step} compiled again, which costs time but changes no result: {self._cause()}")
            self.expected = None

    def _cause(self) -> str:
        """Return the guards that have failed since the warm-up, but for the grad mode's, which always does."""
        new = [each for code, failed in failed_guards().items() for each in failed[self._seen(code) :]]
        telling = [each for each in new if "grad_mode" not in each] or new
        return "; ".join(dict.fromkeys(telling)) or "code ran that the warm-up had not reached"

    def _seen(self, code: object) -> int:
        return len(self._failed_before.get(code, ()))


def _warm_up(trainer: Trainer, evaluates: bool) -> None:
    """Run what a step runs. Every micro-batch of a step takes the same way, so one stands for all."""
    network, plan = trainer.network, trainer.plan

    def any_loss(outputs: Outputs, _: object) -> torch.Tensor:
        """Return a scalar that runs the compiled output head, as a real loss would."""
        if network.fast is None:  # only a teacher's attention is compiled
            return (outputs.sequence_logits if network.classifies else outputs.label_log_probs()).sum()
        if network.classifies:  # a classifier's head is not compiled
            return outputs.hidden.float().mean()
        # A label for every token, since under CP the batch's own lie on some ranks only.
        labels = outputs.hidden.new_zeros(len(outputs.hidden), dtype=torch.long)
        return network.model.get_submodule(network.fast.head)(outputs.hidden, labels).mean()

    # The compiler tunes a dynamic graph for the first length that it sees.
    typical = max(8 * plan.packing.multiple, min(plan.packing.micro_batch_tokens, 8 * plan.longest))
    # A CUDA graph is recorded on its second run.
    rounds = 2 if plan.compile == "reduce-overhead" else 1
    for size in (plan.packing.fixed_sizes or (typical,)) * rounds:
        ids = np.zeros(min(plan.longest, size // 2), np.int64)
        batch = pack({0: Example(ids, ids)}, plan.packing, at_least=size)
        trainer.objective.prepare(pack({}, plan.packing, at_least=size), network)  # it may run a model of its own
        network.trainable.backward(network(batch, any_loss))
        if evaluates:
            with torch.no_grad():
                network.eval()(batch, any_loss)
            network.train()
    network.trainable.zero_grad()
