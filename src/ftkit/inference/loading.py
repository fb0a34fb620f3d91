"""A plain transformers model on one device, with the adapter merged in by the code that `ftkit merge` uses."""

import copy
from typing import Any

import torch
import transformers

from ftkit.config.schema import ModelConfig
from ftkit.errors import UserError
from ftkit.inference.adaptation import Adaptation
from ftkit.inference.merged_weights import MergedWeights
from ftkit.models.description import ModelDescription
from ftkit.runtime.device import GIB, has_fast_bfloat16


def generation_dtype(model: ModelConfig, description: ModelDescription, device: torch.device, memory: int) -> Any:
    """It refuses a model that cannot generate, or does not fit into `memory`."""
    if description.bidirectional:
        raise UserError(f"{model.path} is a masked language model, and generates nothing. `ftkit eval` gives its loss.")
    parameters = description.sizes.parameters
    if model.dtype != "auto":
        dtype = getattr(torch, model.dtype)
    elif device.type == "cpu" and 4 * parameters <= memory / 2:
        stored_wide = description.config.dtype in (None, torch.float32)
        dtype = torch.float32 if stored_wide or not has_fast_bfloat16(device) else torch.bfloat16
    else:
        dtype = torch.bfloat16 if has_fast_bfloat16(device) or 4 * parameters > memory / 2 else torch.float32
    if (size := parameters * dtype.itemsize) > memory:
        raise UserError(
            f"Generating holds the whole model on one device. It takes {size / GIB:.1f} GiB, and there are "
            f"{memory / GIB:.1f} GiB. Write it out with `ftkit merge`, and generate with a server that shards it."
        )
    return dtype


def load_merged(adaptation: Adaptation, model: ModelConfig, device: torch.device, dtype: torch.dtype) -> Any:
    merged, description = MergedWeights(adaptation, model), adaptation.adapted
    weights: dict[str, torch.Tensor] = {}
    for name, shape in merged.shapes.items():
        if name in merged and (adaptation.unties or merged.source(name) == name):
            # transformers knows which vectors stay in float32.
            values = merged.rounded(name, dtype) if len(shape) > 1 and merged.differs(name) else merged.read(name, ())
            weights[name] = values  # on the host, since transformers reserves the model's size on the device again
    # transformers' other kernels leave these features out.
    eager = description.attention_features & {"softcap", "sinks"} or model.attention == "eager"
    watched = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        return description.model_class.from_pretrained(
            None,
            config=copy.deepcopy(description.config),
            state_dict=weights,
            dtype=dtype,
            device_map={"": device},
            attn_implementation="eager" if eager else None,
        )
    finally:
        if watched:
            transformers.logging.enable_progress_bar()
