"""Modules that are trained whole: PEFT's `modules_to_save`."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ftkit.adapters.lora import Adapter
from ftkit.errors import UserError
from ftkit.runtime.shards import fill


class SavedModule(Adapter):
    """A module that is trained whole. Its parameters stay registered in the module that computes with them."""

    def __init__(self, model: nn.Module, name: str, keys: dict[str, list[str]], buffers: list[str]) -> None:
        super().__init__()
        self.name = name
        self.root = (model,)  # in a tuple, so that it is not registered as a child
        self.stored_as = keys  # a tied parameter is stored under each of its paths
        self.stored_buffers = buffers  # PEFT expects these in the file too

    def tensors(self) -> dict[str, nn.Parameter]:
        parameters = dict(self.root[0].get_submodule(self.name).named_parameters(remove_duplicate=False))
        return {leaf: parameters[leaf] for leaf in self.stored_as}

    def to_peft(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        stored = {key: self.root[0].get_buffer(key).to("cpu", copy=True) for key in self.stored_buffers}
        for leaf, (first, *others) in self.stored_as.items():
            stored |= {first: values[leaf]} | {key: values[leaf].clone() for key in others}
        return stored

    def from_peft(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        for first, *others in self.stored_as.values():
            for key in (key for key in others if not torch.equal(stored[first], stored[key])):
                raise UserError(
                    f"The adapter has different values for {first} and {key}, which this run ties. "
                    "Set lora.ensure_weight_tying=false."
                )
        return {leaf: stored[keys[0]] for leaf, keys in self.stored_as.items()}

    def load(self, stored: dict[str, Tensor]) -> None:
        super().load(stored)
        for key in self.stored_buffers:
            fill(self.root[0].get_buffer(key), stored[key])


def train_whole(model: nn.Module, paths: Sequence[str], keep_ties: bool, rows: Mapping[nn.Module, int]) -> None:
    """Give the modules float32 parameters of their own, which parts them from any that they were tied to.

    With `keep_ties`, ties between two of these modules hold. The tables in `rows` grow to that length.
    """
    saved = []
    copies: dict[Tensor, tuple[nn.Parameter, list[str]]] = {}
    for path in paths:
        module = model.get_submodule(path)
        copies = copies if keep_ties else {}
        frozen = dict(module.named_parameters(remove_duplicate=False))
        keys: dict[str, list[str]] = {}
        for leaf, original in frozen.items():
            inner, _, kind = leaf.rpartition(".")
            owner = module.get_submodule(inner)
            if original not in copies:
                shape = (rows[owner], *original.shape[1:]) if owner in rows else original.shape
                trained = nn.Parameter(torch.empty(shape, dtype=torch.float32, device="meta"))
                copies[original] = (trained, keys.setdefault(leaf, []))
            setattr(owner, kind, copies[original][0])
            copies[original][1].append(f"{path}.{leaf}")
        buffers = [f"{path}.{leaf}" for leaf in module.state_dict() if leaf not in frozen]
        saved.append(SavedModule(model, path, keys, buffers))
    if saved:
        model.add_module("trained_whole", nn.ModuleList(saved))
