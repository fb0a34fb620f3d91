"""A shrunken random model with the same kinds of layer and the same head size as a real one."""

import contextlib
import copy
import itertools
import re
from typing import Any

import torch
import transformers

from ftkit.models.description import ModelDescription, describe, is_dropout_key

VOCABULARY = 131  # a prime, so that no degree of TP divides it
USED_TOKENS = 128  # a model may keep the rest as padding
_MOST_PARAMETERS = 60_000_000
# By the ending of a config's key. A few dozen tokens with small scores then cross every window, chunk and cap.
_WINDOW = re.compile(r"(windows?(_size|_len)?|attention_chunk_size|local_attention)$")
_POSITION_STEP = re.compile(r"(floor_scale|n_floor)$")
_CAP = re.compile(r"(soft_?cap(ping)?|logit_cap)$")
_WIDTHS = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")


def describe_twin(model: ModelDescription, tp: int, ep: int) -> ModelDescription:
    """Of the language model. It raises whatever transformers raises where a family cannot be shrunk this way."""
    # Some families count their special layers from the end, and some need their heads to add up to the hidden size.
    *smaller, largest = itertools.product((_layers_needed(model), model.sizes.layers), (True, False))
    for layers, narrow in smaller:
        with contextlib.suppress(Exception):
            return _faithful(_shrunken(model, layers, narrow, tp, ep), model)
    return _faithful(_shrunken(model, *largest, tp, ep), model)


def _layers_needed(model: ModelDescription) -> int:
    """The first layers, as far as it takes to meet every kind, by the model's parts and by its config."""
    # Lists of layer numbers, such as Llama 4's `moe_layers`, tell no kinds apart.
    lists = [each for each in _layer_lists(model.text_config, model).values() if each != list(range(len(each)))]
    kinds = [str(kind) for kind in itertools.zip_longest(model.block_kinds, *lists)]
    return min(model.sizes.layers, max([2, *(kinds.index(kind) + 1 for kind in kinds)]))


def _layer_lists(config: Any, model: ModelDescription) -> dict[str, list[Any]]:
    return {
        key: value
        for key, value in config.to_dict().items()
        if isinstance(value, list) and len(value) == model.sizes.layers and re.search("layer|block|window", key)
    }


def _faithful(twin: ModelDescription, model: ModelDescription) -> ModelDescription:
    if len(set(twin.block_kinds)) < len(set(model.block_kinds)):
        raise ValueError("it lacks a kind of layer")
    if twin.sizes.parameters > _MOST_PARAMETERS:
        raise ValueError(f"it still has {twin.sizes.parameters:,} parameters")
    if not model.listed:  # sizes that do not fit together show only in a forward pass
        random_twin(twin, torch.device("cpu"))(input_ids=torch.arange(1, 5)[None], **twin.no_cache)
    return twin


def _shrunken(model: ModelDescription, layers: int, narrow: bool, tp: int, ep: int) -> ModelDescription:
    config, sizes = copy.deepcopy(model.text_config), model.sizes
    per_layer = config.to_dict().get("per_layer_config") or {}
    config.per_layer_config = None
    _shrink_values(config, model, tp, ep)
    _change(config, **{key: value[:layers] for key, value in _layer_lists(config, model).items()})
    kv_heads = min(sizes.kv_heads, max(2, tp))
    heads = kv_heads * min(2, sizes.heads // sizes.kv_heads)
    hidden = heads * (32 if narrow and config.to_dict().get("head_dim") else sizes.head_size)
    _change(
        config,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        hidden_size=hidden,
        vocab_size=VOCABULARY,
    )
    if per_layer:
        config.per_layer_config = {
            index: {key: _small(key, value, tp) for key, value in own.items() if not key.endswith("_heads")}
            for index, own in per_layer.items()
            if int(index) < layers
        }
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return describe(model.model_class if model.bidirectional else causal[type(config)], config)


def _shrink_values(config: Any, model: ModelDescription, tp: int, ep: int) -> None:
    values = config.to_dict()
    for key, value in values.items():
        if key in config.sub_configs and value:
            _shrink_values(getattr(config, key), model, tp, ep)
        elif key in _EXPERT_COUNTS and value and (values.get("n_group") or 1) == 1:
            _change(config, **{key: min(value, max(4, ep) // ep * ep)})
            _change(config, num_experts_per_tok=min(2, model.sizes.experts_per_token))
        elif "vocab_size" in key and type(value) is int and value >= min(VOCABULARY, model.sizes.vocabulary // 2):
            _change(config, **{key: USED_TOKENS if value < model.sizes.vocabulary else VOCABULARY})
        elif (small := _small(key, value, tp)) != value:
            _change(config, **{key: small})


def _small(key: str, value: Any, tp: int) -> Any:
    if key.endswith("token_id") and value is not None:
        return 0
    if isinstance(value, list):
        return [_small(key, each, tp) for each in value]
    if type(value) not in (int, float) or not value > 0:
        return value
    if is_dropout_key(key, value):
        return 0.0
    if type(value) is int and any(width in key for width in _WIDTHS):
        return 16 * tp
    if _WINDOW.search(key):
        return int(value).bit_length()  # so that windows of different sizes stay different
    if _POSITION_STEP.search(key):
        return type(value)(4)
    return type(value)(2) if _CAP.search(key) else value


def _change(config: Any, **changes: Any) -> None:
    for key, value in changes.items():
        if hasattr(config, key) and not isinstance(getattr(type(config), key, None), property):
            setattr(config, key, value)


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
