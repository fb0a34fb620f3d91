"""What CUDA graphs need from each micro-batch: a mark where it begins, and weights that never move."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from ftkit.runtime.device import private_memory


def prepare_for_replay(
    decoder: nn.Module, blocks: Sequence[nn.Module], device: torch.device, dtype: torch.dtype
) -> None:
    """After sharding, on a plan that keeps the weights gathered."""
    units = [each for block in blocks for each in block.modules() if isinstance(each, FSDPModule)]
    magnitudes = [each for name, each in decoder.named_parameters() if name.endswith(".magnitude")]
    memory = private_memory(device.type)

    def begin(*_: Any) -> None:
        # FSDP adds float32 gradients up where they first landed: in memory that the next graph writes over.
        # So does autograd for DoRA's magnitudes, which are float32 in any run.
        for parameter in decoder.parameters() if dtype == torch.float32 else magnitudes:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()
        # Without the mark, each block of a pass with no backward would overwrite the output of the one before.
        torch.compiler.cudagraph_mark_step_begin()
        # FSDP frees the gathered weights after each step, and a graph is recorded again if one comes back elsewhere.
        with memory():
            for unit in units:
                unit.unshard()

    decoder.register_forward_pre_hook(begin)
