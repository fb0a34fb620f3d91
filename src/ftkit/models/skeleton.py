"""A transformers model with no weights yet."""

import copy
from typing import Any

import torch

from ftkit.errors import UserError
from ftkit.models.anatomy import decoder_path, tower_paths


def build_skeleton(
    model_class: Any, config: Any, dtype: torch.dtype, attention: str | None = None, without_towers: bool = False
) -> Any:
    """Build a model with frozen parameters on the meta device, and real buffers on the host.

    `without_towers` leaves out a multimodal model's encoders and projectors.
    """
    options = {} if attention is None else {"attn_implementation": attention}
    try:
        with torch.device("meta"):
            model = model_class._from_config(copy.deepcopy(config), dtype=dtype, **options)
    except ImportError as error:  # such as timm, for the vision encoder of Gemma 3n
        other_way = " To train on text without it, set model.text_only=true." * (config.get_text_config() is not config)
        raise UserError(
            f"{model_class.__name__} needs another package: {' '.join(str(error).split())}{other_way}"
        ) from error
    for path in tower_paths(model, decoder_path(model)) if without_towers else ():
        model.set_submodule(path, torch.nn.Identity())
    real: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # holding the old buffer keeps its id from being reused
    for module in model.modules():
        module._is_hf_initialized = False
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.is_meta:
                module._buffers[name] = real.setdefault(id(buffer), (buffer, torch.zeros_like(buffer, device="cpu")))[1]
    # As in `from_pretrained`, the model's own initialisation computes the buffers that its files do not hold.
    for parameter in model.parameters():
        parameter._is_hf_initialized = True  # random values take milliseconds for each tensor on the meta device
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
    return model.requires_grad_(False)
