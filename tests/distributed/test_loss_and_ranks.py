"""Small inputs on which other tools have lost tokens, ranks or time."""

import math

import pytest
import torch
import transformers
from safetensors.torch import load_file

from ftkit.errors import UserError
from tests.support import oracle
from tests.support.cases import assert_same, make_row
from tests.support.zoo import tiny_model


def check(cases, family, size, rows, batch_size, steps, *overrides):
    expected = oracle.train(cases.model(family), cases.adapter(family), rows, steps, batch_size)
    length = (f"train.global_batch_size={batch_size}", f"train.max_steps={steps}")
    result = cases.train(family, size, *length, *overrides, rows=rows)
    assert_same(result.outcome, expected)
    return result


@pytest.mark.parametrize(("size", "tokens"), [(1, 512), (1, 1), (2, 512)], ids=["together", "accumulated", "two ranks"])
def test_rows_are_weighted_by_their_supervised_tokens(cases, size, tokens):
    rows = [make_row(10, 2, 0), make_row(55, 50, 1)]
    result = check(cases, "llama", size, rows, 2, 1, f"train.micro_batch_tokens={tokens}")
    assert (result.column("supervised_tokens"), result.column("tokens")) == ([52], [65])


@pytest.mark.parametrize("size", [1, 2])
def test_a_short_last_step_has_the_same_loss_and_norm(cases, size):
    options = ("train.global_batch_size=2", "train.max_steps=null", "optimizer.lr=0")
    result = cases.train("llama", size, *options, rows=[make_row(12, 6, 0)] * 5)
    assert result.column("supervised_tokens") == [12, 12, 6]
    for name in ("loss", "grad_norm"):
        assert result.column(name) == pytest.approx([result.column(name)[0]] * 3, rel=1e-5)


@pytest.mark.parametrize("family", ["llama", "mamba"])
@pytest.mark.parametrize("others", [[], [make_row(20, 0, 1)]], ids=["no row", "a masked row"])
def test_a_rank_with_nothing_to_learn(cases, family, others):
    check(cases, family, 2, [make_row(12, 6, 0), *others], 2, 2)


def test_three_sequences_on_two_ranks(cases):
    rows = [make_row(20, 9, seed) for seed in range(3)]
    result = check(cases, "llama", 2, rows, 3, 1, "train.micro_batch_tokens=20", "train.max_steps=null")
    assert result.column("step") == [1]


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.full)])
def test_idle_experts(cases, size):
    check(cases, "llama4", size, [make_row(3, 2, 0), make_row(3, 2, 1)], 2, 3, f"parallel.ep={size}")


def test_every_answer_cut_off_is_an_error(cases):
    with pytest.raises(UserError, match=r"dataset\.max_seq_len"):
        cases.train("llama", 2, "dataset.max_seq_len=8", rows=[make_row(20, 5, seed) for seed in range(4)])


def test_a_step_without_labels_changes_nothing(cases):
    rows = [make_row(9, 0, 0), make_row(9, 4, 1)]
    result = cases.train("llama", 2, "train.global_batch_size=1", "train.max_steps=1", rows=rows)
    start = load_file(cases.adapter("llama") / "adapter_model.safetensors")
    assert all(tensor.equal(start[key]) for key, tensor in result.outcome.adapter.items())
    assert result.column("supervised_tokens") == [0]


def test_validation_weighs_tokens_and_leaves_training_alone(cases):
    result = cases.check(
        "llama", 3, f"dataset.val_path={cases.data}", "eval.every_steps=2", "parallel.keep_gathered=true"
    )
    assert [line["step"] for line in result.lines if "eval_loss" in line and "loss" not in line] == [0, 2, 3]
    model = oracle.load_adapted(cases.model("llama"), result.folder / "adapter")
    assert result.column("eval_loss")[-1] == pytest.approx(oracle.mean_loss(model, cases.rows), rel=1e-5)


@pytest.mark.full
def test_dropout_is_seeded_and_off_in_validation(cases):
    options = ("lora.dropout=0.3", f"dataset.val_path={cases.data}")
    first, again, other = (cases.train("mixtral", 2, *options, f"seed={seed}") for seed in (1, 1, 2))
    assert first.column("loss") == again.column("loss") != other.column("loss")
    model = oracle.load_adapted(cases.model("mixtral"), first.folder / "adapter")
    assert first.column("eval_loss") == pytest.approx([oracle.mean_loss(model, cases.rows)], rel=1e-5)
    recomputed = cases.train("mixtral", 2, *options, "seed=1", "train.activation_checkpointing=true")
    assert_same(recomputed.outcome, first.outcome)


@pytest.mark.parametrize("name", ["cosine", "linear", "constant"])
def test_schedules_are_those_of_transformers(cases, name):
    result = cases.train("llama", 1, f"lr_scheduler.name={name}", "lr_scheduler.warmup_steps=2", "train.max_steps=7")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-2)
    schedule = transformers.get_scheduler("constant_with_warmup" if name == "constant" else name, optimizer, 2, 7)
    assert result.column("lr") == pytest.approx([1e-2 * schedule.lr_lambdas[0](done) for done in range(7)])


@pytest.mark.parametrize("size", [1, 2])
def test_a_non_finite_step_stops_the_run_and_names_its_rows(cases, size):
    model, folder, output = tiny_model("llama"), cases.fresh_path(), cases.fresh_path()
    model.model.embed_tokens.weight.data[1] = math.inf
    model.save_pretrained(folder)
    rows = [make_row(9, 4, seed, [1] if seed == 3 else []) for seed in range(6)]
    options = (f"model.path={folder}", f"output_dir={output}", "train.global_batch_size=2")
    with pytest.raises(UserError, match=r"of step 2 is not finite.*jsonl:3, .*jsonl:4"):
        cases.train("llama", size, *options, rows=rows)
    assert not (output / "adapter").exists()
    assert len((output / "metrics.jsonl").read_text().splitlines()) == 1
