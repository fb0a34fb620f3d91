"""`make_plan`, which resolves every `auto`. It is a pure function, so all ranks and a dry run get the same plan."""

import dataclasses
import math
from collections.abc import Mapping
from types import MappingProxyType

import torch

from ftkit.adapters.quantisation.layers import how_it_is_held
from ftkit.adapters.targets import choose_targets
from ftkit.config.schema import Config
from ftkit.data.batching.packing import Packing
from ftkit.errors import UserError
from ftkit.kernels.attention.backends import BACKENDS
from ftkit.models.description import ModelDescription
from ftkit.plan import kernels
from ftkit.plan.flops import needed_flops
from ftkit.plan.generation import plan_generation
from ftkit.plan.layout import possible_layouts
from ftkit.plan.memory import MemoryModel, memory_model
from ftkit.plan.plan import Choices, Layout, Plan
from ftkit.plan.strategy import choose_strategy
from ftkit.plan.workload import Workload, training_order
from ftkit.runtime.world import World

FAST_PATH, GROUPED_KERNEL, STORED_FORMAT = "fast path", "grouped matmul", "stored format"
_WARMUP = 0.03
_WORTH_SHARING = 0.15  # on an accelerator, where gathering keys costs about as much as a few header tokens save


def make_plan(
    config: Config,
    model: ModelDescription,
    work: Workload,
    world: World,
    ruled_out: Mapping[str, str] = MappingProxyType({}),
) -> Plan:
    """Plan a run, or raise a `UserError` for keys that cannot work.

    `ruled_out` maps what the self-check has rejected, a backend or one of the names above, to the reason.
    """
    choices = Choices()
    targets = choose_targets(config.lora, config.model, model.candidates, work.added_tokens)
    dtype = _choose_dtype(config, model, world, choices)
    if (stored := model.candidates.quantisation) is not None:
        targets = dataclasses.replace(targets, dequantises=targets.dequantises or STORED_FORMAT in ruled_out)
        choices.record("base weights", *how_it_is_held(stored, targets, ruled_out.get(STORED_FORMAT)))
    obstacles = kernels.backend_obstacles(model, dtype, world.device, ruled_out, world.elsewhere, work.image_share > 0)
    plain_because = _plain_because(config, model, obstacles, ruled_out)
    fast = plain_because is None
    choices.record("path", "fast" if fast else "plain", plain_because or "packed, with fused projections and loss")
    if targets.tokens and not fast:
        raise UserError(f"dataset.added_tokens cannot be trained on this model: {plain_because}.")
    if isinstance(config.train.tile_tokens, int) and not fast:
        raise UserError(f"train.tile_tokens cannot split this model's layers: {plain_because}. Use auto.")
    layouts = possible_layouts(config.parallel, model, world.size, plain_because, choices)
    if config.train.compile == "reduce-overhead" and world.device.type == "cpu":  # it takes experts there, but no EP
        layouts = layouts[:1]
    if plain_because is None:
        attention = kernels.choose_attention(config, obstacles, world.device, choices)
    else:
        attention = kernels.choose_plain_attention(config, model, plain_because, ruled_out, choices)

    together = _choose_packing(config, model, work, plain_because, choices)
    sharing = _choose_prefix_sharing(config, model, work, world, together, choices)
    adapted = len(set(targets.linears) & set(model.candidates.language)) / max(1, len(model.candidates.language))
    flops = needed_flops(model.sizes, config.lora.rank, adapted)

    def memory_of(layout: Layout) -> MemoryModel:
        return memory_model(config, model, targets, layout, dtype, fast, world, work.image_share)

    room = world.memory - (held := work.held_on(world))
    memory, fitted, seconds, _ = choose_strategy(
        config, layouts, memory_of, room, work, together, sharing, flops, choices
    )
    layout = memory.layout
    if memory.parts.quantised and any(memory.gathered_each_pass(fitted.keep_gathered)) and not _fsdp_takes_bytes():
        obstacle = f"quantised weights needs torch 2.13 or later, and this is {torch.__version__}"
        if targets.quantised:
            raise UserError(
                f"Sharding or offloading {obstacle}. Upgrade it. With parallel.keep_gathered=true they stay whole on "
                "each rank, which works without."
            )
        return make_plan(config, model, work, world, {**ruled_out, STORED_FORMAT: f"sharding {obstacle}"})
    generation = plan_generation(model, memory, fitted.keep_gathered, room, work, world.device.type, choices)
    if generation.peak_bytes:
        generation = dataclasses.replace(generation, peak_bytes=generation.peak_bytes + held)
    steps, warmup = _choose_steps(config, work, choices)

    tokens = steps * work.step_examples(config.train.global_batch_size) * work.mean_length * (1 - work.shared * sharing)
    work_of_a_rank = flops.per_token * tokens / world.size
    mode = kernels.choose_compile(config, attention, plain_because, memory, fitted, world, work_of_a_rank, choices)
    multiple = layout.tp * (2 * layout.cp if layout.cp > 1 else 1)  # a CP rank takes two runs of tokens
    longest, most_spans = max(2, work.longest_sequence), None
    sizes: tuple[int, ...] = ()
    if mode == "reduce-overhead" or work.fixed_sizes or (fast and BACKENDS[attention].needs_fixed_sizes):
        examples = config.train.global_batch_size * work.samples
        filled = min(fitted.micro_batch_tokens, examples * work.longest) if together else 0
        sizes = choices.record("micro-batch sizes", kernels.fixed_sizes(max(filled, work.longest), multiple), "fixed")
    if mode == "reduce-overhead":
        # Each example and each run of padding, cut at every chunk.
        chunk = getattr(model.text_config, "attention_chunk_size", None) or sizes[-1]
        most_spans = examples * work.sides + sizes[-1] // chunk + sizes[-1] // longest + 1
    return Plan(
        layout=layout,
        dtype=dtype,
        fast=fast,
        attention=attention,
        targets=targets,
        packing=Packing(
            fitted.micro_batch_tokens, together, sharing, multiple, sizes, longest, work.sides, not model.bidirectional
        ),
        longest=longest,
        recomputation=fitted.recomputation,
        tile_tokens=fitted.tile_tokens,
        keep_gathered=fitted.keep_gathered,
        shard_optimizer=memory.shards_optimizer(fitted.keep_gathered),
        compile=mode,
        most_spans=most_spans,
        wide_attention=kernels.choose_wide_attention(model, attention, bool(mode), choices) if fast else None,
        scan=kernels.choose_scan(model, dtype, world, ruled_out, choices) if fast else None,
        has_images=work.image_share > 0,
        grouped_kernel=GROUPED_KERNEL not in ruled_out,
        generation=generation,
        optimizer=_choose_optimizer(config, world, choices),
        steps=steps,
        warmup_steps=warmup,
        flops=flops,
        memory=max(fitted.memory + held, generation.peak_bytes),
        choices=tuple(choices),
        resting_memory=memory.fixed(fitted.keep_gathered),
        routing_margin=fitted.routing_margin,
        step_seconds=seconds,
    )


