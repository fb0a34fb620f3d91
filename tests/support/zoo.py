"""Tiny random models of many families, with windows, chunks and caps small enough to matter."""

import torch
import transformers

VOCABULARY = 97

_BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_MOE = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LLAMA4 = _BASE | {
    "head_dim": 8,
    "intermediate_size_mlp": 64,
    "num_local_experts": 8,
    "num_experts_per_tok": 1,
    "attention_chunk_size": 8,
    "no_rope_layer_interval": 2,
    "floor_scale": 4,
    "attn_scale": 0.5,
}
_GEMMA3 = _BASE | _MIXED | {"head_dim": 16, "query_pre_attn_scalar": 12}
_VISION = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 7}
_LLAMA4_VISION = _VISION | {
    "intermediate_size": 128,
    "vision_output_dim": 32,
    "projector_input_dim": 32,
    "projector_output_dim": 32,
}
_SHARED_KEYS = _BASE | {
    "head_dim": 8,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 8,
}
_MAMBA = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}
_DELTA_NET = _BASE | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED_EXPERT = _QWEN_MOE | {"shared_expert_intermediate_size": 32}
_QWEN_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}


def _m_rope(*section, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(section), **others}}


_QWEN3_5 = _DELTA_NET | _m_rope(2, 1, 1, partial_rotary_factor=0.5)
_GROUPED_MOE = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_group": 2,
    "topk_group": 1,
}
_LATENT = _BASE | _GROUPED_MOE | {"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 16}
_LATENT |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
_GEMMA4 = _SHARED_KEYS | {"global_head_dim": 16, "final_logit_softcapping": 3.0}
_NEMOTRON = {key: value for key, value in _BASE.items() if key != "num_hidden_layers"} | _GROUPED_MOE
_NEMOTRON |= {"layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"], "head_dim": 8}
_NEMOTRON |= {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 4, "chunk_size": 8}
_NEMOTRON |= {"moe_shared_expert_intermediate_size": 32}
_MAMBA_HEADS = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}

