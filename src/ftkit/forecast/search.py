"""Settings that fit by the quick estimate, the fastest first."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from ftkit.errors import UserError
from ftkit.forecast.job import Job
from ftkit.forecast.lengths import assume
from ftkit.forecast.pace import NODE, step_seconds
from ftkit.plan.plan import Layout, Plan

Keys = dict[str, Any]

COMFORTABLE = 0.9  # of a rank's memory
_SHORTEST_SLICE = 256  # tokens of the longest example that a CP rank should get
_MORE_RANKS = 10  # doublings
_SHORTEST_LENGTH = 512


class Candidate(NamedTuple):
    keys: Keys
    plan: Plan
    seconds: float


class Alternative(NamedTuple):
    """A way that changes the result or the hardware."""

    what: str
    world_size: int
    keys: Keys
    memory: int


def candidates(job: Job, *, offloading: bool = True) -> list[Candidate]:
    """None changes the result. Host memory is used only where nothing fits without."""
    tiers = [("auto", False)]
    if offloading and job.on_accelerator:
        tiers += [("offload", False), ("auto", True), ("offload", True)]
    for recomputation, cpu_offload in tiers:
        free = {"train.activation_checkpointing": recomputation, "parallel.cpu_offload": cpu_offload}
        free |= dict.fromkeys(("train.micro_batch_tokens", "parallel.keep_gathered", "parallel.dp_shard"), "auto")
        if found := [each for degrees in _layouts(job) if (each := _judged(job, free | degrees))]:
            return sorted(found, key=lambda each: each.seconds)
    return []


def alternatives(job: Job) -> Iterator[Alternative]:
    """For a run that fits only by offloading, or not at all."""
    size = job.world.size
    four_bits = {"model.quantization": "nf4"}
    if job.config.model.quantization is None and (found := candidates(job.changed(four_bits), offloading=False)):
        yield Alternative("4-bit weights", size, four_bits | found[0].keys, found[0].plan.memory)
    for more in (2 ** (size.bit_length() + step) for step in range(_MORE_RANKS)):
        larger = dataclasses.replace(job, world=dataclasses.replace(job.world, size=more))
        if job.on_accelerator and (found := candidates(larger, offloading=False)):
            yield Alternative(f"{more} ranks", more, found[0].keys, found[0].plan.memory)
            break
    length = job.lengths.work.longest_sequence
    while length > _SHORTEST_LENGTH:
        length = 2 ** ((length - 1).bit_length() - 1)
        shorter = assume(job.config, length, "")
        if found := candidates(dataclasses.replace(job, lengths=shorter), offloading=False):
            keys = {"dataset.max_seq_len": length} | found[0].keys
            yield Alternative("shorter examples", size, keys, found[0].plan.memory)
            break


def keys_of(job: Job, plan: Plan) -> Keys:
    """The overrides that give this plan when they follow the user's own."""
    layout, asked = plan.layout, job.config.parallel
    keys: Keys = {"parallel.dp_shard": layout.dp_shard}
    for name in ("dp_replicate", "cp", "tp", "cpu_offload"):
        if {getattr(layout, name), getattr(asked, name)} != {getattr(Layout, name)}:
            keys[f"parallel.{name}"] = getattr(layout, name)
    if asked.ep != "auto" or (job.model.sizes.experts and layout.tp * layout.ep > 1):
        keys["parallel.ep"] = layout.ep
    if asked.keep_gathered not in ("auto", plan.keep_gathered):
        keys["parallel.keep_gathered"] = plan.keep_gathered
    keys["train.activation_checkpointing"] = plan.recomputation
    return keys | {"train.micro_batch_tokens": plan.packing.micro_batch_tokens}


def _judged(job: Job, keys: Keys) -> Candidate | None:
    try:
        plan, _ = job.changed(keys).plans()
    except UserError:  # the model cannot be split so, or another key of the user's rules it out
        return None
    if plan.memory > COMFORTABLE * job.world.memory:
        return None
    return Candidate(keys_of(job, plan), plan, step_seconds(job, plan))


def _layouts(job: Job) -> Iterator[Keys]:
    """TP and EP stay inside a node, and a copy of the model takes a whole node or more."""
    ranks, sizes = job.world.size, job.model.sizes
    divisors = [degree for degree in range(1, ranks + 1) if ranks % degree == 0]
    tensor = [tp for tp in divisors if tp <= NODE and sizes.kv_heads % tp == 0]
    context = [cp for cp in divisors if cp == 1 or job.lengths.work.longest >= _SHORTEST_SLICE * cp]
    expert = [ep for ep in divisors if ep <= NODE and sizes.experts % ep == 0] if sizes.experts else [1]
    shards = [each for each in divisors if each == ranks or each in (NODE, 4 * NODE)]
    for shard, tp, cp, ep in itertools.product(reversed(shards), tensor, context[:4], expert):
        if shard % (tp * cp) == 0 and shard % ep == 0 and ep in (1, tp, expert[-1]):
            yield {"parallel.dp_replicate": ranks // shard, "parallel.tp": tp, "parallel.cp": cp, "parallel.ep": ep}
