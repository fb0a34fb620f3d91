"""Each family against the oracle, and back into PEFT."""

import warnings

import pytest
import torch

from ftkit.errors import UserError
from tests.support import oracle
from tests.support.building import stepper_for
from tests.support.zoo import LISTED, UNLISTED

QUICK = ("gemma2", "phi3", "mixtral", "gpt2", "cohere")


def families(names):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in names]


def assert_peft_reproduces_the_validation_loss(cases, family, result):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys.*")
        model = oracle.load_adapted(cases.model(family), result.folder / "adapter")
    assert result.column("eval_loss") == pytest.approx([oracle.mean_loss(model, cases.rows)], rel=1e-5)


@pytest.mark.parametrize("layout", ["parallel.dp_shard=2", "parallel.tp=2"])
@pytest.mark.parametrize("family", families(LISTED))
def test_a_listed_family_takes_the_fast_path(cases, family, layout):
    result = cases.check(family, 2, layout, "train.self_check=error", f"dataset.val_path={cases.data}")
    assert result.plan["path"]["value"] == "fast"
    assert_peft_reproduces_the_validation_loss(cases, family, result)


@pytest.mark.parametrize("family", families(UNLISTED))
def test_any_other_family_trains_correctly(cases, family):
    result = cases.check(family, 2, "train.self_check=fallback", f"dataset.val_path={cases.data}")
    assert_peft_reproduces_the_validation_loss(cases, family, result)


@pytest.mark.parametrize(
    "family", families(["cohere", "granite", "smollm3", "phi", "starcoder2", "gpt_neox", "qwen2_moe", "helium"])
)
def test_an_unlisted_family_is_split_by_its_own_tp_plan(cases, family):
    cases.check(family, 2, "parallel.tp=2", "train.self_check=fallback")


@pytest.mark.parametrize("family", families(["gpt2", "mamba", "olmo2", "bloom", "jamba", "gemma4"]))
def test_tp_is_refused_where_it_would_be_wrong(cases, family):
    with pytest.raises(UserError, match=r"parallel\.tp=2 cannot split this model"):
        cases.train(family, 2, "parallel.tp=2", "train.self_check=fallback")


def router_tensors(overrides):
    with stepper_for(overrides) as (stepper, examples):
        assert stepper.gradients(examples).finite
        return {name: each for name, each in stepper.network.model.named_buffers() if ".gate." in name}


def test_what_transformers_keeps_in_float32_is_not_rounded(cases):
    ours, _ = cases.ranks.run(2, router_tensors, cases.overrides("ernie4_5_moe", "model.dtype=bfloat16"))
    theirs = oracle.load_base(cases.model("ernie4_5_moe"), torch.bfloat16).state_dict()
    theirs = {name: each for name, each in theirs.items() if each.dtype == torch.float32}
    assert theirs and ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


@pytest.mark.parametrize("family", families(["gpt_oss", "gemma2", "mistral"]))
def test_windows_caps_and_sinks_under_cp(cases, family):
    cases.check(family, 2, "parallel.cp=2")


@pytest.mark.parametrize("family", families(["mixtral", "granitemoe", "gpt_oss", "qwen3_moe"]))
def test_expert_layouts_under_ep(cases, family):
    cases.check(family, 2, "parallel.ep=2")
