"""Tiny models, with inputs, of the families whose embeddings have broken checkpointing elsewhere."""

import torch
import transformers

_LAYERS = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = _LAYERS | {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
_VISION = _LAYERS | {"image_size": 16, "patch_size": 8}
_QWEN = _TEXT | {"model_type": "qwen2", "num_key_value_heads": 2}
_MAMBA = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}
_EFFICIENTNET = {
    "image_size": 16,
    "kernel_sizes": [3, 3],
    "in_channels": [32, 16],
    "out_channels": [16, 24],
    "strides": [1, 1],
    "num_block_repeats": [1, 1],
    "expand_ratios": [1, 2],
    "hidden_dim": 24,
    "depth_coefficient": 1.0,
    "width_coefficient": 1.0,
}
_AUDIO = {"spec_size": 32, "num_mel_bins": 16, "patch_embeds_hidden_size": 8, "hidden_size": 16, "window_size": 2}
_POOLS = {"num_encoder_blocks": 2, "depths": [1, 1], "hidden_sizes": [8, 8], "patch_sizes": [3, 3], "strides": [2, 2]}


def _inputs(*names):
    torch.manual_seed(0)
    ids = torch.randint(5, 50, (2, 6))
    everything = {
        "input_ids": ids,
        "pixel_values": torch.randn(2, 3, 16, 16),
        "bbox": torch.tensor([1, 2, 30, 40]).expand(2, 6, 4),
        "input_features": torch.randn(2, 1, 64, 16),
    }
    return {name: everything[name] for name in names}


def _with_image_tokens(count):
    inputs = _inputs("input_ids", "pixel_values")
    inputs["input_ids"][:, 1 : 1 + count] = 4
    return inputs | {"use_cache": False}


_PAIRED = _inputs("input_ids", "pixel_values")
_BOTH = {"text_config": _TEXT, "vision_config": _VISION}

# Name: model type, settings, inputs.
FAMILIES = {
    "align": ("align", {"text_config": _TEXT, "vision_config": _EFFICIENTNET, "projection_dim": 24}, _PAIRED),
    "altclip": ("altclip", _BOTH, _PAIRED),
    "chinese_clip": ("chinese_clip", _BOTH, _PAIRED),
    "clap": (
        "clap",
        {"text_config": _TEXT, "audio_config": _AUDIO | {"depths": [1, 1], "num_attention_heads": [2, 2]}},
        _inputs("input_ids", "input_features"),
    ),
    "clvp": ("clvp_decoder", _TEXT | {"n_inner": 24}, _inputs("input_ids") | {"use_cache": False}),
    "clvp_encoder": (
        "clvp_encoder",
        _TEXT | {"projection_dim": 16, "use_rotary_embedding": False},
        _inputs("input_ids"),
    ),
    "falcon_mamba": ("falcon_mamba", _MAMBA, _inputs("input_ids") | {"use_cache": False}),
    # Its own tower comes from timm, which needs torchvision. This one takes the same way through the model.
    "fast_vlm": (
        "fast_vlm",
        {"text_config": _QWEN, "vision_config": _VISION | {"model_type": "siglip_vision_model"}, "image_token_id": 4},
        _inputs("input_ids") | {"use_cache": False},
    ),
    "internvl": (
        "internvl",
        {"text_config": _QWEN, "vision_config": _VISION, "image_token_id": 4},
        _with_image_tokens(1),
    ),
    "layoutlm": ("layoutlm", _TEXT, _inputs("input_ids", "bbox")),
    "layoutlmv3": (
        "layoutlmv3",
        _TEXT | {"coordinate_size": 4, "shape_size": 4, "input_size": 16, "patch_size": 8},
        _inputs("pixel_values"),
    ),
    "lilt": ("lilt", _TEXT, _inputs("input_ids", "bbox")),
    "mamba": ("mamba", _MAMBA, _inputs("input_ids") | {"use_cache": False}),
    "markuplm": ("markuplm", _TEXT | {"xpath_unit_hidden_size": 2, "max_depth": 4}, _inputs("input_ids")),
    "mlcd": ("mlcd_vision_model", _VISION, _inputs("pixel_values")),
    "poolformer": ("poolformer", _POOLS | {"padding": [1, 1]}, _inputs("pixel_values")),
    "siglip": ("siglip", _BOTH, _PAIRED),
}


def tower_model(name):
    kind, settings, inputs = FAMILIES[name]
    config = transformers.AutoConfig.for_model(
        kind, **{key: dict(v) if isinstance(v, dict) else v for key, v in settings.items()}
    )
    own_class = {"clvp_decoder": transformers.ClvpModel, "clvp_encoder": transformers.ClvpEncoder}.get(kind)
    torch.manual_seed(0)
    return (own_class(config) if own_class else transformers.AutoModel.from_config(config)).eval(), inputs
