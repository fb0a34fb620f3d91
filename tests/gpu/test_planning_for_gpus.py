"""What the planner decides for a GPU, and the checks of the experts' kernel. None of it needs one."""

import pytest
import torch

from ftkit.config.compose import compose
from ftkit.errors import UserError
from ftkit.kernels.attention.backends import BACKENDS
from ftkit.models.description import describe
from ftkit.plan.planner import make_plan
from ftkit.plan.workload import Workload
from ftkit.runtime.world import World
from ftkit.train.selfcheck.grouped_matmul import grouped_mismatch
from tests.support.cases import Result, assert_same, run_ftkit
from tests.support.zoo import model_class, tiny_config

GRAPHS = "train.compile=reduce-overhead"


def plan_for(*overrides, memory=2**34):
    config = tiny_config("mixtral" if any(".ep=" in word for word in overrides) else "llama", head_dim=32)
    world = World(2, torch.device("cuda"), memory, fast_bfloat16=True)
    return make_plan(compose(overrides).config, describe(model_class(config), config), Workload(99, 50, 200), world)


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("parallel.ep=2", "EP's dispatch"),
        ("parallel.ep=1", "grouped matmul cannot be recorded"),
        ("parallel.cp=2", "under CP"),
        ("train.activation_checkpointing=true", "recomputes whole blocks"),
        ("parallel.cpu_offload=true", "parallel.cpu_offload=true rules out"),
        ("parallel.keep_gathered=false", "parallel.keep_gathered=false rules out"),
    ],
)
def test_cuda_graphs_are_refused_where_sizes_or_addresses_change(override, reason):
    with pytest.raises(UserError, match=f"{reason}.*Use train.compile=true"):
        plan_for(GRAPHS, override)
    assert plan_for("train.compile=true", override).compile is True


def test_cuda_graphs_keep_the_weights_gathered_or_are_refused():
    plan = plan_for(GRAPHS, "parallel.dp_replicate=2")
    assert plan.keep_gathered and plan.attention == "flash"
    with pytest.raises(UserError, match="whole weights on each rank"):
        plan_for(GRAPHS, "train.micro_batch_tokens=3200", "train.activation_checkpointing=false", memory=2**20)


def test_selective_checkpointing_with_flex_compiles_the_blocks(monkeypatch):
    monkeypatch.setattr(type(BACKENDS["flex"]), "obstacle", lambda *_: None)  # Triton may not be installed
    words = ("model.attention=flex", "train.activation_checkpointing=selective")
    assert plan_for(*words).compile is True
    with pytest.raises(UserError, match="needs compiled blocks"):
        plan_for(*words, "train.compile=false")


def shifted_by_one_expert(left, right, offs, real=torch.nn.functional.grouped_mm):
    return real(left, right.roll(1, 0) if right.ndim == 3 else right, offs=offs)


def test_the_grouped_check_catches_a_wrong_kernel(monkeypatch):
    assert grouped_mismatch(torch.device("cpu"), torch.bfloat16) is None
    monkeypatch.setattr(torch.nn.functional, "grouped_mm", shifted_by_one_expert)
    assert "its output is off by" in grouped_mismatch(torch.device("cpu"), torch.bfloat16)


def train_with_a_wrong_kernel(words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.functional, "grouped_mm", shifted_by_one_expert)
        run_ftkit(words)


def test_a_wrong_grouped_kernel_falls_back_to_the_loop(cases):
    folder = cases.fresh_path()
    words = cases.overrides("mixtral", "train.self_check=fallback", f"output_dir={folder}")
    cases.ranks.run(1, train_with_a_wrong_kernel, words)
    assert_same(Result(folder).outcome, cases.expected("mixtral"))
    assert Result(folder).plan["path"]["value"] == "fast"
