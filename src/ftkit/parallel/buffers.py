"""Buffers reach a device by copying."""

import torch
from torch import Tensor, nn


def copy_buffers(model: nn.Module, device: torch.device) -> None:
    """They keep their values and dtype, their persistence, and any sharing between modules.

    FSDP2 would move them by assigning to `.data`, which fails between the tensor types of different back ends.
    """
    copies: dict[Tensor, Tensor] = {}
    for path, buffer in list(model.named_buffers(remove_duplicate=False)):
        if buffer not in copies:
            copies[buffer] = buffer.to(device)
        _set_buffer(model, path, copies[buffer])


def allocate_parameters(model: nn.Module, device: torch.device) -> None:
    """`to_empty`, which would also wipe the buffers, for the parameters alone."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=device)
    for path, buffer in buffers.items():
        _set_buffer(model, path, buffer)


def _set_buffer(model: nn.Module, path: str, buffer: Tensor) -> None:
    owner, _, name = path.rpartition(".")
    model.get_submodule(owner)._buffers[name] = buffer
