"""Where each of torchtune's layers lies in the transformers model, and how its rows are ordered there."""

import re
from dataclasses import dataclass
from typing import Any

from ftkit.errors import UserError
from ftkit.models.anatomy import decoder_path, path_of

# By `model_type`: whether torchtune reorders the rows of q and k, for a RoPE that turns neighbouring pairs.
REORDERED = {
    **dict.fromkeys(("llama", "mistral", "gemma", "gemma2", "mllama"), True),
    **dict.fromkeys(("qwen2", "qwen3", "phi3", "llama4", "llama4_text"), False),
}
_ATTENTION = {"q_proj": "q_proj", "k_proj": "k_proj", "v_proj": "v_proj", "output_proj": "o_proj"}
_GATED = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_TWO_LAYERS = {"w1": "fc1", "w2": "fc2"}
_TOWERS = {
    "encoder.clip": "vision_model.transformer",
    "encoder.projection": "vision_model.global_transformer",
    "encoders.vision.clip": "vision_model.model",
}
_PROJECTORS = {
    "encoder.projection.output": "multi_modal_projector",
    "encoders.vision.projection.output.0": "vision_model.vision_adapter.mlp.fc1",
    "encoders.vision.projection.output.2": "vision_model.vision_adapter.mlp.fc2",
    "encoders.vision.projection.output.4": "multi_modal_projector.linear_1",
}
_IN_BLOCK = re.compile(
    r"(?:(?P<tower>.+)\.)?layers\.(?P<number>\d+)\.(?:layer\.|(?P<cross>fusion_layer\.))?"
    r"(?P<part>attn|mlp)(?P<inner>\.shared_expert|\.experts)?\.(?P<leaf>\w+)"
)


@dataclass(frozen=True)
class Place:
    """The rows of a transformers layer that one of torchtune's layers stands for."""

    path: str  # of a linear layer, or of the experts' parameter
    first_row: int = 0  # of a layer that holds several of torchtune's
    rows: int | None = None  # None for all
    heads: int | None = None  # set where the rows of each head are reordered


def place_of(name: str, model: Any) -> Place:
    """Find a torchtune layer, such as `layers.0.attn.q_proj`, in the transformers model."""
    found = _IN_BLOCK.fullmatch(name)
    if name in ("output", "decoder.output"):
        return Place(path_of(model, model.get_output_embeddings()))
    if name in _PROJECTORS:
        return Place(_beside_decoder(_PROJECTORS[name], model))
    if found and found["tower"] in _TOWERS and (leaf := (_ATTENTION | _TWO_LAYERS).get(found["leaf"])):
        part = "self_attn" if found["part"] == "attn" else "mlp"
        return Place(_beside_decoder(f"{_TOWERS[found['tower']]}.layers.{found['number']}.{part}.{leaf}", model))
    if found and found["tower"] in (None, "decoder"):
        block = f"{decoder_path(model)}.layers.{_block_number(found, model.config.get_text_config())}"
        if found["part"] == "attn" and found["leaf"] in _ATTENTION:
            return _in_attention(block, _ATTENTION[found["leaf"]], bool(found["cross"]), model.config)
        if found["part"] == "mlp" and found["leaf"] in _GATED:
            return _in_mlp(block, found["inner"] or "", _GATED[found["leaf"]], model.config)
    raise UserError(f"The adapter has a layer {name}, which has no place in a {model.config.model_type} model.")


def _beside_decoder(path: str, model: Any) -> str:
    return path if hasattr(model, "vision_model") else f"model.{path}"


def _block_number(found: re.Match[str], text: Any) -> int:
    """Return transformers' number of a block.

    torchtune wraps a cross-attention layer together with the next layer. transformers numbers both.
    """
    crossing = getattr(text, "cross_attention_layers", None) or ()
    number = int(found["number"])
    for index in sorted(crossing):
        number += index <= number
    return number - bool(found["cross"])


def _in_attention(block: str, leaf: str, cross: bool, config: Any) -> Place:
    """Find one of torchtune's attention projections in a block."""
    text = config.get_text_config()
    heads = {"q_proj": text.num_attention_heads, "k_proj": text.num_key_value_heads, "v_proj": text.num_key_value_heads}
    if config.model_type == "phi3" and leaf in heads:
        size = text.hidden_size // text.num_attention_heads
        before = sum(list(heads.values())[: list(heads).index(leaf)])
        return Place(f"{block}.self_attn.qkv_proj", before * size, heads[leaf] * size)
    reordered = REORDERED[config.model_type] and leaf in ("q_proj", "k_proj") and not cross
    return Place(f"{block}.{'cross_attn' if cross else 'self_attn'}.{leaf}", heads=heads[leaf] if reordered else None)


def _in_mlp(block: str, inner: str, leaf: str, config: Any) -> Place:
    parent = f"{block}.{'feed_forward' if config.model_type.startswith('llama4') else 'mlp'}{inner}"
    if leaf != "down_proj" and (config.model_type == "phi3" or inner == ".experts"):
        width = config.get_text_config().intermediate_size
        return Place(f"{parent}.gate_up_proj", width * (leaf == "up_proj"), width)
    return Place(f"{parent}.{leaf}")
