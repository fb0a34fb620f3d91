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
    # Its layers differ in their head size, and the last ones reuse the keys of earlier ones.
    "gemma4": ("gemma4_text", _SHARED_KEYS | {"global_head_dim": 16}),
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
