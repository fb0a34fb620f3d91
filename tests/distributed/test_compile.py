"""Compiled blocks give the oracle's result, and nothing compiles after the warm-up."""

import random

import pytest
import torch

from ftkit.train import compiling
from tests.support import oracle
from tests.support.cases import assert_same, make_row, run_ftkit, write_rows
from tests.support.compiled import train_compiled

full = pytest.mark.full


@pytest.mark.parametrize(
    ("family", "size", "overrides"),
    [
        ("llama", 1, []),
        pytest.param("llama", 2, ["parallel.tp=2", "train.activation_checkpointing=true"], marks=full),
        pytest.param("mixtral", 2, ["train.activation_checkpointing=selective"], marks=full),
        pytest.param("llama", 2, ["parallel.cp=2"], marks=full),
        pytest.param("gpt_oss", 1, ["train.activation_checkpointing=offload"], marks=full),
        pytest.param("llama", 2, ["parallel.tp=2", "train.tile_tokens=12"], marks=full),
        pytest.param("phi3", 4, ["parallel.tp=2"], marks=full),
        pytest.param("llama4", 2, [], marks=full),
    ],
)
def test_each_block_is_one_graph_with_the_oracles_result(cases, family, size, overrides):
    result, breaks = train_compiled(cases, family, size, "train.micro_batch_tokens=40", *overrides)
    assert_same(result.outcome, cases.expected(family))
    assert not breaks


@full
@pytest.mark.parametrize("checkpointing", ["true", "false"])
def test_experts_compile_around_their_dispatch(cases, checkpointing):
    options = (
        "parallel.tp=2",
        "parallel.ep=2",
        "train.micro_batch_tokens=40",
        f"train.activation_checkpointing={checkpointing}",
    )
    result, breaks = train_compiled(cases, "llama4", 2, *options)
    assert_same(result.outcome, cases.expected("llama4"))
    assert not breaks


def random_rows(count):
    numbers = random.Random(0)
    lengths = [numbers.randint(2, 90) for _ in range(count)]
    return [
        make_row(length, numbers.randint(1, length - 1), index, [5] * (index % 3))
        for index, length in enumerate(lengths)
    ]


@full
@pytest.mark.parametrize(("mode", "inductor"), [("true", False), ("reduce-overhead", False), ("true", True)])
def test_thirty_steps_of_random_lengths_compile_nothing(cases, mode, inductor):
    rows = random_rows(51)  # the last step of each epoch has one example, and leaves a rank with none
    options = (
        f"dataset.val_path={write_rows(cases.fresh_path('.jsonl'), rows[:7])}",
        "eval.every_steps=7",
        "train.max_steps=30",
        "train.micro_batch_tokens=100",
        "optimizer.lr=1e-3",
    )
    result, _ = train_compiled(cases, "llama", 2, f"train.compile={mode}", *options, rows=rows, inductor=inductor)
    eager = cases.train("llama", 2, *options, rows=rows)
    assert_same(result.outcome, eager.outcome)
    assert result.column("eval_loss") == pytest.approx(eager.column("eval_loss"), rel=1e-4)


@full
@pytest.mark.parametrize("checkpointing", ["false", "true"])
@pytest.mark.parametrize("inductor", [False, True])
def test_bfloat16_trains_compiled_and_loads_in_peft(cases, checkpointing, inductor):
    options = (
        "model.dtype=bfloat16",
        f"train.activation_checkpointing={checkpointing}",
        f"dataset.val_path={cases.data}",
    )
    result, _ = train_compiled(cases, "llama", 2, *options, inductor=inductor)
    assert result.outcome.grad_norms == pytest.approx(cases.expected("llama").grad_norms, rel=0.03)
    model = oracle.load_adapted(cases.model("llama"), result.folder / "adapter")
    assert result.column("eval_loss") == pytest.approx([oracle.mean_loss(model, cases.rows)], rel=5e-3)


def warnings_without_a_warm_up(overrides):
    torch._dynamo.reset()
    said = []
    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance(force_backend="eager"):
        patch.setattr(compiling, "_warm_up", lambda trainer, _, real=compiling._warm_up: real(trainer, False))
        patch.setattr(compiling.log, "warn", said.append)
        run_ftkit(overrides)
    return said


def test_a_recompile_is_reported_once_with_its_cause(cases):
    words = cases.overrides("llama", "train.compile=true", f"dataset.val_path={cases.data}", "eval.every_steps=1")
    (said,) = [each for each in cases.ranks.run(1, warnings_without_a_warm_up, words)[0] if "compiled" in each]
    assert "Step 1 compiled again" in said and "grad_mode" in said
