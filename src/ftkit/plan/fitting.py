"""Fitting a step into a rank's memory: the micro-batch size, activation checkpointing and tiling."""

import bisect
import dataclasses
import math
from typing import NamedTuple

from ftkit.config.schema import Config
from ftkit.errors import UserError
from ftkit.plan.memory import MemoryModel
from ftkit.plan.plan import Choices, Recomputation
from ftkit.plan.workload import Workload
from ftkit.runtime.device import GIB

USABLE = 0.85  # the rest goes to fragmentation and the runtime
_MOST_TOKENS = 2**31
_TILE = 8192  # tokens: enough for a matmul's full rate
_WHOLE = (True, "offload")  # the modes that recompute whole blocks
_BUSIEST_RANK = 2  # under EP, times its share of the routed tokens
_CPU_TOKENS = {4: 512, 2: 1024}  # by the bytes of an activation: four times as many are under a tenth faster
_BUSY_TOKENS = 4096  # an accelerator's are, up to about here


class WeightsTooLarge(UserError):
    """The base weights do not fit, or not with one sequence's KV cache. `lacking` is the bytes that a rank lacks."""

    def __init__(self, message: str, lacking: int = 0) -> None:
        super().__init__(message)
        self.lacking = lacking


class Fit(NamedTuple):
    """How one layout spends a rank's memory. `memory` is the estimated peak, in bytes."""

    micro_batch_tokens: int
    recomputation: Recomputation
    tile_tokens: int
    keep_gathered: bool
    memory: int
    routing_margin: int  # on top of `memory`, if this rank's experts get twice their share of the tokens
    has_room: bool  # for both

    @property
    def worst_memory(self) -> int:
        return self.memory + self.routing_margin


def fit(
    config: Config,
    memory: MemoryModel,
    keep_gathered: bool,
    size: int,
    work: Workload,
    together: bool,
    sharing: bool,
    choices: Choices,
) -> Fit:
    """Choose the micro-batch size, activation checkpointing and tiling for one layout.

    `size` is the memory of one rank. `together` and `sharing` say whether examples are packed and share their prefixes.
    Each choice is added to `choices` with its reason.
    """
    if (weights := memory.weights(keep_gathered)) > size:
        shardable = config.parallel.keep_gathered is True and memory.weights(keep_gathered=False) < weights
        raise WeightsTooLarge(
            f"Out of memory: the base weights take {weights / GIB:.1f} GiB on each rank, which has "
            f"{max(0, size) / GIB:.1f} GiB{' left beside a teacher or a reward model' * bool(work.held_bytes)}. "
            f"Use {'parallel.keep_gathered=auto' if shardable else 'more ranks'}, model.dtype=bfloat16, "
            "model.quantization=nf4, or on accelerators parallel.cpu_offload=true. ftkit plan says what would fit.",
            lacking=weights - size,
        )
    train, layout = config.train, memory.layout
    busiest = dataclasses.replace(memory, routed_share=_BUSIEST_RANK if layout.ep > 1 else 1)

    def needed(tokens: int, recomputation: Recomputation, tile_tokens: int) -> int:
        return busiest.peak(tokens, recomputation, keep_gathered, tile_tokens)

    def capacity(recomputation: Recomputation, tile_tokens: int) -> int:
        """Return the most tokens of a micro-batch that fit."""
        counts = range(1, _MOST_TOKENS)
        return bisect.bisect_right(counts, USABLE * size, key=lambda count: needed(count, recomputation, tile_tokens))

    examples = math.ceil(work.step_examples(train.global_batch_size) / layout.data_parallel)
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

    ways = _ways_to_save_memory(config, memory, work.longest)
    # Beyond the cheapest way, a smaller micro-batch is better than the next way.
    fitting = [way for way in ways if capacity(*way) >= (least if way == ways[0] else work.longest)]
    if not fitting:  # with a margin, so take the way that needs the least. Tiles can cost more than they save
        by_need = sorted(ways, key=lambda way: (needed(work.longest, *way), -ways.index(way)))
        host_rescues = work.longest > _TILE and needed(work.longest, *by_need[0]) <= size
        fitting = [way for way in by_need if host_rescues or way[0] != "offload"] or by_need
    recomputation, tile_tokens = fitting[0]
    automatic = train.activation_checkpointing == "auto"
    reason = f"the activations of {least:,} tokens {'do not fit' if recomputation else 'fit'} without it"
    if recomputation == "offload":
        on_host = memory.offloaded_activations(work.longest) / GIB
        reason = f"{work.longest:,} tokens fit only with the blocks' inputs in {on_host:.1f} GiB of host memory a rank"
    choices.record("train.activation_checkpointing", recomputation, reason if automatic else "as asked")
    reason = f"{work.longest:,} tokens at once would not fit in the MLPs" if tile_tokens else "no need to tile the MLPs"
    choices.record("train.tile_tokens", tile_tokens or None, reason if train.tile_tokens == "auto" else "as asked")

    if train.micro_batch_tokens != "auto":
        tokens = choices.record("train.micro_batch_tokens", train.micro_batch_tokens)
    else:
        tokens = min(useful, max(capacity(recomputation, tile_tokens), work.longest))
        tokens = min(tokens, work.longest) if recomputation == "offload" and automatic else tokens
        enough = "a rank's share of a step" if memory.on_accelerator else "a CPU gains little from more"
        reason = "one example at a time" if not together else enough if tokens == useful else "the most that fits"
        choices.record("train.micro_batch_tokens", tokens, reason)
    largest = max(work.longest, min(tokens, examples * work.longest) if together else 0)
    even, worst = (each.peak(largest, recomputation, keep_gathered, tile_tokens) for each in (memory, busiest))
    return Fit(tokens, recomputation, tile_tokens, keep_gathered, even, worst - even, worst <= USABLE * size)


def _ways_to_save_memory(config: Config, memory: MemoryModel, longest: int) -> list[tuple[Recomputation, int]]:
    """List each mode of checkpointing and size of tile that the keys allow, from the fastest to the smallest."""
    train = config.train
    modes: list[Recomputation] = [False, True, "offload"]
    if train.activation_checkpointing != "auto":
        modes = [train.activation_checkpointing]
    elif not memory.on_accelerator or memory.offloaded_activations(longest) > USABLE * memory.host_memory:
        modes.remove("offload")
    asked = train.tile_tokens if isinstance(train.tile_tokens, int) else 0
    may_tile = memory.fast and train.tile_tokens == "auto" and longest > _TILE * memory.layout.cp
    return [(mode, tile) for mode in modes for tile in ([asked, _TILE] if may_tile and mode in _WHOLE else [asked])]
