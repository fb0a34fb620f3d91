"""Everything that changes as a run goes on."""

from dataclasses import dataclass, field

from torch import nn

from ftkit.config.manifest import Progress
from ftkit.models.network import Network
from ftkit.objectives.objective import Objective
from ftkit.parallel.gradients import clip
from ftkit.parallel.shard_optimizer import ShardOptimizer
from ftkit.runtime import log
from ftkit.train.step import StepResult


@dataclass
class TrainState:
    network: Network
    parameters: dict[str, nn.Parameter]  # the trainable ones, under names that no layout changes
    optimizer: ShardOptimizer
    progress: Progress = field(default_factory=Progress)
    objective: Objective | None = None

    def update(self, result: StepResult, rate: float, max_grad_norm: float | None) -> None:
        """Apply the gradients that the step left, and clear them."""
        if result.count:
            clip(self.parameters.values(), result.grad_norm, max_grad_norm)
            self.optimizer.step(rate)
        else:
            log.warn(f"Step {self.progress.step + 1} has nothing to learn from, and changes nothing.")
        self.optimizer.zero_grad()
