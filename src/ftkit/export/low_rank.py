"""An adapter as bare pairs of LoRA factors, which is all that llama.cpp and vLLM can add to a base model.

Every pair has the same rank and a scale of 1. So rsLoRA and rank and alpha patterns need no support from the server.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ftkit.adapters.peft_format import PREFIX
from ftkit.checkpoint.merged.adaptation import Adaptation
from ftkit.checkpoint.merged.change import Change
from ftkit.checkpoint.merged.weights import MergedWeights
from ftkit.config.adapter_defaults import WEIGHTS_FILE
from ftkit.config.schema import ModelConfig
from ftkit.errors import UserError


@dataclass(frozen=True)
class Factors:
    """A layer's update is `b @ a`: `a` is [rank, inputs] and `b` is [outputs, rank], after a leading [experts]."""

    a: Tensor
    b: Tensor
    kind: str = "linear"  # or "conv1d" as in GPT-2, "embedding", "head" or "experts"


def read_factors(adaptation: Adaptation, keys: ModelConfig, server: str, instead: str) -> dict[str, Factors]:
    """Return the factors by their layer's path, or for experts by their parameter's. It refuses any other change.

    The error names the `server`, and the command to use `instead`.
    """
    model, base = adaptation.adapted.skeleton(torch.float32), MergedWeights(adaptation.undone(), keys)
    for name, change in adaptation.changes.items():
        if beyond := _beyond_lora(name, change, base):
            raise UserError(f"{server} cannot load an adapter that has {beyond} ({name}). Use {instead}.")
    changes = {name: change for name, change in adaptation.changes.items() if change.left is not None}
    rank = max(change.left.shape[-1] for change in changes.values() if change.left is not None)
    factors = {}
    for name, change in changes.items():
        assert change.left is not None and change.right is not None
        path = name.rpartition(".")[0]
        layer, spare = model.get_submodule(path), rank - change.left.shape[-1]
        left = nn.functional.pad(change.left.float(), (0, spare))
        right = nn.functional.pad(change.right.float(), (0, 0, 0, spare))
        if left.ndim == 3:
            # Llama 4's experts are [experts, inputs, outputs], and are the only ones that do not say so.
            key, kind, inputs_first = name, "experts", getattr(layer, "is_transposed", True)
        elif isinstance(layer, nn.Embedding | Conv1D):
            key, kind, inputs_first = path, "embedding" if isinstance(layer, nn.Embedding) else "conv1d", True
        elif isinstance(layer, nn.Linear):
            key, kind, inputs_first = path, "head" if layer is model.get_output_embeddings() else "linear", False
        else:
            raise UserError(f"{server} cannot load an adapter on {path}, a {type(layer).__name__}. Use {instead}.")
        a, b = (left.mT, right.mT) if inputs_first else (right, left)
        factors[key] = Factors(a, b * change.scale, kind)
    return factors


def _beyond_lora(name: str, change: Change, base: MergedWeights) -> str | None:
    """Name what a change has beside its factors. PEFT's copy of an adapted table's frozen weight does not count."""
    if change.token_ids is not None or base.adaptation.resizes:
        return "added tokens or trained rows of the embeddings"
    if change.row_norms is not None or change.column_norms is not None:
        return "DoRA"
    is_frozen = change.whole is None or torch.equal(change.whole.float(), base.read(name, ()).float())
    if not is_frozen or change.shift is not None:
        return "a tensor that was trained in full"
    return None


def write_factors(folder: Path, factors: Mapping[str, Factors], rank: int, base: str | None) -> None:
    """Write the factors under PEFT's keys, with an `adapter_config.json`. `base` names the base model."""
    tensors = {}
    for path, each in factors.items():
        names = (
            ("lora_embedding_A", "lora_embedding_B") if each.kind == "embedding" else ("lora_A.weight", "lora_B.weight")
        )
        for name, values in zip(names, (each.a, each.b), strict=True):
            tensors[f"{PREFIX}{path}.{name}"] = values.clone(memory_format=torch.contiguous_format)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": rank,
        "bias": "none",
        "target_modules": sorted({path.removesuffix(".base_layer").rpartition(".")[2] for path in factors}),
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    (folder / WEIGHTS_FILE).chmod((folder / "adapter_config.json").stat().st_mode)  # safetensors ignores the umask


def rank_of(factors: Mapping[str, Factors]) -> int:
    return next(iter(factors.values())).a.shape[-2]
