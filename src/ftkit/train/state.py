"""Everything that changes as a run goes on."""

from dataclasses import dataclass

import torch

from ftkit.models.network import Network


@dataclass
class TrainState:
    network: Network
    optimizer: torch.optim.Optimizer
    step: int = 0  # steps done
    position: int = 0  # examples taken, over all epochs
