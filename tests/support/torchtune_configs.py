"""Configs in torchtune's shape."""

import copy
import importlib.util
import json
from pathlib import Path

import yaml

# Its `recipes` package refuses to be imported.
RECIPES = Path(importlib.util.find_spec("torchtune").origin).parents[1] / "recipes"

LLAMA4 = {
    "output_dir": "nowhere/run",
    "device": "cuda",
    "dtype": "bf16",
    "seed": None,
    "model": {
        "_component_": "torchtune.models.llama4.lora_llama4_scout_17b_16e",
        "lora_attn_modules": ["q_proj", "output_proj"],
        "apply_lora_to_mlp": True,
        "lora_rank": 4,
        "lora_alpha": 12,
        "decoder_trainable": "lora",
        "encoder_trainable": "frozen",
        "fusion_trainable": "lora",
    },
    "checkpointer": {
        "_component_": "torchtune.training.FullModelHFCheckpointer",
        "checkpoint_dir": "nowhere/model/",
        "checkpoint_files": {"filename_format": "model-{}-of-{}.safetensors", "max_filename": "00002"},
        "output_dir": "${output_dir}",
        "model_type": "LLAMA4",
    },
    "tokenizer": {"_component_": "torchtune.models.llama4.llama4_transform", "path": "nowhere", "max_num_tiles": 4},
    "dataset": {"_component_": "torchtune.datasets.alpaca_cleaned_dataset", "packed": False, "split": "train[:80%]"},
    "dataset_val": {"_component_": "torchtune.datasets.alpaca_cleaned_dataset", "split": "train[80%:]"},
    "run_val_every_n_steps": None,
    "shuffle": False,
    "epochs": 1,
    "max_steps_per_epoch": None,
    "batch_size": 1,
    "batch_size_val": "${batch_size}",
    "gradient_accumulation_steps": 2,
    "optimizer": {"_component_": "torch.optim.AdamW", "lr": 1e-2, "fused": False},
    "lr_scheduler": {
        "_component_": "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup",
        "num_warmup_steps": 1,
    },
    "loss": {"_component_": "torchtune.modules.loss.LinearCrossEntropyLoss"},
    "clip_grad_norm": None,
    "enable_activation_checkpointing": True,
    "custom_sharded_layers": ["tok_embeddings"],
    "compile": False,
    "resume_from_checkpoint": False,
    "metric_logger": {"_component_": "torchtune.training.metric_logging.DiskLogger", "log_dir": "${output_dir}/logs"},
}


def changed(changes):
    """`LLAMA4` with some dotted keys replaced."""
    config = copy.deepcopy(LLAMA4)
    for name, value in changes.items():
        section, _, key = name.rpartition(".")
        (config[section] if section else config)[key] = value
    return config


def write_config(folder, changes=()):
    (file := folder / "tune.yaml").write_text(yaml.safe_dump(changed(dict(changes))))
    return str(file)


def load_file_as_module(file):
    spec = importlib.util.spec_from_file_location(f"torchtunes_{file.stem}", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def token_rows(tokenizer, file):
    """A data set for torchtune's own recipe."""
    rows = map(json.loads, Path(file).read_text().splitlines())
    return [{"tokens": row["input_ids"], "labels": row["labels"]} for row in rows]
