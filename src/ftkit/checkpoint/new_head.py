"""The first values of a classifier's head."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ftkit.adapters.peft_format import PREFIX
from ftkit.checkpoint.adapter_files import StoredAdapter
from ftkit.checkpoint.base_weights import Weights
from ftkit.models.classifiers import head_paths, last_layer_path
from ftkit.runtime.seeds import derive_seed

_DEVIATION = 0.02  # as transformers draws a new layer


def new_head_values(model: Any, stored: Weights, seed: int) -> dict[str, Tensor]:
    """Return whole values for each trained parameter of the head that is not `stored`. They depend on no layout.

    The last layer starts at zero. Every label is then equally likely, and the adapters get no gradient until the head
    has learned something, so a random head cannot disturb what the base model knows.
    """
    values = {}
    for path in head_paths(model):
        for name, parameter in model.get_submodule(path).named_parameters(path):
            if parameter.requires_grad and name not in stored:
                values[name] = torch.zeros(parameter.shape)
                if name.endswith(".weight") and name != f"{last_layer_path(model)}.weight":
                    generator = torch.Generator().manual_seed(derive_seed(seed, name))
                    values[name].normal_(std=_DEVIATION, generator=generator)
    return values


def with_head(adapter: StoredAdapter, model: Any, stored: Weights) -> StoredAdapter:
    """Return a language model's adapter with the head that a new run would start from. Any other stays as it is."""
    if not (paths := head_paths(model)) or f"{PREFIX}{last_layer_path(model)}.weight" in adapter.tensors:
        return adapter
    new = new_head_values(model, stored, seed=0)
    names = (name for path in paths for name, _ in model.get_submodule(path).named_parameters(path))
    head = {PREFIX + name: new[name] if name in new else stored.read(name, ()) for name in names}
    return dataclasses.replace(adapter, tensors={**adapter.tensors, **head})
