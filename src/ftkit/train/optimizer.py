"""The optimizer, and the learning rate as a function of the step."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from ftkit.config.schema import Config, OptimizerConfig
from ftkit.plan.plan import Plan


def build_optimizer(parameters: Sequence[Any], config: OptimizerConfig, implementation: str) -> torch.optim.Optimizer:
    # A `foreach` or `fused` kernel takes the DTensors of one mesh at a time.
    by_mesh = defaultdict(list)
    for parameter in parameters:
        by_mesh[parameter.device_mesh].append(parameter)
    groups = [{"params": members} for members in by_mesh.values()]
    options: dict[str, Any] = {"fused": True} if implementation == "fused" else {"foreach": implementation == "foreach"}
    if config.name == "sgd":
        return torch.optim.SGD(groups, config.lr, weight_decay=config.weight_decay, **options)
    return torch.optim.AdamW(groups, config.lr, config.betas, config.eps, config.weight_decay, **options)


def scheduled_rate(config: Config, plan: Plan, done: int) -> float:
    return learning_rate(config.optimizer.lr, config.lr_scheduler.name, done, plan.warmup_steps, plan.steps)


def learning_rate(peak: float, shape: str, done: int, warmup: int, steps: int) -> float:
    """For the step after `done` steps. These are transformers' schedules: a warm-up starts at 0."""
    if done < warmup:
        return peak * done / warmup
    progress = (done - warmup) / max(1, steps - warmup)
    return peak * {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[shape]
