"""A checkpoint from any layout resumes on any other."""

import pytest

from tests.support.cases import assert_same, make_row
from tests.support.resuming import SCHEDULE, assert_identical, auto, died_after, saved_names

SETTINGS = (*SCHEDULE, "checkpoint.every_steps=2")
full = pytest.mark.full


@pytest.mark.parametrize(
    ("family", "rank", "layouts"),
    [
        # An odd rank, 32 rows over 3, and 8 experts over 3 leave shards uneven; rank 1 leaves some empty.
        pytest.param("llama", 3, [(4, "parallel.tp=2"), (3,), (1,)], marks=full),
        ("llama4", 4, [(2, "parallel.ep=2"), (3,), (1,)]),
        pytest.param("llama", 1, [(2,), (4, "parallel.tp=2", "optimizer.implementation=foreach"), (2,)], marks=full),
        pytest.param("llama4", 3, [(3,), (4, "parallel.tp=2", "parallel.ep=2"), (2, "parallel.cp=2")], marks=full),
        pytest.param("phi3", 3, [(4, "parallel.dp_replicate=2"), (4, "parallel.tp=2"), (1,)], marks=full),
        pytest.param("mixtral", 1, [(2, "parallel.cpu_offload=true"), (4, "parallel.ep=2"), (3,)], marks=full),
    ],
)
def test_a_run_that_changes_layout_twice_equals_the_unbroken_run(cases, family, rank, layouts):
    words = (*SETTINGS, f"lora.init_from={cases.adapter(family, rank)}")
    run = unbroken = cases.train(family, *layouts[0], *words)
    for step, layout in zip((2, 4), layouts[1:], strict=True):
        before, run = run, cases.train(family, *layout, *words, *auto(died_after(cases, run, step)))
        assert run.lines[:step] == before.lines[:step]  # with their timings, so these steps did not run again
    assert run.column("step") == [1, 2, 3, 4, 5, 6]
    assert run.column("lr") == unbroken.column("lr")
    assert_same(run.outcome, unbroken.outcome)


@pytest.mark.parametrize("layout", [(2,), pytest.param((4, "parallel.tp=2"), marks=full)])
def test_the_same_layout_continues_bit_for_bit_with_dropout_in_bfloat16(cases, layout):
    words = (*layout, *SETTINGS, "lora.dropout=0.2", "model.dtype=bfloat16")
    unbroken = cases.train("llama", *words)
    assert_identical(cases.train("llama", *words, *auto(died_after(cases, unbroken, 4))), unbroken)


@full
def test_ranks_agree_on_when_the_minutes_are_up(cases):
    run = cases.train("llama", 2, "checkpoint.every_minutes=1e-9", "checkpoint.keep_last=null")
    assert saved_names(run) == ["step_000001", "step_000002", "step_000003"]
    assert saved_names(cases.train("llama", 2, "checkpoint.keep_last=null")) == ["step_000003"]


@full
def test_idle_experts_and_a_tower_that_never_ran_save_and_resume(cases):
    rows = [make_row(3, 2, seed) for seed in range(3)]
    words = (*SETTINGS, "train.max_steps=3", "train.global_batch_size=1", "lora.init_from=null")
    words += ("model.vision_encoder=lora",)
    unbroken = cases.train("llama4", 4, "parallel.ep=4", *words, "checkpoint.every_steps=1", rows=rows)
    resumed = cases.train("llama4", 1, *words, *auto(died_after(cases, unbroken, 1)), rows=rows)
    assert any("vision" in key for key in resumed.outcome.adapter)
    assert_same(resumed.outcome, unbroken.outcome)
