"""The twin: a tiny random model with the same kinds of layer and the same head size as a real one."""

import contextlib
import copy
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ftkit.models.description import ModelDescription, describe, is_dropout_key

VOCABULARY = 131  # a prime, so that no degree of TP divides it
USED_TOKENS = 128  # a model may keep the rest as padding
_MOST_PARAMETERS = 60_000_000
# By the ending of a config's key. A few dozen tokens with small scores then cross every window, chunk and cap.
_WINDOW = re.compile(r"(windows?(_size|_len)?|attention_chunk_size|local_attention)$")
_POSITION_STEP = re.compile(r"(floor_scale|n_floor)$")
_CAP = re.compile(r"(soft_?cap(ping)?|logit_cap)$")
_SPECIAL_TOKEN = re.compile(r"token_(id|index)$")
_WIDTHS = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "ff_dim")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")


def describe_twin(model: ModelDescription, tp: int, ep: int) -> ModelDescription:
    """Shrink a model's config into its twin's, which `tp` and `ep` still divide.

    A multimodal model's twin has no towers. It raises where a family cannot be shrunk this way.
    """
    # Some families count their special layers from the end, and some need their heads to add up to the hidden size.
    *smaller, largest = itertools.product((*_depths_to_try(model), model.sizes.layers), (True, False))
    for layers, narrow in smaller:
        with contextlib.suppress(Exception):
            return _verified(_shrunken(model, layers, narrow, tp, ep), model)
    return _verified(_shrunken(model, *largest, tp, ep), model)


def _depths_to_try(model: ModelDescription) -> list[int]:
    """Return numbers of first layers that may have every kind, by the model's modules and by its config."""
    # Lists of layer numbers, such as Llama 4's `moe_layers`, tell no kinds apart.
    lists = [each for each in _layer_lists(model.text_config, model).values() if each != list(range(len(each)))]

    def depth(*by_layer: Sequence[Any]) -> int:
        kinds = [str(kind) for kind in itertools.zip_longest(*by_layer)]
        return min(model.sizes.layers, max([2, *(kinds.index(kind) + 1 for kind in kinds)]))

    # Gemma 4's last layers reuse earlier keys, so three rounds of its layer types hold every kind.
    needed, three_rounds = depth(model.block_kinds, *lists), 3 * depth(*lists)
    shares_keys = hasattr(model.text_config, "num_kv_shared_layers")
    return [three_rounds, needed] if shares_keys and three_rounds < needed else [needed]


def _layer_lists(config: Any, model: ModelDescription) -> dict[str, list[Any]]:
    """Return the config's lists that have a value for each layer."""
    return {
        key: value
        for key, value in config.to_dict().items()
        if isinstance(value, list) and len(value) == model.sizes.layers and re.search("layer|block|window", key)
    }


def _verified(twin: ModelDescription, model: ModelDescription) -> ModelDescription:
    """Return the twin, or raise if it lacks a kind of layer, is still large, or cannot run."""
    if len(set(twin.block_kinds)) < len(set(model.block_kinds)):
        raise ValueError("it lacks a kind of layer")
    if twin.sizes.parameters > _MOST_PARAMETERS:
        raise ValueError(f"it still has {twin.sizes.parameters:,} parameters")
    if not model.listed:  # sizes that do not fit together show only in a forward pass
        random_twin(twin)(input_ids=torch.arange(1, 5)[None], **twin.no_cache)
    return twin


def _shrunken(model: ModelDescription, layers: int, narrow: bool, tp: int, ep: int) -> ModelDescription:
    """Describe the model with `layers` layers and small sizes. With `narrow`, the hidden size ignores the heads'."""
    whole, sizes = copy.deepcopy(model.config), model.sizes
    config = whole.get_text_config()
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
        classifier_dropout=0.0,
    )
    if layers < sizes.layers and getattr(config, "num_kv_shared_layers", None):
        config.num_kv_shared_layers = layers // 3
    _shrink_recurrent_layers(config, tp)
    if per_layer:
        config.per_layer_config = {
            index: {key: _shrunken_value(key, value, tp) for key, value in own.items() if not key.endswith("_heads")}
            for index, own in per_layer.items()
            if int(index) < layers
        }
    for key in (key for key in vars(whole) if whole is not config and _SPECIAL_TOKEN.search(key)):
        setattr(whole, key, 0)  # no example of the twin has this token
    _change(whole, vocab_size=VOCABULARY, hidden_size=hidden)
    return describe(model.model_class, whole, without_towers=True)


