"""An adapter's tensors as changes to its base model's."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor

from ftkit.checkpoint.merged.change import Change
from ftkit.checkpoint.peft_loading import ADAPTER_NAME, AttachedAdapter
from ftkit.errors import UserError


def changes_of(attached: AttachedAdapter) -> dict[str, Change]:
    """Return what the adapter does to each tensor that it changes, by the tensor's name in the base model."""
    wrapped, paths, originals, values = attached.wrapped, attached.paths, attached.originals, attached.values

    def value(parameter: Tensor) -> Tensor:
        return values[id(parameter)]

    changes: dict[str, Change] = defaultdict(Change)
    for name, parameter in originals.items():
        if id(parameter) in values:  # a resized embedding, or a trained bias
            changes[name].whole = value(parameter)
    for module in wrapped.modules():
        if isinstance(module, ModulesToSaveWrapper):
            for name, tensor in module.modules_to_save[ADAPTER_NAME].state_dict(keep_vars=True).items():
                changes[f"{paths[module.original_module]}.{name}"].whole = value(tensor)
        elif isinstance(module, TrainableTokensWrapper):
            tokens = module.token_adapter
            change = changes[f"{paths[tokens.get_base_layer()]}.weight"]
            change.token_ids = torch.tensor(tokens.token_indices[ADAPTER_NAME])
            change.token_rows = value(tokens.trainable_tokens_delta[ADAPTER_NAME])
        elif isinstance(module, lora.LoraLayer):
            path = paths[module.get_base_layer()]
            _add_low_rank(changes[f"{path}.{getattr(module, 'parameter_name', 'weight')}"], module, path, value)
            if module.lora_bias[ADAPTER_NAME]:
                if f"{path}.bias" not in originals:
                    raise UserError(f"The adapter's lora_bias cannot be merged: {path} has no bias to add it to.")
                changes[f"{path}.bias"].shift = (
                    module.scaling[ADAPTER_NAME] * value(module.lora_B[ADAPTER_NAME].bias).float()
                )
    return dict(changes)


def _add_low_rank(change: Change, layer: Any, path: str, value: Callable[[Tensor], Tensor]) -> None:
    """Put the factors of one of PEFT's LoRA layers into `change`, laid out as the base weight is."""
    base = layer.get_base_layer()
    if change.left is not None or getattr(base, "groups", 1) > 1 or isinstance(layer, lora.layer.MultiheadAttention):
        raise UserError(f"ftkit cannot merge the kind of adapter that is on {path}.")
    if isinstance(layer, lora.Embedding):
        a, b, transposed = (
            value(layer.lora_embedding_A[ADAPTER_NAME]),
            value(layer.lora_embedding_B[ADAPTER_NAME]),
            True,
        )
    else:
        a, b = (value(factor[ADAPTER_NAME].weight).flatten(1) for factor in (layer.lora_A, layer.lora_B))
        transposed = getattr(layer, "fan_in_fan_out", False)
    if isinstance(layer, lora.ParamWrapper) and layer.get_param().ndim == 3:
        a = a.unflatten(0, (layer.num_experts, -1))
        b = b.unflatten(1, (-1, layer.num_experts)).permute(2, 0, 1)
        transposed = getattr(base, "is_transposed", False)
    change.left, change.right = (a.mT, b.mT) if transposed else (b, a)
    change.scale = float(layer.scaling[ADAPTER_NAME])
    if layer.use_dora[ADAPTER_NAME]:
        norms = value(layer.lora_magnitude_vector[ADAPTER_NAME].weight)
        change.row_norms, change.column_norms = (None, norms) if transposed else (norms, None)
