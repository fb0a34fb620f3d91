"""What a run will do, and why."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from ftkit.adapters.targets import Targets
from ftkit.data.packing import Packing
from ftkit.plan.flops import Flops

T = TypeVar("T")

Recomputation = Literal["selective", "offload"] | bool
CompileMode = Literal["reduce-overhead", "max-autotune"] | bool


class Choice(NamedTuple):
    key: str
    value: Any
    reason: str


class Choices(list[Choice]):
    def settle(self, key: str, value: T, reason: str = "as asked") -> T:
        self.append(Choice(key, value, reason))
        return value


@dataclass(frozen=True)
class Layout:
    dp_replicate: int = 1
    dp_shard: int = 1
    cp: int = 1
    tp: int = 1
    ep: int = 1
    cpu_offload: bool = False

    @property
    def data_parallel(self) -> int:
        """How many ranks take different examples."""
        return self.dp_replicate * self.dp_shard

    @property
    def shards(self) -> int:
        """How many ranks hold one copy of the model between them."""
        return self.dp_shard * self.cp * self.tp


@dataclass(frozen=True)
class Plan:
    layout: Layout
    dtype: torch.dtype
    fast: bool  # false is the plain path: one example at a time through the model's own forward pass
    attention: str
    targets: Targets
    packing: Packing
    longest: int  # tokens in the longest example
    recomputation: Recomputation = False
    keep_gathered: bool = False
    compile: CompileMode = False
    most_spans: int | None = None  # with CUDA graphs, the fixed size of the attention metadata
    grouped_kernel: bool = True  # whether experts may use it, where the device has one
    optimizer: str = "loop"
    steps: int = 1
    warmup_steps: int = 0
    flops: Flops = dataclasses.field(default_factory=Flops)
    memory: int = 0  # estimated bytes on each rank
    choices: tuple[Choice, ...] = ()
    resting_memory: int = 0  # the part of `memory` that is no activation

    def noting(self, choice: Choice) -> "Plan":
        return dataclasses.replace(self, choices=(*self.choices, choice))
