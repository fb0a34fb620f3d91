"""A fault planted in the fast path is found before the weights load."""

from datetime import timedelta

import pytest
import torch.distributed as dist

from ftkit.adapters import dora
from ftkit.adapters.quantisation import matrix
from ftkit.errors import UserError
from ftkit.kernels.attention import eager
from ftkit.kernels.attention.inputs import MaskPattern
from ftkit.models import attention as interface
from ftkit.models import vocabulary
from ftkit.train.selfcheck import checked_plan as planning
from tests.support.cases import Result, assert_same, run_ftkit

FAULTS = {
    "no window": (interface, "_mask_pattern", lambda *_: MaskPattern()),
    "no cap on the logits": (vocabulary, "LOGIT_CAP", "another_key"),
    "kernel": (eager, "attend", lambda *inputs, real=eager.attend: 1.02 * real(*inputs)),
    "raises": (interface, "_mask_pattern", lambda *_: 1 / 0),
    "broken network": (interface, "_mask_pattern", lambda *_: raise_error(dist.DistBackendError("NCCL error"))),
    "dora": (dora, "growth", lambda magnitudes, lengths: magnitudes - 1),
    "nf4": (matrix, "decode", lambda *inputs, real=matrix.decode: real(*inputs).flip(1)),
}


def raise_error(error):
    raise error


def run_with_fault(overrides, fault):
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == dist.get_world_size() - 1:  # the others have to fall back too
            patch.setattr(*FAULTS[fault])
        patch.setattr(planning, "_AGREEMENT", timedelta(seconds=2))
        patch.setattr(planning.log, "warn", (said := []).append)
        run_ftkit(overrides)
    return said


def train(cases, family, size, fault, *overrides):
    folder = cases.fresh_path()
    cases.ranks.run(size, run_with_fault, cases.overrides(family, f"output_dir={folder}", *overrides), fault)
    return Result(folder)


@pytest.mark.parametrize("fault", ["no window", "no cap on the logits"])
def test_a_wrong_fast_path_falls_back_to_the_plain_one(cases, fault):
    result = train(cases, "gemma2", 1, fault, "train.self_check=fallback")
    assert result.plan["path"]["value"] == "plain" and "twin" in result.plan["path"]["reason"]
    assert_same(result.outcome, cases.expected("gemma2"))
    with pytest.raises(AssertionError):
        assert_same(train(cases, "gemma2", 1, fault, "train.self_check=off").outcome, cases.expected("gemma2"))


def test_a_kernel_that_is_wrong_on_one_rank_is_dropped_on_all(cases):
    result = train(cases, "llama", 2, "kernel", "train.self_check=fallback")
    assert result.plan["model.attention"]["value"] == "sdpa"
    assert_same(result.outcome, cases.expected("llama"))


@pytest.mark.parametrize(
    ("fault", "overrides", "message"),
    [
        ("no window", ["train.self_check=error"], "self-check failed"),
        ("no window", ["train.self_check=fallback", "dataset.packing=true"], "dataset.packing=true cannot"),
        ("kernel", ["train.self_check=fallback", "model.attention=eager"], "model.attention=eager cannot"),
    ],
)
def test_an_explicit_choice_does_not_fall_back(cases, fault, overrides, message):
    with pytest.raises(UserError, match=message):
        train(cases, "mistral", 1, fault, *overrides)


def test_a_failure_on_a_listed_family_says_what_it_costs_and_keeps_the_traceback(cases):
    folder = cases.fresh_path()
    words = cases.overrides("llama", f"output_dir={folder}", "train.self_check=fallback")
    ((said,),) = cases.ranks.run(1, run_with_fault, words, "raises")
    assert "several times slower" in said and "a bug in ftkit" in said and "self_check.log" in said
    assert "in take_over_attention" in (folder / "self_check.log").read_text()


@pytest.mark.parametrize(
    ("fault", "size", "error"), [("broken network", 1, "NCCL error"), ("raises", 2, "ZeroDivisionError")]
)
def test_a_broken_network_or_a_rank_that_raises_alone_ends_the_run(cases, fault, size, error):
    with pytest.raises(AssertionError, match=error):  # the ranks' crash
        train(cases, "llama", size, fault, "train.self_check=fallback")


@pytest.mark.parametrize(("fault", "key"), [("dora", "lora.use_dora=true"), ("nf4", "model.quantization=nf4")])
def test_dora_and_four_bits_are_checked(cases, fault, key):
    words = ("lora.init_from=null", key, "train.self_check=error", "train.max_steps=1")
    assert cases.train("llama", 2, *words, "parallel.tp=2").plan["self-check"]["value"] == "passed"
    with pytest.raises(UserError, match="self-check failed: on a shrunken twin"):
        train(cases, "llama", 1, fault, *words)
