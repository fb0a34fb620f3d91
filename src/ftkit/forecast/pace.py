"""A rough time for a step. It only ranks layouts against each other, and is never shown."""

from typing import NamedTuple

from ftkit.forecast.job import Job
from ftkit.plan.memory import memory_model
from ftkit.plan.plan import Plan

NODE = 8  # devices that are taken to share a fast link


class _Rates(NamedTuple):
    flops: float
    in_node: float  # bytes a second
    between_nodes: float
    to_host: float
    half_busy: int  # tokens in a micro-batch at which matmuls reach half of their rate


_ACCELERATOR = _Rates(4e14, 2e11, 3e10, 2e10, 256)
_CPU = _Rates(1e11, 1e9, 1e9, 1e10, 32)
_FORWARD_AGAIN = {False: 0.0, "selective": 0.1, True: 0.5, "offload": 0.55}  # as a share of the step's other work
_UNEVEN_ROUTING = 0.1  # under EP every rank waits for the one with the busiest experts
_UNHIDDEN = 0.15  # of whichever is shorter, the compute or the gathers that run beside it


def step_seconds(job: Job, plan: Plan) -> float:
    layout, sizes, work, element = plan.layout, job.model.sizes, job.lengths.work, plan.dtype.itemsize
    rates = _ACCELERATOR if job.on_accelerator else _CPU

    def exchange(size: float, ranks: int, span: int) -> float:
        return size * (1 - 1 / ranks) / (rates.in_node if span <= NODE else rates.between_nodes)

    examples = -(-min(job.config.train.global_batch_size, work.examples) // layout.data_parallel)
    at_once = max(1, plan.packing.micro_batch_tokens // work.mean_length) if plan.packing.together else 1
    rounds = -(-examples // at_once)
    tokens = examples * work.mean_length / layout.cp / layout.tp
    # Under CP the last rank has the most keys.
    keys = work.mean_length / work.sides * (1 - 0.5 / layout.cp)
    flops = tokens * (plan.flops.per_token + plan.flops.per_label + plan.flops.per_pair * keys)
    compute = flops / rates.flops * (1 + rates.half_busy * rounds / tokens) * (1 + _FORWARD_AGAIN[plan.recomputation])
    compute *= 1 + _UNEVEN_ROUTING * (layout.ep > 1)

    gathered = memory_model(job.config, job.model, plan.targets, layout, plan.dtype, plan.fast, job.world).gathered
    routed = sizes.expert_parameters / layout.ep
    routed /= routed + (sizes.parameters - sizes.expert_parameters) / layout.tp
    gather = exchange(gathered * (1 - routed), layout.dp_shard * layout.cp, layout.shards)
    gather += exchange(gathered * routed, layout.shards // layout.ep, layout.shards)
    gather += layout.cpu_offload * element * sizes.parameters / layout.shards / rates.to_host
    gathers = gather * (1 if plan.keep_gathered else 2 * rounds)

    states = (3 if plan.recomputation else 2) * sizes.layers * tokens * element
    waiting = (
        exchange(4 * states * sizes.hidden * layout.tp, layout.tp, layout.tp)
        + exchange(2 * states * sizes.hidden * sizes.experts_per_token, layout.ep, layout.ep)
        + exchange(2 * states * sizes.kv_heads * sizes.head_size * layout.cp, layout.cp, layout.cp * layout.tp)
    )
    return max(compute, gathers) + _UNHIDDEN * min(compute, gathers) + waiting
