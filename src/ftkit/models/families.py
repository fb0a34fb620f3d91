"""All that ftkit knows about particular families. One that is not here is tried, and trusted if its twin agrees."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Style = Literal["colwise", "rowwise"]

# Sibling layers that read the same input, and so can be one matmul.
SHARED_INPUTS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("query", "key", "value"))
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
}


@dataclass(frozen=True)
class Family:
    # By layer name. It completes the TP plan that the model brings.
    tensor_styles: Mapping[str, Style] = field(default_factory=dict)
    # Column-wise layers that hold several outputs, with the config's keys for their relative widths.
    packed: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # The class of an MoE block that runs every expert on every token, scaling each expert's input by its score.
    dense_moe_block: str | None = None
    # Queries of layers without RoPE are scaled by position, which the model counts from the start of the batch.
    query_temperature: bool = False


_LLAMA_LIKE = Family(_SEPARATE)

# By the `model_type` of the text model's config.
FAMILIES: Mapping[str, Family] = {
    "llama": _LLAMA_LIKE,
    "llama4_text": Family(_SEPARATE, dense_moe_block="Llama4TextMoe", query_temperature=True),
    "qwen2": _LLAMA_LIKE,
    "qwen3": _LLAMA_LIKE,
    "qwen3_moe": _LLAMA_LIKE,
    "mistral": _LLAMA_LIKE,
    "mixtral": _LLAMA_LIKE,
    "gemma2": _LLAMA_LIKE,
    "gemma3_text": _LLAMA_LIKE,
    "granitemoe": _LLAMA_LIKE,
    "gpt_oss": _LLAMA_LIKE,
    "phi3": Family(
        {"qkv_proj": "colwise", "o_proj": "rowwise", "gate_up_proj": "colwise", "down_proj": "rowwise"},
        packed={
            "qkv_proj": ("num_attention_heads", "num_key_value_heads", "num_key_value_heads"),
            "gate_up_proj": ("intermediate_size", "intermediate_size"),
        },
    ),
}

# Multimodal models that hand text to their language model unchanged, so that its twin speaks for them.
TEXT_WRAPPERS = ("llama4", "gemma3", "mistral3", "llava", "idefics3")

# Config keys that may differ from layer to layer on the fast path, which reads them from the layers themselves.
PER_LAYER_SIZES = frozenset({"head_dim", "num_key_value_heads", "intermediate_size"})

# Config keys by which families scale or cap their logits.
LOGIT_MULTIPLIER, LOGIT_DIVISOR, LOGIT_CAP = "logit_scale", "logits_scaling", "final_logit_softcapping"
