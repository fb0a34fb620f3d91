"""Searching for the layouts and settings that fit by the quick estimate."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from ftkit.dry_run.job import Job
from ftkit.dry_run.lengths import assume
from ftkit.errors import UserError
from ftkit.plan.cost import NODE
from ftkit.plan.plan import Layout, Plan

Keys = dict[str, Any]

COMFORTABLE = 0.9  # of a rank's memory
_SHORTEST_SLICE = 256  # tokens of the longest example that a CP rank should get
_MORE_RANKS = 10  # doublings
_SHORTEST_LENGTH = 512
_SETTLED_BY_THE_PLANNER = (
    "train.micro_batch_tokens",
    "train.tile_tokens",
    "parallel.keep_gathered",
    "parallel.dp_shard",
    "parallel.ep",
)


class Candidate(NamedTuple):
    """A plan that fits, and the overrides that give it."""

    keys: Keys
    plan: Plan


class Alternative(NamedTuple):
    """A way to make a run fit that changes its result or its hardware. `what` says how, in words."""

    what: str
    world_size: int
    keys: Keys
    memory: int


def candidates(job: Job, *, offloading: bool = True) -> list[Candidate]:
    """Return the settings that fit and keep the result, fastest first.

    Host memory is used only where nothing fits without. `offloading` allows `parallel.cpu_offload`, which moves all the
    weights in every pass.
    """
    tiers = [("auto", False)]
    if job.on_accelerator:
        tiers += [("offload", False)] + [("auto", True), ("offload", True)] * offloading
    for recomputation, cpu_offload in tiers:
        free = {"train.activation_checkpointing": recomputation, "parallel.cpu_offload": cpu_offload}
        free |= dict.fromkeys(_SETTLED_BY_THE_PLANNER, "auto")
        if found := [each for degrees in _layouts(job) if (each := _candidate_if_it_fits(job, free | degrees))]:
            return sorted(found, key=lambda each: each.plan.step_seconds)
    return []


def alternatives(job: Job) -> Iterator[Alternative]:
    """Yield what would make the run fit without offloading its weights: 4 bits, more ranks, or shorter examples."""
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
        shorter = assume(job.recipe, job.config, length, "")
        if found := candidates(dataclasses.replace(job, lengths=shorter), offloading=False):
            keys = {"dataset.max_seq_len": length} | found[0].keys
            yield Alternative("shorter examples", size, keys, found[0].plan.memory)
            break


def keys_of(job: Job, plan: Plan) -> Keys:
    """Return the overrides that give this plan when they follow the user's own."""
    layout, asked = plan.layout, job.config.parallel
    keys: Keys = {"parallel.dp_shard": layout.dp_shard}
    for name in ("dp_replicate", "cp", "tp", "cpu_offload"):
        if {getattr(layout, name), getattr(asked, name)} != {getattr(Layout, name)}:
            keys[f"parallel.{name}"] = getattr(layout, name)
    if asked.ep != "auto" or (job.model.sizes.experts and layout.shards > 1):
        keys["parallel.ep"] = layout.ep
    if asked.keep_gathered not in ("auto", plan.keep_gathered):
        keys["parallel.keep_gathered"] = plan.keep_gathered
    keys["train.activation_checkpointing"] = plan.recomputation
    if plan.tile_tokens:
        keys["train.tile_tokens"] = plan.tile_tokens
    return keys | {"train.micro_batch_tokens": plan.packing.micro_batch_tokens}


def _candidate_if_it_fits(job: Job, keys: Keys) -> Candidate | None:
    """Plan the job with these keys. Return None if that is refused, or leaves too little room."""
    try:
        plan, _ = job.changed(keys).plans()
    except UserError:  # the model cannot be split so, or another key of the user's rules it out
        return None
    if plan.memory + plan.routing_margin > COMFORTABLE * job.world.memory:
        return None
    return Candidate(keys_of(job, plan), plan)


def _layouts(job: Job) -> Iterator[Keys]:
    """Yield the degrees of HSDP, TP and CP to try. TP stays in a node, and a model's copy takes a node or more."""
    ranks, sizes = job.world.size, job.model.sizes
    divisors = [degree for degree in range(1, ranks + 1) if ranks % degree == 0]
    tensor = [tp for tp in divisors if tp <= NODE and sizes.kv_heads % tp == 0]
    context = [cp for cp in divisors if cp == 1 or job.lengths.work.longest >= _SHORTEST_SLICE * cp]
    shards = [each for each in divisors if each == ranks or each in (NODE, 4 * NODE)]
    for shard, tp, cp in itertools.product(reversed(shards), tensor, context[:4]):
        if shard % (tp * cp) == 0:
            yield {"parallel.dp_replicate": ranks // shard, "parallel.tp": tp, "parallel.cp": cp}
