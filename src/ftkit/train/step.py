"""What goes into a step and what comes out of it, and the one collective that brings its numbers to the host."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ftkit.batch import Batch
from ftkit.runtime.device import to_device


class PackedStep(NamedTuple):
    """A step's examples, ready to run."""

    batches: list[Batch]  # this rank's micro-batches
    count: int  # type: ignore[assignment]  # the divisor of the whole step's sums
    tokens: int  # in the whole step's examples, before any are shared or padded


@dataclass(frozen=True)
class StepResult:
    """A step's numbers, the same on every rank."""

    means: dict[str, float]  # the objective's sums over all ranks, divided by `count`
    count: int
    grad_norm: float
    computed_tokens: int
    flops: float
    peak_memory: float
    checkpoint_due: bool  # on any rank
    labels: int

    @property
    def finite(self) -> bool:
        return math.isfinite(self.means["loss"]) and math.isfinite(self.grad_norm)


def all_gather_numbers(on_device: Mapping[str, Tensor], on_host: Sequence[float] = ()) -> Tensor:
    """Start gathering each rank's numbers, without waiting: [ranks, numbers] in float32, those `on_device` first."""
    own = torch.stack(list(on_device.values()))
    if on_host:
        own = torch.cat([own, to_device(torch.from_numpy(np.array(on_host, np.float32)), own.device)])
    if dist.get_world_size() == 1:
        return own[None]
    everyones = own.new_empty(dist.get_world_size(), len(own))
    dist.all_gather(list(everyones), own)
    return everyones


def read_numbers(gathered: Tensor) -> np.ndarray:
    """Wait for the device, and return [numbers, ranks] in float64."""
    return np.array(gathered.tolist()).T