# Name: model type and settings.
LISTED = {
    "llama": ("llama", _BASE),
    "llama_tied": ("llama", _BASE | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama4": ("llama4", {"text_config": _LLAMA4, "vision_config": _LLAMA4_VISION}),
    "llama4_interleaved": ("llama4_text", _LLAMA4 | {"interleave_moe_layer_step": 2}),
    "qwen2": ("qwen2", _BASE | _MIXED | {"use_sliding_window": True, "intermediate_size": 45}),
    "qwen3": ("qwen3", _BASE | {"head_dim": 16}),
    "qwen3_moe": (
        "qwen3_moe",
        _BASE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
    ),
    "mistral": ("mistral", _BASE | {"sliding_window": 6}),
    "mixtral": ("mixtral", _BASE | _MOE),
    "gemma2": (
        "gemma2",
        _BASE
        | _MIXED
        | {"head_dim": 16, "query_pre_attn_scalar": 12, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma3_vision": (
        "gemma3",
        {"text_config": _GEMMA3, "vision_config": _VISION | {"intermediate_size": 32}, "mm_tokens_per_image": 4},
    ),
    "mistral3": (
        "mistral3",
        {
            "text_config": _BASE | {"model_type": "mistral", "head_dim": 8},
            "vision_config": _VISION | {"intermediate_size": 32},
        },
    ),
    "phi3": ("phi3", _BASE | {"sliding_window": 6}),
    "granitemoe": (
        "granitemoe",
        _BASE
        | _MOE
        | {
            "logits_scaling": 3.0,
            "embedding_multiplier": 2.0,
            "residual_multiplier": 0.5,
            "attention_multiplier": 0.3,
            "tie_word_embeddings": True,
        },
    ),
    "gpt_oss": ("gpt_oss", _BASE | _MIXED | _MOE | {"head_dim": 8, "intermediate_size": 32}),
    "qwen3_5": ("qwen3_5", {"text_config": _QWEN3_5, "vision_config": _QWEN_VISION}),
    "qwen3_5_text": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe", {"text_config": _QWEN3_5 | _SHARED_EXPERT, "vision_config": _QWEN_VISION}),
    "qwen3_vl": (
        "qwen3_vl",
        {
            "text_config": _BASE | {"head_dim": 16} | _m_rope(4, 2, 2),
            "vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0]},
        },
    ),
    "qwen2_5_vl": ("qwen2_5_vl", {"text_config": _BASE | _m_rope(2, 1, 1), "vision_config": _QWEN_VISION}),
    # Its layers differ in their head size, and the last ones reuse the keys of earlier ones.
    "gemma4": ("gemma4_text", _GEMMA4),
    "gemma4_moe": (
        "gemma4",
        {
            "text_config": _GEMMA4
            | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
            | {"attention_k_eq_v": True, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0},
        },
    ),
    "gemma4_unified": (
        "gemma4_unified",
        {"text_config": _BASE | _MIXED | {"head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 3.0}},
    ),
    "lfm2": ("lfm2", _BASE | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "nemotron_h": ("nemotron_h", _NEMOTRON),
    "deepseek_v3": ("deepseek_v3", _LATENT | {"first_k_dense_replace": 1}),
    "glm4_moe_lite": ("glm4_moe_lite", _LATENT | {"v_head_dim": 16}),
    "glm4_moe": ("glm4_moe", _BASE | _GROUPED_MOE | {"head_dim": 16, "first_k_dense_replace": 1}),
}
UNLISTED = {
    "gpt2": (
        "gpt2",
        {
            "vocab_size": VOCABULARY,
            "n_embd": 32,
            "n_layer": 2,
            "n_head": 4,
            "resid_pdrop": 0.0,
            "embd_pdrop": 0.0,
            "attn_pdrop": 0.0,
        },
    ),
    "mamba": ("mamba", _MAMBA),
    "mamba2": ("mamba2", _MAMBA | {"num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8}),
    "jamba": (
        "jamba",
        _BASE
        | {
            "num_experts": 4,
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "mamba_d_state": 4,
            "use_mamba_kernels": False,
        },
    ),
    "cohere": ("cohere", _BASE | {"logit_scale": 0.5}),
    "olmo2": ("olmo2", _BASE),
    "granite": ("granite", _BASE | {"logits_scaling": 2.0}),
    "smollm3": ("smollm3", _BASE | {"no_rope_layer_interval": 2}),
    "phi": ("phi", _BASE),
    "starcoder2": ("starcoder2", _BASE | {"sliding_window": 6}),
    "gpt_neox": ("gpt_neox", _BASE),
    "opt": ("opt", _BASE | {"ffn_dim": 48, "word_embed_proj_dim": 16, "dropout": 0.0}),
    "bloom": ("bloom", {"vocab_size": VOCABULARY, "hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "falcon": (
        "falcon",
        {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4},
    ),
    "qwen2_moe": (
        "qwen2_moe",
        _BASE
        | {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "shared_expert_intermediate_size": 32,
        },
    ),
    # These are made of known kinds of layer.
    "qwen3_next": ("qwen3_next", _DELTA_NET | _SHARED_EXPERT),
    "lfm2_moe": ("lfm2_moe", _BASE | _QWEN_MOE | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}),
    "bamba": ("bamba", _BASE | _MAMBA_HEADS | {"attn_layer_indices": [1]}),
    "granitemoehybrid": ("granitemoehybrid", _BASE | _MOE | _MAMBA_HEADS | {"layer_types": ["mamba", "attention"]}),
    "qwen2_vl": (
        "qwen2_vl",
        {"text_config": _BASE | _m_rope(2, 1, 1), "vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 32}},
    ),
    # Its head does not scale the logits, as its language model's would.
    "cohere2_vision": (
        "cohere2_vision",
        {
            "text_config": _BASE | _MIXED | {"logit_scale": 0.5},
            "vision_config": _VISION | {"intermediate_size": 32},
            "alignment_intermediate_size": 32,
        },
    ),
    # Only its language model declares that it uses the attention registry.
    "deepseek_vl": ("deepseek_vl", {"text_config": _BASE, "vision_config": _VISION | {"intermediate_size": 32}}),
    # In training it reads a linear layer's weight, and never calls the layer.
    "gemma3n": ("gemma3n_text", _SHARED_KEYS | {"laurel_rank": 4, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]}),
    # Its heads must add up to the hidden size.
    "helium": ("helium", _BASE | {"head_dim": 8}),
    # Its attention layers compute a mask of their own.
    "doge": ("doge", _BASE),
    # Its routers stay in float32.
    "ernie4_5_moe": ("ernie4_5_moe", _BASE | {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16}),
    # transformers' own sdpa and eager attention disagree on it.
    "gemma_bidirectional": ("gemma", _BASE | {"head_dim": 8, "use_bidirectional_attention": True}),
}
_ENCODER = {key: value for key, value in _BASE.items() if key != "num_key_value_heads"}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
ENCODERS = {
    "modernbert": (
        "modernbert",
        _ENCODER
        | {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 6}
        | {"cls_token_id": 1, "sep_token_id": 2},
    ),
    "bert": ("bert", _ENCODER | _NO_DROPOUT),
    "roberta": ("roberta", _ENCODER | _NO_DROPOUT | {"pad_token_id": 5}),  # which some rows contain
    "distilbert": ("distilbert", _ENCODER | {"hidden_dim": 48, "dropout": 0.0, "attention_dropout": 0.0}),
    "deberta": ("deberta-v2", _ENCODER | _NO_DROPOUT),
}


def tiny_config(name, **changes):
    kind, settings = (LISTED | UNLISTED | ENCODERS)[name]
    return transformers.AutoConfig.for_model(kind, **(settings | changes))


def model_class(config):
    if config.model_type in {kind for kind, _ in ENCODERS.values()}:
        return transformers.MODEL_FOR_MASKED_LM_MAPPING[type(config)]
    multimodal = config.get_text_config() is not config
    auto = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if multimodal else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return auto[type(config)]


def tiny_model(name, **changes):
    config = tiny_config(name, **changes)
    torch.manual_seed(0)
    model = model_class(config)(config)
    with torch.no_grad():
        for parameter in model.parameters():  # the default scale would hide a wrong mask, bias or norm
            parameter.normal_(std=0.15) if parameter.ndim > 1 else parameter.add_(0.1 * torch.randn_like(parameter))
    return model
