"""What the peers that are built on transformers' Trainer share."""

from typing import Any

import huggingface_hub
import peft
import transformers
from job import Job
from transformers.modeling_layers import GradientCheckpointingLayer


class Timer(transformers.TrainerCallback):
    def __init__(self, job: Job) -> None:
        self.job = job

    def on_log(self, *_: Any, logs: dict, **__: Any) -> None:
        if "loss" in logs:
            self.job.finish_step(float(logs["loss"]))


def load(job: Job, auto_class: Any, **options: Any) -> Any:
    if huggingface_hub.is_offline_mode():
        options["use_kernels"] = False  # on a GPU, transformers would ask the hub for kernels, and fail
    attention = job.settings.get("attention", "sdpa")
    model = auto_class.from_pretrained(job.model, dtype=job.dtype, attn_implementation=attention, **options)
    job.compile_blocks(module for module in model.modules() if isinstance(module, GradientCheckpointingLayer))
    return model


def lora_config(job: Job, **options: Any) -> peft.LoraConfig:
    return peft.LoraConfig(**{"r": job.rank, "lora_alpha": 2 * job.rank, "target_modules": "all-linear"} | options)


def training_arguments(job: Job) -> dict[str, Any]:
    """Without gradient checkpointing. A `compile` other than `blocks` is the mode for the whole model."""
    mode = None if job.settings.get("compile") == "blocks" else job.settings.get("compile")
    return {
        "output_dir": f"{job.settings['folder']}/trainer",
        "use_cpu": job.device.type == "cpu",
        "bf16": job.settings["dtype"] == "bfloat16",
        "per_device_train_batch_size": job.micro_batch,
        "gradient_accumulation_steps": job.batch_size // job.micro_batch,
        "gradient_checkpointing": False,
        "torch_compile": mode is not None,
        "torch_compile_mode": mode,
        "use_liger_kernel": "liger" in job.settings,
        "train_sampling_strategy": "sequential",
        "max_steps": job.steps,
        "learning_rate": 2e-4,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
