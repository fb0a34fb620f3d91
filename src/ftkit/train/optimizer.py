"""The optimizer, and the learning rate as a function of the step."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ftkit.config.schema import Config, OptimizerConfig
from ftkit.parallel.shard_optimizer import ShardOptimizer
from ftkit.plan.plan import Plan


def build_optimizer(parameters: Sequence[Tensor], config: OptimizerConfig, implementation: str) -> ShardOptimizer:
    options: dict[str, Any] = {"fused": True} if implementation == "fused" else {"foreach": implementation == "foreach"}
    options |= {"lr": config.lr, "weight_decay": config.weight_decay}
    if config.name == "sgd":
        return ShardOptimizer(parameters, partial(torch.optim.SGD, **options))
    return ShardOptimizer(parameters, partial(torch.optim.AdamW, betas=config.betas, eps=config.eps, **options))


def scheduled_rate(config: Config, plan: Plan, done: int) -> float:
    return learning_rate(config.optimizer.lr, config.lr_scheduler.name, done, plan.warmup_steps, plan.steps)


def learning_rate(peak: float, shape: str, done: int, warmup: int, steps: int) -> float:
    """For the step after `done` steps. These are transformers' schedules: a warm-up starts at 0."""
    if done < warmup:
        return peak * done / warmup
    progress = (done - warmup) / max(1, steps - warmup)
    return peak * {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[shape]
