"""Each family against the oracle, and back into PEFT."""

import warnings

import pytest
import torch

from ftkit.errors import UserError
from ftkit.models import anatomy
from tests.support import oracle
from tests.support.building import trainer_for
from tests.support.cases import RESIDENT, SHARDED, Result, assert_same, run_ftkit
from tests.support.compiled import train_compiled
from tests.support.zoo import LISTED, UNLISTED

QUICK = ("gemma2", "mixtral", "gpt2", "cohere", "qwen3_5", "gemma4", "nemotron_h")


def families(names):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in names]


def assert_peft_reproduces_the_validation_loss(cases, family, result):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys.*")
        model = oracle.load_adapted(cases.model(family), result.folder / "adapter")
    assert result.column("eval_loss") == pytest.approx([oracle.mean_loss(model, cases.rows)], rel=1e-5)


@pytest.mark.parametrize(
    "layout",
    [
        ("parallel.tp=2", RESIDENT),
        pytest.param(("parallel.tp=2", SHARDED), marks=pytest.mark.full),
        pytest.param(("parallel.dp_shard=2",), marks=pytest.mark.full),
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("family", families(LISTED))
def test_a_listed_family_takes_the_fast_path(cases, family, layout):
    result = cases.check(family, 2, *layout, "train.self_check=error", f"dataset.val_path={cases.data}")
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


@pytest.mark.parametrize("family", families(["gpt2", "mamba", "olmo2", "bloom", "jamba"]))
def test_tp_is_refused_where_it_would_be_wrong(cases, family):
    with pytest.raises(UserError, match=r"parallel\.tp=2 cannot split this model"):
        cases.train(family, 2, "parallel.tp=2", "train.self_check=fallback")


@pytest.mark.parametrize(
    "family",
    families(["qwen3_next", "lfm2_moe", "bamba", "granitemoehybrid", "qwen2_vl", "cohere2_vision", "deepseek_vl"]),
)
def test_an_unlisted_family_of_known_kinds_of_layer_takes_the_fast_path(cases, family):
    result = cases.check(family, 2, "parallel.tp=2", "train.self_check=error")
    assert result.plan["path"]["value"] == "fast"


@pytest.mark.parametrize("mode", ["true", pytest.param("selective", marks=pytest.mark.full)])
@pytest.mark.parametrize("family", families(["gemma4", "qwen3_5_moe", "nemotron_h", "lfm2", "deepseek_v3"]))
def test_states_and_shared_keys_survive_checkpointing(cases, family, mode):
    cases.check(family, 2, SHARDED, f"train.activation_checkpointing={mode}", "train.micro_batch_tokens=40")


@pytest.mark.full
@pytest.mark.parametrize("inductor", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h", "lfm2", "gemma4", "deepseek_v3"])
def test_new_kinds_of_layer_compile_once(cases, family, inductor):
    options = ("train.micro_batch_tokens=40", f"train.activation_checkpointing={inductor}")
    result, breaks = train_compiled(cases, family, 1, *options, inductor=inductor)
    assert_same(result.outcome, cases.expected(family))
    assert not breaks


def run_without_knowing_the_experts(overrides):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(anatomy, "fused_experts", lambda *_: iter(()))
        run_ftkit(overrides)


def test_a_run_from_before_a_models_experts_were_adapted_resumes_without_them(cases):
    words = cases.overrides("nemotron_h", "lora.init_from=null", f"output_dir={(folder := cases.fresh_path())}")
    cases.ranks.run(1, run_without_knowing_the_experts, [*words, "train.max_steps=1"])
    first = Result(folder).outcome.adapter.keys()
    cases.ranks.run(1, run_ftkit, [*words, "resume=auto"])
    assert Result(folder).column("step") == [1, 2, 3] and Result(folder).outcome.adapter.keys() == first


def router_tensors(overrides):
    with trainer_for(overrides) as (trainer, examples):
        assert trainer.gradients(trainer.pack(examples)).finite
        return {name: each for name, each in trainer.network.model.named_buffers() if ".gate." in name}


def test_what_transformers_keeps_in_float32_is_not_rounded(cases):
    ours, _ = cases.ranks.run(2, router_tensors, cases.overrides("ernie4_5_moe", "model.dtype=bfloat16"))
    theirs = oracle.load_base(cases.model("ernie4_5_moe"), torch.bfloat16).state_dict()
    theirs = {name: each for name, each in theirs.items() if each.dtype == torch.float32}
    assert theirs and ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


@pytest.mark.parametrize("family", families(["gpt_oss", "gemma2", "mistral"]))
def test_windows_caps_and_sinks_under_cp(cases, family):
    cases.check(family, 2, "parallel.cp=2")


@pytest.mark.parametrize(
    "family",
    families(
        ["mixtral", "granitemoe", "gpt_oss", "qwen3_moe", "qwen3_5_moe", "nemotron_h", "gemma4_moe", "deepseek_v3"]
    ),
)
def test_expert_layouts_under_ep(cases, family):
    cases.check(family, 2, "parallel.ep=2")
