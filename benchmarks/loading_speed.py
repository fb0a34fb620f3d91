"""How long loading takes when one file holds many small tensors, beside transformers' `from_pretrained`.

python benchmarks/loading_speed.py

The model is a random Qwen3-MoE with 128 experts a layer, which is stored as three tensors an expert. Both sides build
the model from its config, and fill it from the file. The best of three loads counts.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers

from ftkit.checkpoint.base_weights import load_base_weights
from ftkit.checkpoint.stored_weights import StoredWeights
from ftkit.config.schema import ModelConfig
from ftkit.models.description import describe_model
from ftkit.parallel.buffers import allocate_parameters
from ftkit.runtime.safetensors_files import index_tensors

LAYERS = (2, 20)


def save_model(folder: Path, layers: int) -> None:
    sizes = {"hidden_size": 128, "moe_intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(num_hidden_layers=layers, num_experts=128, vocab_size=1024, **sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def load_with_ftkit(folder: Path) -> None:
    description = describe_model(ModelConfig(str(folder)))
    model = description.skeleton(torch.bfloat16)
    allocate_parameters(model, lambda _: torch.device("cpu"))
    load_base_weights(model, StoredWeights(folder, description))


def best_seconds(load: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        load()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    transformers.logging.disable_progress_bar()
    print("| Tensors | transformers, s | ftkit, s | Ratio |\n|---|---|---|---|")
    for layers in LAYERS:
        with tempfile.TemporaryDirectory() as name:
            save_model(folder := Path(name), layers)
            theirs = best_seconds(partial(transformers.AutoModelForCausalLM.from_pretrained, folder))
            ours = best_seconds(partial(load_with_ftkit, folder))
            print(f"| {len(index_tensors(folder)):,} | {theirs:.2f} | {ours:.2f} | {ours / theirs:.1f} |", flush=True)


if __name__ == "__main__":
    main()
