"""Checkpointing with frozen embeddings, on any module."""

import collections

import peft
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from ftkit.models.anatomy import block_paths, inside
from ftkit.parallel import recomputation
from ftkit.parallel.offloading import ActivationOffloader
from ftkit.parallel.recomputation import enable_activation_checkpointing
from tests.support.towers import FAMILIES, tower_model

MODES = [("full", False), ("full", True), ("selective", False), ("offload", False), ("offload", True)]


def adapted(name):
    """With a non-zero adapter inside the blocks of each tower, and everything else frozen."""
    model, inputs = tower_model(name)
    blocks = block_paths(model)
    targets = [
        path
        for path, module in model.named_modules()
        if (isinstance(module, nn.Linear) or (isinstance(module, nn.Conv2d) and module.groups == 1))
        and any(inside(path, block) for block in blocks)
        and not path.endswith(("mixer.out_proj", "dt_proj"))
    ]
    targets = targets or ["c_attn", "c_fc"]
    return peft.inject_adapter_in_model(
        peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False), model
    ), inputs


def gradients(model, inputs):
    torch.manual_seed(0)
    outputs = [each for each in tree_leaves(model(**inputs)) if isinstance(each, torch.Tensor) and each.requires_grad]
    sum((output * torch.randn_like(output)).sum() for output in outputs).backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None and each.grad.any()}


@pytest.mark.parametrize(("mode", "reentrant"), MODES[:3])
@pytest.mark.parametrize("family", FAMILIES)
def test_adapters_get_the_same_gradients(family, mode, reentrant):
    expected = gradients(*adapted(family))
    model, inputs = adapted(family)
    names, calls = list(model.state_dict()), collections.Counter()
    for path, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, path=path: calls.update([path]))
    enable_activation_checkpointing(model, mode, reentrant=reentrant)
    torch.testing.assert_close(gradients(model, inputs), expected)
    assert expected and list(model.state_dict()) == names
    assert any(count == 2 for path, count in calls.items() if "lora_A" in path)


class Pairs(nn.Module):
    """An embedding that returns a tuple, which the model then changes in place."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(9, 4), requires_grad=False)

    def forward(self, ids):
        return self.table[ids], ids


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, *, hidden):
        return self.second(self.first(hidden).mul_(2).sin()).tanh()


class Homemade(nn.Module):
    def __init__(self, declares):
        super().__init__()
        torch.manual_seed(0)
        self.lookup, self.blocks = Pairs(), nn.ModuleList([Block(), Block()])
        if declares:
            self.get_input_embeddings = lambda: self.lookup

    def forward(self, ids):
        hidden = self.lookup(ids)[0].add_(1)
        for block in self.blocks:
            hidden = block(hidden=hidden)
        return hidden


IDS = {"ids": torch.arange(5)}


@pytest.mark.parametrize(("mode", "reentrant"), MODES)
def test_any_module_works(mode, reentrant):
    enable_activation_checkpointing(model := Homemade(declares=True), mode, reentrant=reentrant)
    torch.testing.assert_close(gradients(model, IDS), gradients(Homemade(declares=True), IDS))


def test_without_embeddings_there_is_one_warning(monkeypatch):
    monkeypatch.setattr(recomputation.log, "warn", (said := []).append)
    enable_activation_checkpointing(Homemade(declares=True))
    enable_activation_checkpointing(model := Homemade(declares=False))
    assert len(said) == 1 and "get_input_embeddings" in said[0]
    assert len(gradients(model, IDS)) == 8


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_it_is_the_hooks_that_save_reentrant_checkpointing(monkeypatch):
    monkeypatch.setattr(recomputation, "require_embedding_gradients", lambda _: True)
    enable_activation_checkpointing(model := Homemade(declares=True), reentrant=True)
    assert not model(**IDS).requires_grad


def test_selective_repeats_only_the_matmuls_whose_results_were_changed():
    def flops(mode):
        model = Homemade(declares=True)
        recomputation.require_embedding_gradients(model)
        if mode:
            enable_activation_checkpointing(model, mode)
        with FlopCounterMode(display=False) as counter:
            gradients(model, IDS)
        return counter.get_total_flops() // (2 * 5 * 4 * 4)

    assert [flops(mode) for mode in (None, "selective", "full")] == [12, 14, 16]


def test_offloading_sends_each_blocks_input_to_the_host(monkeypatch):
    sent, pack = [], ActivationOffloader.pack
    monkeypatch.setattr(ActivationOffloader, "pack", lambda self, each: sent.append(each.shape) or pack(self, each))
    enable_activation_checkpointing(model := Homemade(declares=True), "offload")
    gradients(model, IDS)
    assert [shape for shape in sent if shape != (0,)] == [(5, 4), (5, 4)]
