"""Compiling everything before the first step, and speaking up if anything compiles later."""

import numpy as np
import torch

from ftkit.data.example import Example
from ftkit.data.packing import pack
from ftkit.models.network import Outputs
from ftkit.objectives.objective import Remembers
from ftkit.parallel import fsdp
from ftkit.parallel.compilation import compiled_graphs, last_recompile_cause
from ftkit.runtime import log
from ftkit.train.step import Stepper


class CompileWatch:
    """Creating it warms the model up. Every rank must do so."""

    def __init__(self, stepper: Stepper, evaluates: bool) -> None:
        plan = stepper.plan
        self.expected: int | None = None
        if plan.compile or plan.packing.fixed_sizes:  # attention that needs them is always compiled
            log.info(f"Compiling {'the blocks' if plan.compile else 'attention'}. Later runs find it in the cache.")
            _warm_up(stepper, evaluates or isinstance(stepper.objective, Remembers))
            self.expected = compiled_graphs()

    def check(self, step: int) -> None:
        if self.expected is not None and compiled_graphs() > self.expected:
            log.warn(f"Step {step} compiled again, which costs time but changes no result: {last_recompile_cause()}")
            self.expected = None


def _warm_up(stepper: Stepper, evaluates: bool) -> None:
    network, plan = stepper.network, stepper.plan
    # The compiler tunes a dynamic graph for the first length that it sees.
    typical = max(8 * plan.packing.multiple, min(plan.packing.micro_batch_tokens, 8 * plan.longest))
    # On a GPU, such a graph may be guarded to lengths above some threshold. If it is not, this compiles nothing.
    shortest = plan.packing.padded_length(0)
    # A CUDA graph is recorded on its second run.
    rounds = 2 if plan.compile == "reduce-overhead" else 1
    for size in (plan.packing.fixed_sizes or (typical, shortest)) * rounds:
        ids = np.zeros(min(plan.longest, size // 2), np.int64)
        batch = pack({0: Example(ids, ids)}, plan.packing, at_least=size)
        stepper.objective.prepare(pack({}, plan.packing, at_least=size), network)  # it may run a model of its own
        fsdp.begin_micro_batch(network, last=True, keep_gathered=plan.keep_gathered)
        network(batch, _any_loss).backward()
        if evaluates:
            with torch.no_grad():
                network.eval()(batch, _any_loss)
            fsdp.reshard(network.train())
    for parameter in stepper.parameters:
        parameter.grad = None


def _any_loss(outputs: Outputs, _: object) -> torch.Tensor:
    return outputs.hidden.float().mean()
