"""Whole runs on a second device type, where a tensor that is left on the host fails as it would on a GPU."""

import functools

import pytest

from tests.support.cases import BATCH_SIZE, STEPS, Result, assert_same
from tests.support.jobs import Jobs
from tests.support.ranks import Ranks
from tests.support.resuming import assert_identical, auto, died_after
from tests.support.second_device import run_on_it

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
OFFLOAD, TP = "parallel.cpu_offload=true", "parallel.tp=2"


class SecondDevice:
    def __init__(self, cases, ranks):
        self.cases, self.ranks, self.jobs = cases, ranks, Jobs(cases)
        self.expected = functools.cache(lambda name: self.jobs(name).expected(STEPS, BATCH_SIZE))

    def train(self, name, size, *overrides, folder=None):
        """The result, and why rank 0 waited for the device in each step."""
        folder = folder or self.cases.fresh_path()
        words = self.cases.overrides("llama", *self.jobs(name).keys, f"output_dir={folder}", *overrides)
        return Result(folder), self.ranks.run(size, run_on_it, words)[0][-STEPS:]


@pytest.fixture(scope="module")
def device(cases):
    with Ranks() as own:
        yield SecondDevice(cases, own)


@pytest.mark.parametrize(
    ("name", "size", "overrides", "waits"),
    [
        ("dora", 2, [TP, "train.self_check=error"], [1, 1, 1]),
        ("qlora", 1, [], [3, 3, 3]),  # the experts' loop waits in each layer
        ("dpo", 2, ["train.micro_batch_tokens=70"], [1, 1, 1]),
        ("mlm", 1, ["train.activation_checkpointing=true"], [1, 1, 1]),
        ("kd", 1, ["train.activation_checkpointing=offload", "train.tile_tokens=9"], [1, 1, 1]),
        ("mlm", 1, ["model.attention=eager"], [1, 1, 1]),
        ("kd", 2, [TP], [1, 1, 1]),
        ("idefics3", 1, [], None),  # the encoder's own code waits
        ("llama4", 2, [TP], None),
        ("dpo", 2, [OFFLOAD], None),
    ],
)
def test_each_recipe_follows_the_oracle_and_waits_no_more_than_it_must(device, name, size, overrides, waits):
    result, reasons = device.train(name, size, *overrides)
    assert_same(result.outcome, device.expected(name))
    assert waits is None or list(map(len, reasons)) == waits, reasons


def test_offloaded_dpo_resumes_exactly(device, cases):
    options = (OFFLOAD, "checkpoint.every_steps=2", "train.global_batch_size=2")  # validation meets new pairs too
    whole, _ = device.train("dpo", 1, *options)
    stopped = died_after(cases, whole, 2)
    assert_identical(device.train("dpo", 1, *options, *auto(stopped), folder=stopped.folder)[0], whole)


def run_with_a_tensor_left_behind(overrides):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ftkit.batch.Batch.extra", lambda self, name, _: self.extras[name])
        run_on_it(overrides)


def test_a_tensor_that_is_left_on_the_host_fails(device, cases):
    with pytest.raises(AssertionError, match="got tensors on the host and on the device"):
        device.ranks.run(1, run_with_a_tensor_left_behind, cases.overrides("llama", *device.jobs("dpo").keys))
