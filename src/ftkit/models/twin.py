"""A shrunken random model with the same kinds of layer and the same head size as a real one."""

import copy
from typing import Any

import torch
import transformers

from ftkit.models.description import ModelDescription, describe, is_dropout_key
from ftkit.models.families import LOGIT_CAP

VOCABULARY = 131  # a prime, so that no degree of TP divides it
_MOST_PARAMETERS = 60_000_000
# Small enough that a few dozen tokens with small scores cross every window, chunk and cap.
_SMALL = {
    "sliding_window": 8,
    "attention_chunk_size": 8,
    "floor_scale": 4,
    "attn_logit_softcapping": 2.0,
    LOGIT_CAP: 2.0,
}
_WIDTHS = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


def describe_twin(model: ModelDescription, tp: int, ep: int) -> ModelDescription:
    """Of the language model. It raises whatever transformers raises where a family cannot be shrunk this way."""
    config = copy.deepcopy(model.text_config)
    values, sizes = config.to_dict(), model.sizes
    kv_heads = min(sizes.kv_heads, max(2, tp))
    heads = kv_heads * min(2, sizes.heads // sizes.kv_heads)
    changes: dict[str, Any] = {key: small for key, small in _SMALL.items() if values.get(key)}
    for key, value in values.items():
        if is_dropout_key(key, value):
            changes[key] = 0.0
        elif key.endswith("token_id") and value is not None:
            changes[key] = 0
        elif type(value) is int and value > 0 and any(width in key for width in _WIDTHS):
            changes[key] = 16 * tp
        elif key in _EXPERT_COUNTS and value and not values.get("n_group"):
            changes[key] = min(value, max(4, ep) // ep * ep)
            changes["num_experts_per_tok"] = min(2, sizes.experts_per_token)
    changes |= _fewer_layers(values, sizes.layers)
    changes |= {"vocab_size": VOCABULARY, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    changes["hidden_size"] = 64 * heads // 2 if values.get("head_dim") else heads * sizes.head_size
    for key, value in changes.items():
        if hasattr(config, key) and not isinstance(getattr(type(config), key, None), property):
            setattr(config, key, value)
    twin = describe(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config)
    if twin.sizes.parameters > _MOST_PARAMETERS:
        raise ValueError(f"it still has {twin.sizes.parameters:,} parameters")
    return twin


def _fewer_layers(values: dict[str, Any], layers: int) -> dict[str, Any]:
    """The first layers, as far as it takes to meet every kind."""
    lists = {
        key: value
        for key, value in values.items()
        if isinstance(value, list) and len(value) == layers and ("layer" in key or "block" in key)
    }
    # Lists of layer numbers, such as Llama 4's `moe_layers`, tell no kinds apart.
    kinds = list(zip(*(map(str, each) for each in lists.values() if each != list(range(layers))), strict=True))
    needed = [2, *(kinds.index(kind) + 1 for kind in kinds), (values.get("first_k_dense_replace") or 0) + 1]
    count = min(layers, max(needed))
    return {"num_hidden_layers": count, **{key: value[:count] for key, value in lists.items()}}


def random_twin(twin: ModelDescription, device: torch.device) -> Any:
    """In plain transformers, in float32, the same on every rank, with weights large enough to show any difference."""
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = twin.model_class._from_config(copy.deepcopy(twin.config), **options)
        for parameter in model.parameters():
            if parameter.ndim >= 2:
                parameter.normal_(std=twin.sizes.hidden**-0.5)
            else:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.to(device).eval()