def _shrink_recurrent_layers(config: Any, tp: int) -> None:
    """Give recurrent layers fewer heads, which keep their size and divide by `tp` only if they did."""

    def fewer(count: int) -> int:
        return min(count, max(2, tp)) if count % tp == 0 else 1

    values = config.to_dict()
    if key_heads := values.get("linear_num_key_heads"):
        group = min(2, values["linear_num_value_heads"] // key_heads)
        _change(config, linear_num_key_heads=fewer(key_heads), linear_num_value_heads=group * fewer(key_heads))
    if "mamba_num_heads" in values:
        _change(config, n_groups=fewer(values["n_groups"]), mamba_num_heads=2 * fewer(values["n_groups"]))
    elif type(values.get("mamba_d_head")) is int:  # here the heads must add up to a multiple of the hidden size
        inner = values["mamba_expand"] * config.hidden_size
        size = math.gcd(values["mamba_d_head"], inner // 2)
        _change(config, mamba_n_groups=min(2, values["mamba_n_groups"]), mamba_d_head=size, mamba_n_heads=inner // size)


def _shrink_values(config: Any, model: ModelDescription, tp: int, ep: int) -> None:
    """Shrink the numbers of experts, the vocabularies and the widths in a config and its sub-configs."""
    values = config.to_dict()
    for key, value in values.items():
        if key in config.sub_configs and value:
            _shrink_values(getattr(config, key), model, tp, ep)
        elif key in _EXPERT_COUNTS and value and (values.get("n_group") or 1) == 1:
            _change(config, **{key: min(value, max(4, ep) // ep * ep)})
            per_token = min(2, model.sizes.experts_per_token)
            _change(config, num_experts_per_tok=per_token, top_k_experts=per_token)
        elif "vocab_size" in key and type(value) is int and value >= min(VOCABULARY, model.sizes.vocabulary // 2):
            _change(config, **{key: USED_TOKENS if value < model.sizes.vocabulary else VOCABULARY})
        elif (small := _shrunken_value(key, value, tp)) != value:
            _change(config, **{key: small})


def _shrunken_value(key: str, value: Any, tp: int) -> Any:
    """Return the twin's value for a config key, going by the key's name."""
    if key.endswith("token_id") and value is not None:
        return 0
    if isinstance(value, list):
        return [_shrunken_value(key, each, tp) for each in value]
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
    """Set those of the keys that the config has and does not compute."""
    for key, value in changes.items():
        if hasattr(config, key) and not isinstance(getattr(type(config), key, None), property):
            setattr(config, key, value)


def random_twin(twin: ModelDescription) -> Any:
    """Build the twin in plain transformers, in float32, with the same random weights on every rank.

    They are large enough to show any difference.
    """
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = twin.skeleton(torch.float32, "eager")
        model.set_experts_implementation("eager")
        for module in model.modules():
            module._is_hf_initialized = False
        made: dict[nn.Parameter, nn.Parameter] = {}  # tied weights stay tied
        for path, parameter in list(model.named_parameters(remove_duplicate=False)):
            owner, _, name = path.rpartition(".")
            own = made.setdefault(parameter, nn.Parameter(torch.zeros(parameter.shape)))
            model.get_submodule(owner)._parameters[name] = own
        model.initialize_weights()
        for parameter in model.parameters():
            if parameter.ndim >= 2:
                parameter.normal_(std=twin.sizes.hidden**-0.5 if parameter.shape[1] > 1 else 0.5)  # or a convolution
            else:
                parameter.add_(0.1 * torch.randn_like(parameter))
        for layer in model.modules():
            # Gemma 4 leaves the scores' scale to this norm. Left at 1, softmax saturates and magnifies all rounding.
            if getattr(layer, "scaling", None) == 1 and hasattr(getattr(layer, "q_norm", None), "weight"):
                layer.q_norm.weight.mul_(layer.head_dim**-0.5)
    return model.eval()
