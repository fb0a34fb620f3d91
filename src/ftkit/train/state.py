"""Everything that changes as a run goes on."""

from dataclasses import dataclass, field

from torch import nn

from ftkit.config.manifest import Progress
from ftkit.models.network import Network
from ftkit.objectives.objective import Objective
from ftkit.parallel.shard_optimizer import ShardOptimizer


@dataclass
class TrainState:
    network: Network
    parameters: dict[str, nn.Parameter]  # the trainable ones, under names that no layout changes
    optimizer: ShardOptimizer
    progress: Progress = field(default_factory=Progress)
    objective: Objective | None = None
