"""`Plan`, which says what a run will do and why, and `Layout`, its degrees of parallelism."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from ftkit.adapters.targets import Targets
from ftkit.data.batching.packing import Packing
from ftkit.plan.flops import Flops

T = TypeVar("T")

Recomputation = Literal["selective", "offload"] | bool
CompileMode = Literal["reduce-overhead", "max-autotune"] | bool


class Choice(NamedTuple):
    """The value that a key was given, and why. The start of a run prints these."""

    key: str
    value: Any
    reason: str


class Choices(list[Choice]):
    """The choices that planning has made so far."""

    def record(self, key: str, value: T, reason: str = "as asked") -> T:
        """Append a choice, and return its value."""
        self.append(Choice(key, value, reason))
        return value


class Gathered(NamedTuple):
    """Which frozen weights FSDP holds, and gathers for each pass."""

    dense: bool
    experts: bool


@dataclass(frozen=True)
class Layout:
    """The degrees of parallelism. dp_replicate × dp_shard × cp × tp is the number of ranks."""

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

    @property
    def dense_shards(self) -> int:
        """How many ranks FSDP can shard a dense weight over, once TP has cut it."""
        return self.dp_shard * self.cp

    @property
    def expert_shards(self) -> int:
        """How many ranks FSDP can shard the experts over, once EP has split them."""
        return self.shards // self.ep

    def gathers(self, keep_gathered: bool) -> Gathered:
        """Return which weights FSDP holds. Over a single rank it holds none, unless they are offloaded."""
        shards = (self.dense_shards, self.expert_shards)
        return Gathered(*(not keep_gathered and (ranks > 1 or self.cpu_offload) for ranks in shards))


@dataclass(frozen=True)
class GenerationPlan:
    """What the generation engine may use on a rank."""

    cache_bytes: int = 0  # room for the KV cache
    token_bytes: int = 0  # of the cache, for one token
    sequence_bytes: int = 0  # for one sequence of any length: its recurrent states and its logits
    batch_size: int = 1  # the most sequences at a time, where the user names none
    prefill_tokens: int = 1  # in one pass; a longer prompt goes alone
    in_step: bool = False  # whether ranks share weights or experts, and so must make each forward pass together
    cuda_graphs: bool = False
    peak_bytes: int = 0  # of a rank while the run generates, with the weights. 0 if it never does
    rope_changes_after: int | None = None  # the length past which RoPE depends on the longest sequence of a batch

    def sequences_that_fit(self, tokens: int) -> int:
        return max(1, self.cache_bytes // max(1, self.sequence_bytes + tokens * self.token_bytes))


@dataclass(frozen=True)
class Plan:
    """Every decision about how a run executes. It is the same on all ranks, and is made before a weight is read."""

    layout: Layout
    dtype: torch.dtype
    fast: bool  # false is the plain path: one example at a time through the model's own forward pass
    attention: str
    targets: Targets
    packing: Packing
    longest: int  # tokens in the longest example
    recomputation: Recomputation = False
    tile_tokens: int = 0  # the most tokens that an MLP or a norm takes at a time; 0 is all
    keep_gathered: bool = True  # whether frozen weights stay on each rank, in place of being sharded by FSDP
    shard_optimizer: bool = False  # whether the ranks that hold the same parameters each step a part of them
    compile: CompileMode = False
    most_spans: int | None = None  # with CUDA graphs, the fixed size of the attention metadata
    wide_attention: str | None = None  # the backend of layers whose heads are too large for `attention`
    scan: str | None = None  # the kernel of the recurrent layers' recurrence, if the fast path runs one
    has_images: bool = False  # whether any example has one
    grouped_kernel: bool = True  # whether experts may use it, where the device has one
    generation: GenerationPlan = GenerationPlan()
    optimizer: str = "loop"
    steps: int = 1
    warmup_steps: int = 0
    flops: Flops = dataclasses.field(default_factory=Flops)
    memory: int = 0  # estimated bytes on each rank
    choices: tuple[Choice, ...] = ()
    resting_memory: int = 0  # the part of `memory` that is no activation
    routing_margin: int = 0  # further bytes on a rank whose experts get twice their share of the tokens
    step_seconds: float = 0.0  # by the cost model, only to compare plans

    def with_choice(self, choice: Choice) -> "Plan":
        """Return the plan with one more choice to show."""
        return dataclasses.replace(self, choices=(*self.choices, choice))
