"""A random model with Llama 4 Scout's proportions, at a fifth of its width."""

import json
from pathlib import Path

import torch
import transformers

VOCABULARY = 4096


def save_model(folder: Path, layers: int) -> Path:
    config = transformers.Llama4TextConfig(
        vocab_size=VOCABULARY,
        hidden_size=1024,
        intermediate_size=1664,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=2,
        num_local_experts=16,
        num_experts_per_tok=1,
        no_rope_layer_interval=2,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def save_rows(file: Path, count: int, length: int) -> Path:
    rows = torch.randint(3, VOCABULARY, (count, length), generator=torch.Generator().manual_seed(0)).tolist()
    file.write_text("".join(json.dumps({"input_ids": ids, "labels": ids}) + "\n" for ids in rows))
    return file
