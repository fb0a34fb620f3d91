"""`torch.compile`, with the options that keep one graph valid for every number of tokens."""

from collections.abc import Callable
from typing import Any

import torch


def compile_function(function: Callable[..., Any], mode: str = "default") -> Callable[..., Any]:
    """Compile a function with static shapes, except for the axes that the caller marks as dynamic."""
    from torch._inductor import list_mode_options

    # On CUDA, the pass that pads matmuls guards on the token count whenever another side is no multiple of 8.
    return torch.compile(function, dynamic=False, options=list_mode_options(mode) | {"shape_padding": False})
