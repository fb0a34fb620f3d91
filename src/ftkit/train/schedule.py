"""The learning rate as a function of the step."""

import math

from ftkit.config.schema import Config
from ftkit.plan.plan import Plan


def scheduled_rate(config: Config, plan: Plan, done: int) -> float:
    """Return a run's learning rate for the step after `done` steps."""
    return learning_rate(config.optimizer.lr, config.lr_scheduler.name, done, plan.warmup_steps, plan.steps)


def learning_rate(peak: float, shape: str, done: int, warmup: int, steps: int) -> float:
    """Return the rate of the step after `done` steps. These are transformers' schedules: a warm-up starts at 0."""
    if done < warmup:
        return peak * done / warmup
    progress = (done - warmup) / max(1, steps - warmup)
    return peak * {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[shape]
