"""The optimizer, and the learning rate as a function of the step."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ftkit.adapters.lora import fast_learners
from ftkit.config.schema import Config, OptimizerConfig
from ftkit.parallel.shard_optimizer import ShardOptimizer
from ftkit.plan.plan import Plan


def build_optimizer(
    parameters: Sequence[Tensor], config: OptimizerConfig, implementation: str, model: nn.Module | None = None
) -> ShardOptimizer:
    """LoRA+ needs the `model`, to tell the factors apart."""
    options: dict[str, Any] = {"fused": True} if implementation == "fused" else {"foreach": implementation == "foreach"}
    options |= {"lr": config.lr, "weight_decay": config.weight_decay}
    if model is None and config.lora_plus_ratio != 1:
        raise ValueError("optimizer.lora_plus_ratio needs build_optimizer's model")
    ratios: dict[Tensor, float] = dict.fromkeys([] if model is None else fast_learners(model), config.lora_plus_ratio)
    if config.name == "sgd":
        return ShardOptimizer(parameters, partial(torch.optim.SGD, **options), ratios)
    return ShardOptimizer(parameters, partial(torch.optim.AdamW, betas=config.betas, eps=config.eps, **options), ratios)


def scheduled_rate(config: Config, plan: Plan, done: int) -> float:
    return learning_rate(config.optimizer.lr, config.lr_scheduler.name, done, plan.warmup_steps, plan.steps)


def learning_rate(peak: float, shape: str, done: int, warmup: int, steps: int) -> float:
    """For the step after `done` steps. These are transformers' schedules: a warm-up starts at 0."""
    if done < warmup:
        return peak * done / warmup
    progress = (done - warmup) / max(1, steps - warmup)
    return peak * {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[shape]
