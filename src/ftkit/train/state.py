"""Everything that changes as a run goes on."""

from dataclasses import dataclass, field

import torch
from torch import nn

from ftkit.config.manifest import Progress
from ftkit.models.network import Network


@dataclass
class TrainState:
    network: Network
    parameters: dict[str, nn.Parameter]  # the trainable ones, under names that no layout changes
    optimizer: torch.optim.Optimizer
    progress: Progress = field(default_factory=Progress)
