"""The cost model: a rough time for a step. It only ranks settings, for `auto` and `ftkit plan` alike."""

from typing import NamedTuple

from ftkit.plan.fitting import Fit
from ftkit.plan.flops import Flops
from ftkit.plan.memory import MemoryModel
from ftkit.plan.workload import Workload

NODE = 8  # devices that are taken to share a fast link


class _Rates(NamedTuple):
    """The assumed speeds of a device and of its links."""

    flops: float
    in_node: float  # bytes a second
    between_nodes: float
    to_host: float
    half_busy: int  # tokens in a micro-batch at which matmuls reach half of their rate


_ACCELERATOR = _Rates(4e14, 2e11, 3e10, 2e10, 256)
_CPU = _Rates(1e11, 1e9, 1e9, 1e10, 32)
_FORWARD_AGAIN = {False: 0.0, "selective": 0.1, True: 0.5, "offload": 0.55}  # as a share of the step's other work
_TILED = 0.3  # likewise: the MLPs run once more
_UNEVEN_ROUTING = 0.1  # under EP every rank waits for the one with the busiest experts
# Of whichever is shorter, the compute or the gathers that run beside it: they compete for cores and memory bandwidth.
_UNHIDDEN = 0.3


def step_seconds(memory: MemoryModel, fit: Fit, work: Workload, batch_size: int, together: bool, flops: Flops) -> float:
    """Estimate one rank's time for a step of `batch_size` examples, which are packed if `together`."""
    layout, sizes = memory.layout, memory.sizes
    rates = _ACCELERATOR if memory.on_accelerator else _CPU

    def gather_seconds(size: float, ranks: int, span: int) -> float:
        """Return the time of an all-gather of `size` bytes among `ranks`, within `span` neighbouring ranks."""
        return size * (1 - 1 / ranks) / (rates.in_node if span <= NODE else rates.between_nodes)

    examples = -(-work.step_examples(batch_size) // layout.data_parallel)
    at_once = max(1, fit.micro_batch_tokens // work.mean_length) if together else 1
    micro_batches = -(-examples // at_once)
    tokens = examples * work.mean_length / layout.cp / layout.tp
    keys = work.mean_length / work.sides / 2
    compute = tokens * (flops.per_token + flops.per_label + flops.per_pair * keys) / rates.flops
    underuse = 1 + rates.half_busy * micro_batches / tokens
    recomputed = 1 + _FORWARD_AGAIN[fit.recomputation] + _TILED * bool(fit.tile_tokens)
    compute *= underuse * recomputed
    compute *= 1 + _UNEVEN_ROUTING * (layout.ep > 1)

    # Weights that do not stay are gathered for each forward pass, and again for each backward pass.
    dense, experts = memory.gathered_each_pass(fit.keep_gathered)
    gather = gather_seconds(dense, layout.dense_shards, layout.shards)
    gather += gather_seconds(experts, layout.expert_shards, layout.shards)
    gather += layout.cpu_offload * (dense / layout.dense_shards + experts / layout.expert_shards) / rates.to_host
    gathers = 2 * micro_batches * gather

    # Nothing hides these: the layers' own collectives, and the all-reduce of the gradients.
    states = (3 if fit.recomputation else 2) * sizes.layers * tokens * memory.element
    ranks, trained = layout.dp_replicate * layout.shards, memory.trained
    exposed = (
        gather_seconds(4 * states * sizes.hidden * layout.tp, layout.tp, layout.tp)
        + gather_seconds(2 * states * sizes.hidden * sizes.experts_per_token, layout.ep, layout.ep)
        + gather_seconds(2 * states * sizes.kv_heads * sizes.head_size * layout.cp, layout.cp, layout.cp * layout.tp)
        + gather_seconds(2 * 4 * trained.dense, ranks, ranks)
        + gather_seconds(2 * 4 * trained.experts, ranks // layout.ep, ranks)
    )
    exposed += gather * (work.generation.passes_each_step if work.generation else 0)  # a token's compute hides nothing
    return max(compute, gathers) + _UNHIDDEN * min(compute, gathers) + exposed