def _choose_dtype(config: Config, model: ModelDescription, world: World, choices: Choices) -> torch.dtype:
    """Resolve `model.dtype`: bfloat16 where the device is fast in it or float32 would not fit, and else float32.

    A CPU keeps a model that is stored in float32 as it is.
    """
    if config.model.dtype != "auto":
        name, reason = config.model.dtype, "as asked"
    elif world.fast_bfloat16 and world.device.type == "cpu" and model.config.dtype in (None, torch.float32):
        name, reason = "float32", "as the model is stored"
    elif world.fast_bfloat16:
        name, reason = "bfloat16", f"this {world.device.type} device has bfloat16 instructions"
    elif 4 * model.sizes.parameters / world.size > world.memory / 2:
        name, reason = "bfloat16", "float32 would take over half of the memory"
    else:
        name, reason = "float32", f"this {world.device.type} device has no bfloat16 instructions"
    dtype: torch.dtype = getattr(torch, choices.record("model.dtype", name, reason))
    return dtype


def _plain_because(
    config: Config, model: ModelDescription, obstacles: Mapping[str, str | None], ruled_out: Mapping[str, str]
) -> str | None:
    """Return why the model must take the plain path, or None if it can take the fast one."""
    if reason := model.plain_because or ruled_out.get(FAST_PATH):
        return reason
    if not model.listed and config.train.self_check == "off":
        return "ftkit does not list its family, and train.self_check is off"
    return "no attention backend can run it here" if all(obstacles.values()) else None


