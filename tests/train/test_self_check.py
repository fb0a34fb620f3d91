"""A fault planted in the fast path is found before the weights load."""

import pytest
import torch.distributed as dist

from ftkit.errors import UserError
from ftkit.models import vocabulary
from ftkit.models.attention import eager, interface
from ftkit.models.attention.spans import Reach
from tests.support.cases import Result, assert_same, run_ftkit

FAULTS = {
    "no window": (interface, "_reach", lambda *_: Reach()),
    "no cap on the logits": (vocabulary, "LOGIT_CAP", "another_key"),
    "kernel": (eager, "attend", lambda *inputs, real=eager.attend: 1.02 * real(*inputs)),
}


def run_with_fault(overrides, fault):
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == dist.get_world_size() - 1:  # the others have to fall back too
            patch.setattr(*FAULTS[fault])
        run_ftkit(overrides)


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
