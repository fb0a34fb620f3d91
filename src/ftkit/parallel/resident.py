"""Resident parameters: those outside FSDP, which stay on every data-parallel rank as TP or EP left them.

They stay registered as DTensors, which say where each rank's part lies. Layers compute with plain tensors that are
bound to the same attribute names, so a step runs no DTensor code.
"""

from collections.abc import Collection, Iterator, Mapping

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from ftkit.models.experts import Experts
from ftkit.parallel.mesh import Meshes
from ftkit.runtime.shards import local


def registrations(root: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """Yield each parameter with the module and the name that it is registered under. A tied one comes once for each."""
    for module in root.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            yield module, name, parameter


def replace_parameters(root: nn.Module, replacements: Mapping[nn.Parameter, nn.Parameter]) -> None:
    """Register each replacement wherever its original is, so that tied parameters stay tied."""
    for module, name, parameter in registrations(root):
        if parameter in replacements:
            module._parameters[name] = replacements[parameter]


def replicate(root: nn.Module, parameters: Collection[nn.Parameter], meshes: Meshes) -> set[nn.Parameter]:
    """Make these parameters DTensors on the whole mesh, replicated where TP or EP has not sharded them.

    Returns the new parameters.
    """
    routed = {each for bank in root.modules() if isinstance(bank, Experts) for each in bank.parameters()}
    replacements = {}
    for parameter in parameters:
        mesh = meshes.experts if parameter in routed and meshes.experts is not None else meshes.dense
        inner = parameter.placements if isinstance(parameter, DTensor) else ()
        placements = [*[Replicate()] * (mesh.ndim - len(inner)), *inner]
        shard = local(parameter.detach())
        whole = DTensor.from_local(shard, mesh, placements, shape=parameter.shape, stride=parameter.stride())
        replacements[parameter] = nn.Parameter(whole, parameter.requires_grad)
    replace_parameters(root, replacements)
    return set(replacements.values())


def bind(root: nn.Module, tensors: Mapping[nn.Parameter, Tensor]) -> None:
    """Have `module.name` return the given tensor in place of a parameter. `named_parameters` is not affected.

    Python finds an instance attribute before `nn.Module` looks among its parameters, so this works for any layer.
    """
    for module, name, parameter in registrations(root):
        if parameter in tensors:
            vars(module)[name] = tensors[parameter]


def bind_frozen(root: nn.Module, resident: Collection[nn.Parameter]) -> None:
    """Bind each frozen parameter of `resident` to its own local tensor, which shares its memory."""
    frozen = (each for each in resident if not each.requires_grad)
    bind(root, {each: nn.Parameter(local(each), requires_grad=False) for each in frozen})
