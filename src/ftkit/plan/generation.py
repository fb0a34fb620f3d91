"""Planning generation: the room for the KV cache, and what each token will cost beyond its own compute."""

import dataclasses
import math

from ftkit.models.description import ModelDescription
from ftkit.plan.fitting import USABLE, WeightsTooLarge
from ftkit.plan.memory import MemoryModel
from ftkit.plan.plan import Choices, GenerationPlan
from ftkit.plan.workload import Workload
from ftkit.runtime.device import GIB

# On a CPU and on an accelerator: past these, more at a time is no faster.
_PREFILL_TOKENS = (2048, 8192)
_BATCH_SIZE = (128, 256)
_SAMPLING_TENSORS = 6  # of the logits' size, in float32


def plan_generation(
    model: ModelDescription,
    memory: MemoryModel,
    keep_gathered: bool,
    size: int,
    work: Workload,
    device_type: str,
    choices: Choices,
) -> GenerationPlan:
    """Return the plan for generating what `work` asks for. `size` is a rank's memory.

    Generation runs between steps, so its cache takes the memory that activations have during one.
    """
    sizes, layout = model.sizes, memory.layout
    prefill_tokens, gathered = _PREFILL_TOKENS[memory.on_accelerator], sum(memory.gathered_each_pass(keep_gathered))
    longest = work.generation.longest if work.generation else work.longest_sequence
    beside = memory.without_gradients(max(prefill_tokens, longest), keep_gathered)
    states = sum(
        memory.element * layer.channels * layer.width + 4 * math.prod(layer.state_shape or [0])
        for layer in model.recurrent
    )
    in_step = bool(gathered) or layout.ep > 1
    # Experts' group sizes and a RoPE that depends on the length are read on the host.
    is_static = memory.fast and not sizes.experts and model.rope_changes_after is None
    plan = GenerationPlan(
        cache_bytes=max(0, int(USABLE * size) - beside),
        token_bytes=memory.element * sizes.cached_values // layout.tp,
        sequence_bytes=states // layout.tp + _SAMPLING_TENSORS * 4 * sizes.vocabulary,
        batch_size=_BATCH_SIZE[memory.on_accelerator],
        prefill_tokens=prefill_tokens,
        in_step=in_step,
        cuda_graphs=device_type == "cuda" and is_static and not in_step and layout.tp == 1,
        rope_changes_after=model.rope_changes_after,
    )
    if work.generation is None:
        return plan

    one = plan.sequence_bytes + longest * plan.token_bytes
    if (lacking := one + memory.weights(keep_gathered) - size) > 0:
        raise WeightsTooLarge(
            f"Out of memory: the KV cache of one sequence of {longest:,} tokens takes {one / GIB:.1f} GiB beside the "
            f"weights, and a rank has {size / GIB:.1f} GiB. Generate fewer tokens, or add ranks and parallel.tp.",
            lacking,
        )
    copies = layout.dp_replicate * layout.dense_shards
    count = min(-(-work.generation.sequences // copies), plan.batch_size, plan.sequences_that_fit(longest))
    reason = f"sequences at a time on a rank, whose KV cache takes up to {count * one / GIB:.2g} GiB"
    if gathered:
        reason += f"; the weights are not resident, so each token gathers {gathered / GIB:.2g} GiB of them"
    choices.record("generation", count, reason + "; CUDA graphs" * plan.cuda_graphs)
    return dataclasses.replace(plan, peak_bytes=beside + count * one)
