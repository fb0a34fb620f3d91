"""`make_plan`: a pure function, so that every rank and a dry run come to the same plan."""

from collections.abc import Mapping
from types import MappingProxyType

import torch

from ftkit.adapters.targets import choose_targets
from ftkit.config.schema import Config
from ftkit.data.packing import Packing
from ftkit.errors import UserError
from ftkit.models.attention.backends import BACKENDS
from ftkit.models.description import ModelDescription
from ftkit.plan import kernels
from ftkit.plan.fitting import fit
from ftkit.plan.flops import needed_flops
from ftkit.plan.layout import choose_layout
from ftkit.plan.memory import memory_model
from ftkit.plan.plan import Choices, Layout, Plan
from ftkit.plan.workload import Workload, training_order
from ftkit.runtime.world import World

FAST_PATH, GROUPED_KERNEL = "fast path", "grouped matmul"
_WARMUP = 0.03
_WORTH_SHARING = 0.15  # on an accelerator, where gathering keys costs about as much as a few header tokens save


def make_plan(
    config: Config,
    model: ModelDescription,
    work: Workload,
    world: World,
    distrusted: Mapping[str, str] = MappingProxyType({}),
) -> Plan:
    """`distrusted` holds what the self-check has ruled out, `FAST_PATH`, `GROUPED_KERNEL` or a backend, and why."""
    choices = Choices()
    targets = choose_targets(config.lora, config.model, model.candidates, work.added_tokens)
    dtype = _choose_dtype(config, model, world, choices)
    obstacles = kernels.backend_obstacles(model, dtype, world.device, distrusted, world.elsewhere)
    plain_because = _plain_because(config, model, obstacles, distrusted)
    fast = plain_because is None
    choices.settle("path", "fast" if fast else "plain", plain_because or "packed, with fused projections and loss")
    if targets.tokens and not fast:
        raise UserError(f"dataset.added_tokens cannot be trained on this model: {plain_because}.")
    layout = choose_layout(config.parallel, model, world.size, plain_because, choices)
    if config.model.quantization:
        _check_four_bits(model, layout, fast)
    if plain_because is None:
        attention = kernels.choose_attention(config, obstacles, world.device, choices)
    else:
        attention = kernels.choose_plain_attention(config, model, plain_because, distrusted, choices)

    together = _choose_packing(config, model, work, plain_because, choices)
    sharing = _choose_sharing(config, model, work, world, together, choices)
    memory = memory_model(config, model, targets, layout, dtype, fast, world, work.image_share)
    fitted = fit(config, memory, world.memory - work.held_bytes, work, together, sharing, choices)
    steps, warmup = _choose_length(config, work, choices)

    tokens = steps * min(config.train.global_batch_size, work.examples) * work.mean_length * (1 - work.shared * sharing)
    adapted = len(set(targets.linears) & set(model.candidates.language)) / max(1, len(model.candidates.language))
    flops = needed_flops(model.sizes, config.lora.rank, adapted)
    work_of_a_rank = flops.per_token * tokens / world.size
    mode = kernels.choose_compile(config, attention, plain_because, layout, fitted, world, work_of_a_rank, choices)
    multiple, longest, most_spans = layout.cp * layout.tp, max(2, work.longest_sequence), None
    sizes: tuple[int, ...] = ()
    if mode == "reduce-overhead" or work.fixed_sizes or (fast and BACKENDS[attention].needs_fixed_sizes):
        filled = min(fitted.micro_batch_tokens, config.train.global_batch_size * work.longest) if together else 0
        sizes = choices.settle("micro-batch sizes", kernels.fixed_sizes(max(filled, work.longest), multiple), "fixed")
    if mode == "reduce-overhead":
        # Each example and each run of padding, cut at every chunk.
        chunk = getattr(model.text_config, "attention_chunk_size", None) or sizes[-1]
        most_spans = config.train.global_batch_size * work.sides + sizes[-1] // chunk + sizes[-1] // longest + 1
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
        keep_gathered=fitted.keep_gathered,
        compile=mode,
        most_spans=most_spans,
        grouped_kernel=GROUPED_KERNEL not in distrusted,
        optimizer=_choose_optimizer(config, world, choices),
        steps=steps,
        warmup_steps=warmup,
        flops=flops,
        memory=fitted.memory + work.held_bytes,
        choices=tuple(choices),
        resting_memory=memory.fixed(fitted.keep_gathered),
    )


