"""LoRA fine-tuning that gives the same result on every layout.

docs/python.md describes the names that train a model, and docs/extending.md those that a recipe uses.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ftkit.errors import UserError

if TYPE_CHECKING:
    from ftkit.api import LoraModel, RunResult, Step, finetune, generate, lora_model
    from ftkit.batch import Batch
    from ftkit.config.fields import Holds, key
    from ftkit.config.grpo import GrpoConfig
    from ftkit.config.objectives import ClassifierConfig, DpoConfig, KdConfig, MlmConfig, RewardConfig
    from ftkit.data.example import Example
    from ftkit.models.network import Outputs
    from ftkit.objectives.classification import ClassificationLoss
    from ftkit.objectives.context import FrozenModel, RunContext, Setup
    from ftkit.objectives.dpo import PreferenceLoss
    from ftkit.objectives.grpo import PolicyGradientLoss
    from ftkit.objectives.kd import DistillationLoss
    from ftkit.objectives.mlm import MaskedTokenLoss
    from ftkit.objectives.objective import Objective
    from ftkit.objectives.reward import RewardLoss
    from ftkit.objectives.sft import NextTokenLoss
    from ftkit.recipe import Recipe
    from ftkit.scorers.reward_model import RewardModel

_NAMES_BY_MODULE = {
    "api": ("LoraModel", "RunResult", "Step", "finetune", "generate", "lora_model"),
    "batch": ("Batch",),
    "config.fields": ("Holds", "key"),
    "config.grpo": ("GrpoConfig",),
    "config.objectives": ("ClassifierConfig", "DpoConfig", "KdConfig", "MlmConfig", "RewardConfig"),
    "data.example": ("Example",),
    "models.network": ("Outputs",),
    "objectives.classification": ("ClassificationLoss",),
    "objectives.context": ("FrozenModel", "RunContext", "Setup"),
    "objectives.dpo": ("PreferenceLoss",),
    "objectives.grpo": ("PolicyGradientLoss",),
    "objectives.kd": ("DistillationLoss",),
    "objectives.mlm": ("MaskedTokenLoss",),
    "objectives.objective": ("Objective",),
    "objectives.reward": ("RewardLoss",),
    "objectives.sft": ("NextTokenLoss",),
    "recipe": ("Recipe",),
    "scorers.reward_model": ("RewardModel",),
}

__all__ = [
    "Batch",
    "ClassificationLoss",
    "ClassifierConfig",
    "DistillationLoss",
    "DpoConfig",
    "Example",
    "FrozenModel",
    "GrpoConfig",
    "Holds",
    "KdConfig",
    "LoraModel",
    "MaskedTokenLoss",
    "MlmConfig",
    "NextTokenLoss",
    "Objective",
    "Outputs",
    "PolicyGradientLoss",
    "PreferenceLoss",
    "Recipe",
    "RewardConfig",
    "RewardLoss",
    "RewardModel",
    "RunContext",
    "RunResult",
    "Setup",
    "Step",
    "UserError",
    "finetune",
    "generate",
    "key",
    "lora_model",
]


def __getattr__(name: str) -> Any:
    """Import a public name on its first use. Most need torch, and the commands' help should be instant."""
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"ftkit.{module}"), name)
    raise AttributeError(f"module 'ftkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
