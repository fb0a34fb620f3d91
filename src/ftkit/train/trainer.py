"""`Trainer`: a network, an objective and an optimizer, with the forward pass, backward pass and update of one step.

Runs, the Python API, the self-check, `ftkit eval` and `ftkit plan` all step a model through it.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ftkit.batch import Batch
from ftkit.config.manifest import Progress
from ftkit.config.schema import OptimizerConfig
from ftkit.data.batching.packing import micro_batches
from ftkit.data.example import Example, Examples
from ftkit.errors import UserError
from ftkit.kernels.attention.sdpa import without_cudnn
from ftkit.objectives.objective import Objective, overrides
from ftkit.parallel.network import ParallelNetwork
from ftkit.runtime import log
from ftkit.runtime.device import peak_memory
from ftkit.train.step import PackedStep, StepResult, all_gather_numbers, read_numbers


class Trainer:
    """Steps a network on an objective. Without `optimizer`, it cannot `update`.

    Every rank calls each method, with the same examples.
    """

    def __init__(
        self,
        network: ParallelNetwork,
        objective: Objective,
        optimizer: OptimizerConfig | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.network, self.objective, self.plan, self.trainable = network, objective, network.plan, network.trainable
        self.progress = progress or Progress()
        self._max_grad_norm = None if optimizer is None else optimizer.max_grad_norm
        if optimizer is not None:
            self.trainable.build_optimizer(optimizer)

    @property
    def can_pack_ahead(self) -> bool:
        """Whether a step may be packed before the previous one has been applied."""
        return not (overrides(self.objective, "open_step") and self.objective.opens_with_model)

    def pack(self, examples: Mapping[int, Example], epoch: int | None = 0) -> PackedStep:
        """Deal a step's examples to the ranks, and pack this rank's. `epoch` is None in validation."""
        examples = self.objective.open_step(examples, epoch)
        rank, ranks = self.network.meshes.data_rank, self.plan.layout.data_parallel
        batches = micro_batches(examples, self.plan.packing, rank, ranks)
        tokens = sum(len(side.input_ids) for example in examples.values() for side in example.sides)
        return PackedStep(batches, self.objective.count(list(examples.values())), tokens)

    def gradients(
        self, step: PackedStep, checkpoint_due: Callable[[], bool] = bool, meanwhile: Callable[[], None] | None = None
    ) -> StepResult:
        """Compute the gradient of the step's mean loss, and wait for the device once, to read the step's numbers.

        `meanwhile` is host work to do before that wait, while the device is still busy. `checkpoint_due` is this
        rank's opinion, which rides on the same collective as the numbers.
        """
        sums = self.backward(step)
        squared_norm = self.trainable.reduce_gradients()
        own = step.batches if self.network.is_first_model_parallel_rank else []
        counters = {
            "tokens": sum(len(batch.input_ids) for batch in own),
            "labels": sum(len(batch.labels) for batch in own),
            "flops": sum(map(self.plan.flops.of, own)),
            "memory": peak_memory(self.network.device),
            "due": checkpoint_due(),
        }
        gathered = all_gather_numbers(sums | {"": squared_norm}, [*counters.values(), *self.trainable.reached])
        if meanwhile is not None:
            meanwhile()
        numbers = read_numbers(gathered)
        squared_norms, tokens, labels, flops, memory, due = numbers[len(sums) :][: 1 + len(counters)]
        self.trainable.reached = (numbers[len(sums) + 1 + len(counters) :].max(1) > 0).tolist()
        return StepResult(
            means={name: float(shares.sum()) / max(1, step.count) for name, shares in zip(sums, numbers, strict=False)},
            count=step.count,
            grad_norm=math.sqrt(squared_norms.sum()),
            computed_tokens=int(tokens.sum()),
            flops=float(flops.sum()),
            peak_memory=float(memory.max()),
            checkpoint_due=bool(due.any()),
            labels=int(labels.sum()),
        )

    def backward(self, step: PackedStep) -> dict[str, Tensor]:
        """Run this rank's micro-batches forward and backward. Returns its share of the objective's sums."""
        sums: dict[str, Tensor] = {}
        self.trainable.zero_grad()
        with without_cudnn(self.network.device):
            for batch in step.batches:
                values = self._forward(batch, sums)
                self.trainable.backward(values["loss"] / (max(1, step.count) * self.network.model_parallel_size))
        return sums

    def _forward(self, batch: Batch, sums: dict[str, Tensor]) -> Mapping[str, Tensor]:
        """Run one micro-batch forward, add its detached sums to `sums`, and return the objective's values."""
        values = self.network(self.objective.prepare(batch, self.network), self.objective.loss)
        _check_sums(values, self.objective)
        for name, value in values.items():
            sums[name] = sums.get(name, 0) + value.detach().float() / self.network.model_parallel_size
        return values

    def update(self, result: StepResult, rate: float) -> None:
        """Clip and apply the gradients that `gradients` left. It runs no collective."""
        limit = self._max_grad_norm
        if result.count:
            self.trainable.step(rate, 1.0 if limit is None else min(1.0, limit / (result.grad_norm + 1e-6)))
        else:
            log.warn(f"Step {self.progress.step + 1} has nothing to learn from, and changes nothing.")
        self.objective.close_step(result.means)

    def evaluate(
        self, examples: Examples | Sequence[Example], batch_size: int, only: range | None = None
    ) -> dict[str, float]:
        """Return the objective's means over a validation set, without dropout, under names that begin with `eval_`.

        `only` narrows it to some indices. The examples keep theirs, by which an objective may know them.
        """
        indices = range(len(examples)) if only is None else only
        validates_itself = overrides(self.objective, "validate")
        if validates_itself and (own := self.objective.validate({index: examples[index] for index in indices})):
            return {f"eval_{name}": value for name, value in own.items()}
        sums: dict[str, Tensor] = {}
        count = 0
        self.network.eval()
        with torch.no_grad(), without_cudnn(self.network.device):
            for first in range(0, len(indices), batch_size):
                step = self.pack({index: examples[index] for index in indices[first : first + batch_size]}, epoch=None)
                count += step.count
                for batch in step.batches:
                    self._forward(batch, sums)
        self.network.train()
        numbers = read_numbers(all_gather_numbers(sums))
        return {f"eval_{name}": float(shares.sum()) / count for name, shares in zip(sums, numbers, strict=True)}


def _check_sums(values: Mapping[str, Tensor], objective: Objective) -> None:
    """Refuse what an objective's `loss` returned, unless it is scalar tensors by name, with `loss` among them."""
    is_valid = isinstance(values, Mapping) and "loss" in values
    if not is_valid or not all(isinstance(value, Tensor) and value.ndim == 0 for value in values.values()):
        raise UserError(
            f"{type(objective).__name__}.loss must return a dict of scalar tensors, each a sum over the micro-batch, "
            'such as {"loss": losses.sum()}.'
        )
