"""Spending a rank's memory: the size of a micro-batch, recomputation, and keeping the weights gathered."""

import bisect
import math
from typing import NamedTuple

from ftkit.config.schema import Config
from ftkit.errors import UserError
from ftkit.plan.memory import MemoryModel
from ftkit.plan.plan import Choices, Recomputation
from ftkit.plan.workload import Workload
from ftkit.runtime.device import GIB

_USABLE = 0.85  # the rest goes to fragmentation and the runtime
_MOST_TOKENS = 2**31
_CPU_TOKENS = {4: 512, 2: 1024}  # by the bytes of an activation: four times as many are under a tenth faster
_BUSY_TOKENS = 4096  # an accelerator's are, up to about here


class WeightsTooLarge(UserError):
    """`lacking` is the bytes by which a rank's shard of them exceeds its memory."""

    def __init__(self, message: str, lacking: int = 0) -> None:
        super().__init__(message)
        self.lacking = lacking


class Fit(NamedTuple):
    micro_batch_tokens: int
    recomputation: Recomputation
    keep_gathered: bool
    memory: int


def fit(
    config: Config, memory: MemoryModel, size: int, work: Workload, together: bool, sharing: bool, choices: Choices
) -> Fit:
    """`size` is the memory of one rank."""
    if memory.shard > size:
        raise WeightsTooLarge(
            f"Out of memory: the base weights take {memory.shard / GIB:.1f} GiB on each rank, which has "
            f"{size / GIB:.1f} GiB. Use more ranks, model.dtype=bfloat16, model.quantization=nf4, or on accelerators "
            "parallel.cpu_offload=true. ftkit plan says what would fit.",
            lacking=memory.shard - size,
        )
    train, layout = config.train, memory.layout

    def capacity(recomputation: Recomputation, keep_gathered: bool = False) -> int:
        def needed(tokens: int) -> int:
            return memory.peak(tokens, recomputation, keep_gathered)

        return bisect.bisect_right(range(1, _MOST_TOKENS), _USABLE * size, key=needed)

    examples = math.ceil(min(train.global_batch_size, work.examples) / layout.data_parallel)
    distinct = 1 - work.shared * sharing
    # A rank's share of nearly every step.
    share = min(examples * work.longest, int(1.25 * examples * work.mean_length * distinct) + work.longest)
    if not together:
        useful = least = work.longest
    elif train.micro_batch_tokens != "auto":
        useful = least = max(work.longest, min(train.micro_batch_tokens, examples * work.longest))
    elif memory.on_accelerator:
        useful, least = share, max(work.longest, min(share, _BUSY_TOKENS))
    else:
        # A long prefix is worth holding once for many examples, and its branches are short.
        enough_tokens = _CPU_TOKENS[memory.element]
        useful = max(enough_tokens * layout.cp, min(share, int(work.mean_length * (1 - distinct)) + enough_tokens))
        least = work.longest

    recomputation: Recomputation
    if train.activation_checkpointing != "auto":
        recomputation = choices.settle("train.activation_checkpointing", train.activation_checkpointing)
    else:
        recomputation = capacity(False) < least
        reason = f"the activations of {least:,} tokens {'do not fit' if recomputation else 'fit'} without it"
        choices.settle("train.activation_checkpointing", recomputation, reason)

    if train.micro_batch_tokens != "auto":
        tokens = choices.settle("train.micro_batch_tokens", train.micro_batch_tokens)
    else:
        tokens = min(useful, max(capacity(recomputation), work.longest))
        enough = "a rank's share of a step" if memory.on_accelerator else "a CPU gains little from more"
        reason = "one example at a time" if not together else enough if tokens == useful else "the most that fits"
        choices.settle("train.micro_batch_tokens", tokens, reason)
    largest = max(work.longest, min(tokens, examples * work.longest) if together else 0)

    if config.parallel.keep_gathered != "auto":
        keep, reason = config.parallel.keep_gathered, "as asked"
    elif train.compile == "reduce-overhead" and memory.on_accelerator:
        keep, reason = True, "CUDA graphs need the weights at fixed addresses"
    elif layout.dp_shard * layout.cp == 1 or layout.cpu_offload:
        keep, reason = False, "the weights are offloaded" if layout.cpu_offload else "no other rank holds any of them"
    else:
        keep = capacity(recomputation, True) >= largest and (memory.on_accelerator or memory.gathered < size / 10)
        reason = f"there is {'' if keep else 'no '}room to spare for {memory.gathered / GIB:.1f} GiB of weights"
    choices.settle("parallel.keep_gathered", keep, reason)
    accumulating = examples > 1 and (not together or tokens < share)
    return Fit(tokens, recomputation, keep, memory.peak(largest, recomputation, keep, accumulating))
