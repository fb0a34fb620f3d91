"""Checks that a built model is what training assumes. A failure names the parameter."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ftkit.adapters.lora import trainable_parameters
from ftkit.adapters.projection import Projection
from ftkit.errors import UserError
from ftkit.models.anatomy import inside
from ftkit.models.experts import Experts
from ftkit.parallel.trainable import Trainable
from ftkit.runtime import log


def verify_model(model: nn.Module, device: torch.device) -> None:
    """Raise unless every parameter is an allocated DTensor, only adapters train, and buffers are on the device."""
    trained = {parameter for _, parameter in trainable_parameters(model)}
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, DTensor):
            raise RuntimeError(f"{name} is not a DTensor")
        if parameter.to_local().is_meta:
            raise RuntimeError(f"{name} is still on the meta device")
        if parameter.requires_grad != (parameter in trained):
            raise RuntimeError(f"{name} is {'trainable but no adapter' if parameter.requires_grad else 'frozen'}")
    for name, module in model.named_modules():
        if isinstance(module, Projection | Experts) and len({each.device_mesh for each in module.parameters()}) > 1:  # type: ignore[attr-defined]
            raise RuntimeError(f"the adapters of {name} are not on their base weight's mesh")
    for name, buffer in model.named_buffers():
        if buffer.device != device:
            raise RuntimeError(f"the buffer {name} is on {buffer.device}, not {device}")


def verify_gradients(trainable: Trainable, optional_modules: Sequence[str]) -> None:
    """After a backward pass, warn of adapters that got no gradient, and refuse the run if none got one.

    Adapters inside `optional_modules`, such as a vision tower on a step without images, are not checked.
    """
    reached = {
        name: trainable.has_gradient(name)
        for name in trainable.parameters
        if not any(inside(name, path) for path in optional_modules)
    }
    if not (missed := [name for name in reached if not reached[name]]):
        return
    finding = f"{missed[0]} and {len(missed) - 1} more of the adapters' {len(reached)} tensors got no gradient"
    if not any(reached.values()):
        raise UserError(f"{finding}: the model calls none of their layers on text. Change lora.target_modules.")
    # Some models keep layers that they never call, or only read the weights of. PEFT adapts those to no effect too.
    log.warn(f"{finding}, and stay as they are: the model does not call their layers while it trains on text.")
