"""The function that transformers calls in every attention layer, through its registry."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ftkit.models.anatomy import is_attention
from ftkit.models.attention.spans import Reach, Scores
from ftkit.models.encoders import masked_class
from ftkit.models.families import Family
from ftkit.runtime.collectives import Group

IMPLEMENTATION = "ftkit"
_HARMLESS = ("position_ids", "cache_position")  # they reach the attention only because all keyword arguments do


class LayerRule(NamedTuple):
    """What is fixed for one attention layer. It leaves out the layer's index, so that like layers share a graph."""

    view: int  # which of the micro-batch's views it reads
    window: int | None
    temperature: tuple[float, float] | None  # the positions in one step of it, and its weight
    both_ways: bool = False


class Context:
    """What the layers need to know of one micro-batch. It travels down the model as a keyword argument."""

    def __init__(
        self, attend: Callable[..., Tensor], views: list[Any], positions: Tensor, cp: Group, tp: Group
    ) -> None:
        self.attend, self.views, self.positions, self.cp, self.tp = attend, views, positions, cp, tp


def take_over_attention(decoder: Any, family: Family) -> list[Reach]:
    """Route the decoder's attention here. Returns the kinds of layer, for each of which a view is needed."""
    config = decoder.config
    config._attn_implementation_internal = IMPLEMENTATION
    reaches: list[Reach] = []
    layers: list[Any] = [module for module in decoder.modules() if is_attention(module)]
    for index, layer in enumerate(layers):
        if (reach := _reach(config, index, layer)) not in reaches:
            reaches.append(reach)
        temperature = None
        if family.query_temperature and layer.attn_temperature_tuning and not layer.use_rope:
            temperature, layer.attn_temperature_tuning = (layer.floor_scale, layer.attn_scale), False
        layer.ftkit_rule = LayerRule(reaches.index(reach), reach.window, temperature, reach.both_ways)
    return reaches


def _reach(config: Any, index: int, layer: Any) -> Reach:
    if masked_class(config):
        return Reach(window=getattr(layer, "sliding_window", None), both_ways=True)
    window = getattr(config, "sliding_window", None) or None
    if not (kinds := getattr(config, "layer_types", None)):
        return Reach(window=window)
    if kinds[index] == "chunked_attention":
        return Reach(chunk=config.attention_chunk_size)
    return Reach(window=window if kinds[index] == "sliding_attention" else None)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    ftkit_context: Context | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    # On the twin, these send the model to the plain path, even if they would change only much longer examples.
    if ftkit_context is None:
        raise NotImplementedError("its layers hand no keyword arguments on to their attention")
    for name, given in {"attention_mask": attention_mask, **others}.items():
        if isinstance(given, Tensor) and name not in _HARMLESS:
            raise NotImplementedError(f"its attention layers bring their own {name}")
    context, rule = ftkit_context, module.ftkit_rule
    assert isinstance(rule, LayerRule)
    # A norm or a rotation in float32 may have widened the queries and keys. No kernel gets mixed dtypes.
    query, key, value = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
    if rule.temperature is not None:
        steps = torch.floor((context.positions.float() + 1) / rule.temperature[0])
        query = (query * (torch.log1p(steps) * rule.temperature[1] + 1)[:, None, None]).to(value.dtype)
    if context.cp.size > 1:
        key, value = context.cp.gather(torch.cat([key, value], -1)).split([key.shape[-1], value.shape[-1]], -1)
    sinks = None if s_aux is None else s_aux.chunk(context.tp.size)[context.tp.rank]
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    scores = Scores(scale, rule.window, softcap, sinks, dropout, rule.both_ways)
    return context.attend(query, key, value, context.views[rule.view], scores)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
