"""LoRA fine-tuning that gives the same result on every layout. docs/python.md describes the names here."""

import importlib
from typing import TYPE_CHECKING, Any

from ftkit.errors import UserError

if TYPE_CHECKING:
    from ftkit.api import LoraModel, Step, lora_model

__all__ = ["LoraModel", "Step", "UserError", "lora_model"]


def __getattr__(name: str) -> Any:
    """torch is imported on first use, so that the commands' help is instant."""
    if name not in __all__:
        raise AttributeError(f"module 'ftkit' has no attribute {name!r}")
    return getattr(importlib.import_module("ftkit.api"), name)