def _choose_dtype(config: Config, model: ModelDescription, world: World, choices: Choices) -> torch.dtype:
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
    dtype: torch.dtype = getattr(torch, choices.settle("model.dtype", name, reason))
    return dtype


def _plain_because(
    config: Config, model: ModelDescription, obstacles: Mapping[str, str | None], distrusted: Mapping[str, str]
) -> str | None:
    if reason := model.plain_because or distrusted.get(FAST_PATH):
        return reason
    if not model.listed and config.train.self_check == "off":
        return "ftkit does not list its family, and train.self_check is off"
    return "no attention backend can run it here" if all(obstacles.values()) else None


def _choose_packing(
    config: Config, model: ModelDescription, work: Workload, plain_because: str | None, choices: Choices
) -> bool:
    obstacle = plain_because or work.apart_because
    if model.rope_changes_after is not None and work.longest_sequence > model.rope_changes_after:
        obstacle = f"past {model.rope_changes_after:,} tokens, its RoPE depends on the longest example in the batch"
        if config.parallel.cp > 1:
            raise UserError(f"parallel.cp cannot split this model: {obstacle}. Lower dataset.max_seq_len to that.")
    wanted = config.dataset.packing
    if wanted is True and obstacle:
        raise UserError(f"dataset.packing=true cannot keep this model's examples apart: {obstacle}. Use auto.")
    if wanted != "auto":
        return choices.settle("dataset.packing", wanted)
    return choices.settle("dataset.packing", not obstacle, obstacle or "no padding; examples do not see each other")


def _choose_sharing(
    config: Config, model: ModelDescription, work: Workload, world: World, together: bool, choices: Choices
) -> bool:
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
        return choices.settle("dataset.share_prefixes", wanted)
    worthwhile = world.device.type == "cpu" or work.shared >= _WORTH_SHARING
    reason = obstacle or f"common prefixes are {'' if worthwhile else 'only '}{work.shared:.0%} of the tokens"
    return choices.settle("dataset.share_prefixes", worthwhile and not obstacle, reason)


def _choose_length(config: Config, work: Workload, choices: Choices) -> tuple[int, int]:
    train = config.train
    if train.max_steps is not None:
        steps = choices.settle("steps", train.max_steps, "train.max_steps")
    else:
        order = training_order(config, work.examples)
        reason = f"{train.epochs} × {order.epoch_size:,} examples, {train.global_batch_size} a step"
        left = order.steps_to_finish(train.epochs, work.done.position)
        steps = choices.settle("steps", work.done.step + left, reason)
    if config.lr_scheduler.warmup_steps != "auto":
        return steps, choices.settle("lr_scheduler.warmup_steps", config.lr_scheduler.warmup_steps)
    return steps, choices.settle("lr_scheduler.warmup_steps", round(_WARMUP * steps), f"{_WARMUP:.0%} of the steps")


def _choose_optimizer(config: Config, world: World, choices: Choices) -> str:
    device = "cpu" if config.parallel.cpu_offload else world.device.type
    fusable = device in ("cpu", "cuda", "xpu") and config.optimizer.name == "adamw"
    if (wanted := config.optimizer.implementation) == "fused" and not fusable:
        raise UserError(
            f"optimizer.implementation=fused has no {config.optimizer.name} kernel on {device}. Use foreach."
        )
    if wanted != "auto":
        return choices.settle("optimizer.implementation", wanted)
    return choices.settle(
        "optimizer.implementation", "fused" if fusable else "foreach", f"the fewest kernels on {device}"
    )


def _check_four_bits(model: ModelDescription, layout: Layout, fast: bool) -> None:
    """Older FSDP takes floating parameters only. Bytes disguised as floats would lose their NaNs' bits in a copy."""
    cut = layout.dp_shard * layout.cp > 1 or (model.sizes.experts and layout.shards > layout.ep)
    if (cut or layout.cpu_offload or not fast) and torch.__version__ < "2.13":
        raise UserError(
            f"Sharding or offloading four-bit weights needs torch 2.13 or later, and this is {torch.__version__}. "
            "Upgrade it. On the fast path, one rank and TP alone work without."
        )
