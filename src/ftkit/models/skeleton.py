"""A transformers model with no weights yet."""

import copy
from typing import Any

import torch


def build_skeleton(model_class: Any, config: Any, dtype: torch.dtype, attention: str | None = None) -> Any:
    """Frozen parameters on the meta device, and real buffers on the host."""
    options = {} if attention is None else {"attn_implementation": attention}
    with torch.device("meta"):
        model = model_class._from_config(copy.deepcopy(config), dtype=dtype, **options)
    real: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # holding the old buffer keeps its id from being reused
    for module in model.modules():
        module._is_hf_initialized = False
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.is_meta:
                module._buffers[name] = real.setdefault(id(buffer), (buffer, torch.zeros_like(buffer, device="cpu")))[1]
    # As in `from_pretrained`, the model's own initialisation computes the buffers that its files do not hold.
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
    return model.requires_grad_(False)
