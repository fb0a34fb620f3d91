"""`Sizes`: the counts of a model that its memory and its speed are estimated from."""

import math
import operator
from dataclasses import dataclass
from typing import Any

from torch import nn

from ftkit.adapters.peft_format import is_classifier
from ftkit.adapters.projection import linear_shape
from ftkit.adapters.targets import Candidates
from ftkit.models import anatomy
from ftkit.models.families import (
    Family,
)
from ftkit.models.recurrent.layer import RecurrentLayer

ATTENTION_KINDS = ("full_attention", "sliding_attention", "chunked_attention")


@dataclass(frozen=True)
class Sizes:
    """The counts from which the planner estimates a model's memory and work."""

    parameters: int
    expert_parameters: int
    largest_block: int  # parameters
    layers: int
    hidden: int
    heads: int
    kv_heads: int  # where layers differ, the greatest common divisor
    head_sizes: tuple[int, ...]  # of the queries and keys, in rising order
    experts: int
    experts_per_token: int
    projection_widths: int  # inputs and outputs of every matrix that one token passes through, over all layers
    matmul_parameters: int  # those that one token is multiplied by in the blocks
    vocabulary: int
    window: int | None  # or chunk, of the local layers
    local_layers: int
    attention_layers: int
    cached_values: int  # the numbers that a KV cache holds for one token, over all layers
    recurrent_layers: int
    convolution_channels: int  # over all recurrent layers
    recurrent_values: int  # heads times value size, over all layers with a recurrence
    outputs: int | None = None  # of a classifier, which has no logits over the vocabulary

    @property
    def head_size(self) -> int:
        return self.head_sizes[-1]


def measure_sizes(
    model: Any, family: Family, found: Candidates, attention: list[Any], recurrent: list[RecurrentLayer]
) -> Sizes:
    """Count the sizes of a model on the meta device."""

    def count(*modules: nn.Module) -> int:
        return sum(parameter.numel() for parameter in nn.ModuleList(modules).parameters())

    def by_layer(*keys: str, default: int) -> list[int]:
        return [
            next((value for key in keys if type(value := getattr(layer, key, None)) is int), default)
            for layer in (text.per_layer_config if text.is_heterogeneous else [text])
        ]

    def number(*keys: str, default: int) -> int:
        return max(by_layer(*keys, default=default))

    text = model.config.get_text_config()
    banks = [bank for _, bank in anatomy.fused_experts(model, family)]
    hidden = number("hidden_size", "d_model", default=1)
    heads, per_token = (
        number("num_attention_heads", default=1),
        number("num_experts_per_tok", "top_k_experts", default=1),
    )
    shapes = [linear_shape(model.get_submodule(name)) for name in found.language]
    routed = [tuple(getattr(bank, name).shape[1:]) for bank in banks for name in found.expert_matrices]
    experts = len(banks[0].down_proj) if banks else 0
    layers = number("num_hidden_layers", default=1)
    window = number("sliding_window", "attention_chunk_size", default=0) or None
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * layers
    kv_heads = by_layer("num_key_value_heads", default=heads)
    head_sizes = by_layer("qk_head_dim", "head_dim", default=hidden // heads)
    attention_layers = len(attention) if recurrent else layers
    return Sizes(
        parameters=count(model),
        expert_parameters=count(*banks),
        largest_block=max((count(model.get_submodule(path)) for path in anatomy.block_paths(model)), default=0),
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=math.gcd(*kv_heads),
        head_sizes=tuple(sorted(set(head_sizes))),
        experts=experts,
        experts_per_token=per_token,
        projection_widths=sum(rows + columns for rows, columns in shapes + routed * per_token),
        matmul_parameters=sum(rows * columns for rows, columns in shapes + routed * per_token),
        vocabulary=number("vocab_size", default=0),
        outputs=model.config.num_labels if is_classifier(type(model)) else None,
        window=window,
        local_layers=sum(kind in ATTENTION_KINDS[1:] for kind in kinds) if window else 0,
        attention_layers=attention_layers,
        cached_values=2 * attention_layers * sum(map(operator.mul, kv_heads, head_sizes)) // len(kv_heads),
        recurrent_layers=len(recurrent),
        convolution_channels=sum(layer.channels for layer in recurrent),
        recurrent_values=sum(shape[0] * shape[2] for layer in recurrent if (shape := layer.state_shape)),
    )
