"""A run validates at step 0, and each set of a mix has a curve of its own."""

import json
from types import SimpleNamespace

import pytest

from ftkit.cli import eval as eval_command
from ftkit.config.compose import compose
from ftkit.config.resume_defaults import dotted_keys
from ftkit.train.resume.changes import _changed_keys
from tests.support import oracle
from tests.support.cases import make_row, write_rows
from tests.support.resuming import SCHEDULE, assert_identical, checkpoint

# The first set's answers are long, so a mean over the pooled tokens would be nearly its own.
HELD_OUT = {"new": [make_row(30, 29, seed) for seed in "abc"], "old": [make_row(9, 2, seed) for seed in "de"]}


def validations(run):
    return {line["step"]: line for line in run.lines if "eval_loss" in line}


@pytest.fixture(scope="module")
def train(cases):
    files = {label: write_rows(cases.fresh_path(".jsonl"), rows) for label, rows in HELD_OUT.items()}
    large = write_rows(cases.fresh_path(".jsonl"), [make_row(12, 5, seed) for seed in range(200)])
    mix = (
        f"dataset.mix=[{{path: {cases.data}, label: new, val_path: {files['new']}}}, "
        f"{{path: {large}, weight: 3, label: old, val_path: {files['old']}}}]"
    )
    words = (*SCHEDULE, "dataset.path=builtin:sample", mix, "dataset.mix_size=smallest", "checkpoint.every_steps=2")
    return lambda size, *more: cases.train("llama", size, *words, "eval.every_steps=3", *more)


@pytest.fixture(scope="module")
def mixed(train):
    return train(1)


def test_each_set_has_its_own_loss_and_the_total_weighs_them_as_the_training_does(cases, mixed):
    assert list(lines := validations(mixed)) == [0, 3, 6]
    for step, adapter in ((0, cases.adapter("llama")), (6, mixed.folder / "adapter")):
        model = oracle.load_adapted(cases.model("llama"), adapter)
        new, old = (oracle.mean_loss(model, rows) for rows in HELD_OUT.values())
        expected = {"step": step, "eval_loss": (new + 3 * old) / 4, "eval_loss/new": new, "eval_loss/old": old}
        assert lines[step] == pytest.approx(expected, rel=1e-5)


def test_a_sampled_mix_resumes_exactly_and_is_the_same_on_two_ranks(train, mixed):
    resumed = train(1, f"resume={checkpoint(mixed, 2)}")
    assert_identical(resumed, mixed)
    assert validations(resumed) == validations(mixed)
    wider = validations(train(2, "parallel.keep_gathered=false"))
    assert wider == {step: pytest.approx(line, rel=1e-4) for step, line in validations(mixed).items()}


def test_step_0_is_never_the_best(cases):
    held_out = write_rows(cases.fresh_path(".jsonl"), HELD_OUT["new"])
    words = (f"dataset.val_path={held_out}", "eval.every_steps=1", "checkpoint.keep_best=true", "optimizer.lr=1")
    run = cases.train("llama", 1, *words)
    first, *later = (line["eval_loss"] for line in validations(run).values())
    assert first < min(later)
    best = oracle.load_adapted(cases.model("llama"), run.folder / "best")
    assert oracle.mean_loss(best, HELD_OUT["new"]) == pytest.approx(min(later), rel=1e-5)


@pytest.mark.parametrize("for_the_rest", [None, "val_path", "val_fraction"])
def test_eval_finds_the_validation_data_of_each_set(cases, capsys, for_the_rest):
    new, old = (write_rows(cases.fresh_path(".jsonl"), rows) for rows in HELD_OUT.values())
    mix = f"dataset.mix=[{{path: {cases.data}, weight: 2, val_path: {new}}}, {{path: {old}, label: b}}]"
    more = {None: [], "val_path": [f"dataset.val_path={old}"], "val_fraction": ["dataset.val_fraction=0.5"]}
    words = ("dataset.path=builtin:sample", mix, "dataset.mix_size=smallest", "train.max_steps=1", *more[for_the_rest])
    run = cases.train("llama", 1, *words)
    eval_command.main([str(run.folder), "--config", str(run.folder / "config.yaml"), "--json"])
    found, (_, *losses) = json.loads(capsys.readouterr().out), list(validations(run)[1].values())[1:]
    tokens = [3 * 29, *{None: [], "val_path": [4], "val_fraction": [2]}[for_the_rest]]
    assert found["tokens"] == sum(tokens)
    pooled = sum(loss * count for loss, count in zip(losses, tokens, strict=True)) / sum(tokens)
    assert found["loss"] == pytest.approx(pooled, rel=1e-5)


def test_keys_that_a_checkpoints_mix_does_not_know_are_no_change():
    config = compose(["dataset.mix=[{path: a.jsonl, weight: 2}]"]).config
    saved = dotted_keys(config)
    for name in ("label", "val_path", "val_split"):
        del saved["dataset.mix"][0][name]
    assert not _changed_keys(config, SimpleNamespace(manifest=SimpleNamespace(config=saved)))
