"""The Python API: `finetune` trains a whole run, and `lora_model` gives a model to step in a loop of one's own."""

from ftkit.api.answers import generate
from ftkit.api.own_loop import LoraModel, Step, lora_model
from ftkit.api.whole_run import RunResult, finetune

__all__ = ["LoraModel", "RunResult", "Step", "finetune", "generate", "lora_model"]
