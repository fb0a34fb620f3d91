"""All that ftkit knows about particular families. One that is not here is tried, and trusted if its twin agrees."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Style = Literal["colwise", "rowwise"]

# Sibling layers that read the same input, and so can be one matmul.
SHARED_INPUTS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("query", "key", "value"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_z", "in_proj_b", "in_proj_a"),
)
# Latent attention compresses its input before any head exists, so under TP every rank computes these whole.
LATENT_PROJECTIONS = ("q_a_proj", "kv_a_proj_with_mqa")
ROUTER_NAMES = ("router", "gate", "shared_expert_gate")
# State-space mixers hand these layers' weights to fused kernels, past any adapter.
MIXER_INTERNALS = ("dt_proj", "out_proj")

_SEPARATE: dict[str, Style] = {
    "q_proj": "colwise",
    "k_proj": "colwise",
    "v_proj": "colwise",
    "o_proj": "rowwise",
    "gate_proj": "colwise",
    "up_proj": "colwise",
    "down_proj": "rowwise",
    "q_b_proj": "colwise",
    "kv_b_proj": "colwise",
}


@dataclass(frozen=True)
class Family:
    """What ftkit must be told about a family, since its config and modules do not show it."""

    # By layer name. It completes the TP plan that the model brings.
    tensor_styles: Mapping[str, Style] = field(default_factory=dict)
    # Column-wise layers that hold several outputs, with the config's keys for their relative widths.
    fused_outputs: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # The class of an MoE block that runs every expert on every token, scaling each expert's input by its score.
    dense_moe_block: str | None = None
    # Queries of layers without RoPE are scaled by position, which the model counts from the start of the batch.
    query_temperature: bool = False
    # RoPE is a product of complex numbers, in the layers that have `use_rope`.
    complex_rope: bool = False
    # Its RMSNorm computes what `torch.nn.RMSNorm` does, which on a GPU is one kernel in place of eight.
    standard_norms: bool = False


_LLAMA_LIKE, _OWN_NORMS = Family(_SEPARATE, standard_norms=True), Family(_SEPARATE)

# By the `model_type` of the text model's config.
FAMILIES: Mapping[str, Family] = {
    "llama": _LLAMA_LIKE,
    "llama4_text": Family(
        _SEPARATE, dense_moe_block="Llama4TextMoe", query_temperature=True, complex_rope=True, standard_norms=True
    ),
    "qwen2": _LLAMA_LIKE,
    "qwen3": _LLAMA_LIKE,
    "qwen3_moe": _LLAMA_LIKE,
    "mistral": _LLAMA_LIKE,
    "mixtral": _LLAMA_LIKE,
    "gemma2": _OWN_NORMS,
    "gemma3_text": _OWN_NORMS,
    "granitemoe": _LLAMA_LIKE,
    "gpt_oss": _OWN_NORMS,
    "qwen2_5_vl_text": _LLAMA_LIKE,
    "qwen3_vl_text": _LLAMA_LIKE,
    "qwen3_vl_moe_text": _LLAMA_LIKE,
    "qwen3_5_text": _OWN_NORMS,
    "qwen3_5_moe_text": _OWN_NORMS,
    "gemma4_text": _OWN_NORMS,
    "gemma4_unified_text": _OWN_NORMS,
    "lfm2": _LLAMA_LIKE,
    "nemotron_h": _LLAMA_LIKE,
    "deepseek_v3": _LLAMA_LIKE,
    "glm4_moe": _LLAMA_LIKE,
    "glm4_moe_lite": _LLAMA_LIKE,
    "phi3": Family(
        {"qkv_proj": "colwise", "o_proj": "rowwise", "gate_up_proj": "colwise", "down_proj": "rowwise"},
        fused_outputs={
            "qkv_proj": ("num_attention_heads", "num_key_value_heads", "num_key_value_heads"),
            "gate_up_proj": ("intermediate_size", "intermediate_size"),
        },
        standard_norms=True,
    ),
}

# Multimodal models that are known to hand text to their language model unchanged.
TEXT_WRAPPERS = (
    *("llama4", "gemma3", "gemma4", "gemma4_unified", "mistral3", "llava", "idefics3"),
    *("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
)


def bidirectional_image_layers(config: Any) -> tuple[str, ...]:
    """Return the types of layer in which an image's tokens all see each other. `config` is the whole model's."""
    is_asked_for = getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision"
    if config.model_type == "gemma3" or (config.model_type == "gemma4_unified" and is_asked_for):
        return ("full_attention", "sliding_attention")
    return ("sliding_attention",) if config.model_type == "gemma4" and is_asked_for else ()


# Config keys that may differ from layer to layer on the fast path, which reads them from the layers themselves.
PER_LAYER_SIZES = frozenset({"head_dim", "num_key_value_heads", "intermediate_size"})

# Config keys by which families scale or cap their logits.
LOGIT_MULTIPLIER, LOGIT_DIVISOR, LOGIT_CAP = "logit_scale", "logits_scaling", "final_logit_softcapping"
# Multimodal models whose own output head ignores those keys of their language model's config.
UNSCALED_WRAPPERS = ("cohere2_vision", "llava_next")
