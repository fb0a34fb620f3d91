"""Moving a meta-device model's buffers to the device, and allocating its parameters there."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def copy_buffers(model: nn.Module, device: torch.device) -> None:
    """Copy every buffer to the device, keeping its values, dtype and persistence, and any sharing between modules.

    FSDP2 would move them by assigning to `.data`, which fails between the tensor types of different back ends.
    """
    copies: dict[Tensor, Tensor] = {}
    for path, buffer in list(model.named_buffers(remove_duplicate=False)):
        if buffer not in copies:
            copies[buffer] = buffer.to(device)
        _set_buffer(model, path, copies[buffer])


def allocate_parameters(model: nn.Module, device_of: Callable[[Tensor], torch.device]) -> None:
    """Allocate the parameters that are still on the meta device, as `to_empty` does, but leave the buffers alone."""
    model._apply(lambda each: torch.empty_like(each, device=device_of(each)) if each.is_meta else each)


def _set_buffer(model: nn.Module, path: str, buffer: Tensor) -> None:
    owner, _, name = path.rpartition(".")
    model.get_submodule(owner)._buffers[name] = buffer
