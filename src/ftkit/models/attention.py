"""The function that transformers calls in every attention layer, through its registry."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ftkit.kernels.attention.backends import WIDEST_FUSED_HEAD
from ftkit.kernels.attention.inputs import MaskPattern, ScoreOptions
from ftkit.models.anatomy import is_attention
from ftkit.models.context import Context
from ftkit.models.encoders import masked_class
from ftkit.models.families import Family

IMPLEMENTATION = "ftkit"
_HARMLESS = ("position_ids", "cache_position")  # they reach the attention only because all keyword arguments do


class LayerRule(NamedTuple):
    """What is fixed for one attention layer. It leaves out the layer's index, so that like layers share a graph."""

    view: int  # which of the micro-batch's views it reads
    pattern: MaskPattern
    temperature: tuple[float, float] | None  # the positions in one step of it, and its weight
    rotates: bool = False  # whether RoPE is applied here, in the place of the layer's own


def take_over_attention(
    decoder: Any, family: Family, backend: str, wide: str | None, image_layers: Collection[str] = ()
) -> list[tuple[MaskPattern, str]]:
    """Route the decoder's attention here. Returns the kinds of layer, for each of which its backend prepares a view.

    Layers whose heads are too large for `backend` take the backend `wide`. In the layer types `image_layers`, an
    image's tokens attend in both directions.
    """
    config = decoder.config
    config._attn_implementation_internal = IMPLEMENTATION
    kinds: list[tuple[MaskPattern, str]] = []
    layers: list[Any] = [module for module in decoder.modules() if is_attention(module)]
    for index, layer in enumerate(layers):
        number = getattr(layer, "layer_idx", None) or index
        pattern = _mask_pattern(config, number, layer)
        if image_layers and config.layer_types[number] in image_layers:
            pattern = pattern._replace(bidirectional_images=True)
        kind = (pattern, wide if wide and getattr(layer, "head_dim", 0) > WIDEST_FUSED_HEAD else backend)
        if kind not in kinds:
            kinds.append(kind)
        temperature, rotates = None, family.complex_rope and bool(layer.use_rope)
        if family.query_temperature:
            if layer.attn_temperature_tuning and not layer.use_rope:
                temperature = (layer.floor_scale, layer.attn_scale)
            layer.attn_temperature_tuning = False
        if rotates:  # the norm that follows in the layer has no weights, so a rotation can as well come after it
            layer.use_rope = False
        layer.ftkit_rule = LayerRule(kinds.index(kind), pattern, temperature, rotates)
    return kinds


def _mask_pattern(config: Any, index: int, layer: Any) -> MaskPattern:
    """Return the mask that transformers would build for the layer with this index."""
    if masked_class(config):
        return MaskPattern(window=getattr(layer, "sliding_window", None), bidirectional=True)
    window = getattr(config, "sliding_window", None) or None
    if not (kinds := getattr(config, "layer_types", None)):
        return MaskPattern(window=window)
    if kinds[index] == "chunked_attention":
        return MaskPattern(chunk=config.attention_chunk_size)
    return MaskPattern(window=window if kinds[index] == "sliding_attention" else None)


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
    """Attend within a packed micro-batch, or through the KV cache, with transformers' attention interface.

    It takes [1, heads, tokens, size] each, and returns [1, tokens, heads, size] and no weights.
    """
    # On the twin, these send the model to the plain path, even if they would change only much longer examples.
    if ftkit_context is None:
        raise NotImplementedError("its layers hand no keyword arguments on to their attention")
    for name, given in {"attention_mask": attention_mask, **others}.items():
        if isinstance(given, Tensor) and name not in _HARMLESS:
            raise NotImplementedError(f"its attention layers bring their own {name}")
    context, rule = ftkit_context, module.ftkit_rule
    assert isinstance(rule, LayerRule)
    if rule.rotates and context.rotation is not None:
        query, key = _rotated(query, context.rotation), _rotated(key, context.rotation)
    if rule.temperature is not None:
        steps = torch.floor((context.positions.float() + 1) / rule.temperature[0])
        query = query * (torch.log1p(steps) * rule.temperature[1] + 1)[:, None]
    # A norm or a rotation in float32 may have widened the queries and keys. No kernel gets mixed dtypes.
    query, key = (each if each.dtype == value.dtype else each.to(value.dtype) for each in (query, key))
    if context.cp.size > 1:
        both = context.cp.all_gather(torch.cat([key, value], -1), 2)
        # The ranks' shares zigzag: each has a run from the front and one from the back.
        runs = both.unflatten(2, (context.cp.size, 2, -1))
        both = torch.cat([runs[:, :, :, 0], runs[:, :, :, 1].flip(2)], 2).flatten(2, 3)
        key, value = both.split([key.shape[-1], value.shape[-1]], -1)
    sinks = None if s_aux is None else s_aux.chunk(context.tp.size)[context.tp.rank]
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    scores = ScoreOptions(scale, rule.pattern.window, softcap, sinks, dropout, rule.pattern.bidirectional)
    if context.cache is not None:
        return context.cache.attend(module, query, key, value, rule.pattern, scores), None
    return context.attend[rule.view](query, key, value, context.views[rule.view], scores), None


def _rotated(states: Tensor, rotation: Tensor) -> Tensor:
    """Apply RoPE to neighbouring pairs of [1, heads, tokens, size], in float32. Inductor fuses no complex numbers."""
    (real, imaginary), (cos, sin) = states.unflatten(-1, (-1, 2)).unbind(-1), rotation.unbind(-1)
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1).flatten(-2)


AttentionInterface.register(IMPLEMENTATION, _attention)