def _choose_packing(
    config: Config, model: ModelDescription, work: Workload, plain_because: str | None, choices: Choices
) -> bool:
    """Resolve `dataset.packing`: whether a micro-batch holds several examples."""
    obstacle = plain_because or work.apart_because
    if model.rope_changes_after is not None and work.longest_sequence > model.rope_changes_after:
        obstacle = f"past {model.rope_changes_after:,} tokens, its RoPE depends on the longest example in the batch"
        if config.parallel.cp > 1:
            raise UserError(f"parallel.cp cannot split this model: {obstacle}. Lower dataset.max_seq_len to that.")
    wanted = config.dataset.packing
    if wanted is True and obstacle:
        raise UserError(f"dataset.packing=true cannot keep this model's examples apart: {obstacle}. Use auto.")
    if wanted != "auto":
        return choices.record("dataset.packing", wanted)
    return choices.record("dataset.packing", not obstacle, obstacle or "no padding; examples do not see each other")


def _choose_prefix_sharing(
    config: Config, model: ModelDescription, work: Workload, world: World, together: bool, choices: Choices
) -> bool:
    """Resolve `dataset.share_prefixes`: whether tokens that begin several examples are computed once."""
    obstacle = None
    if not together:
        obstacle = "examples are not packed"
    elif model.bidirectional:
        obstacle = "in an encoder, the first tokens depend on those that follow"
    elif config.lora.dropout or model.has_dropout:
        obstacle = "with dropout, each example needs masks of its own"
    elif config.train.compile == "reduce-overhead":
        obstacle = "reduce-overhead needs attention metadata of a fixed size"
    wanted = config.dataset.share_prefixes
    if wanted is True and obstacle:
        raise UserError(f"dataset.share_prefixes=true cannot work: {obstacle}. Use auto.")
    if wanted != "auto":
        return choices.record("dataset.share_prefixes", wanted)
    worthwhile = world.device.type == "cpu" or work.shared >= _WORTH_SHARING
    reason = obstacle or f"common prefixes are {'' if worthwhile else 'only '}{work.shared:.0%} of the tokens"
    return choices.record("dataset.share_prefixes", worthwhile and not obstacle, reason)


def _choose_steps(config: Config, work: Workload, choices: Choices) -> tuple[int, int]:
    """Return the run's number of steps, and of warm-up steps."""
    train = config.train
    if train.max_steps is not None:
        steps = choices.record("steps", train.max_steps, "train.max_steps")
    else:
        order = training_order(config, work.examples)
        reason = f"{train.epochs} × {order.epoch_size:,} examples, {train.global_batch_size} a step"
        left = order.steps_to_finish(train.epochs, work.done.position)
        steps = choices.record("steps", work.done.step + left, reason)
    if config.lr_scheduler.warmup_steps != "auto":
        return steps, choices.record("lr_scheduler.warmup_steps", config.lr_scheduler.warmup_steps)
    ratio = config.lr_scheduler.warmup_ratio
    warmup = round(_WARMUP * steps) if ratio is None else math.ceil(round(ratio * steps, 6))
    reason = f"{100 * (_WARMUP if ratio is None else ratio):g}% of the steps"
    return steps, choices.record("lr_scheduler.warmup_steps", warmup, reason)


def _choose_optimizer(config: Config, world: World, choices: Choices) -> str:
    """Resolve `optimizer.implementation`."""
    device = "cpu" if config.parallel.cpu_offload else world.device.type
    fusable = device in ("cpu", "cuda", "xpu") and config.optimizer.name == "adamw"
    if (wanted := config.optimizer.implementation) == "fused" and not fusable:
        raise UserError(
            f"optimizer.implementation=fused has no {config.optimizer.name} kernel on {device}. Use foreach."
        )
    if wanted != "auto":
        return choices.record("optimizer.implementation", wanted)
    return choices.record(
        "optimizer.implementation", "fused" if fusable else "foreach", f"the fewest kernels on {device}"
    )


def _fsdp_takes_bytes() -> bool:
    """Return whether FSDP can shard uint8 parameters, which hold quantised weights.

    Older releases take floating-point ones only, and bytes viewed as floats would lose their NaNs' bits in a copy.
    """
    return torch.__version__ >= "2.13"
