"""`eval.metrics`, `eval.select` and `eval.patience`."""

import json
import textwrap

import pytest
from safetensors.torch import load_file

from ftkit.cli import eval as eval_command
from ftkit.cli import report
from ftkit.errors import UserError
from tests.support.cases import Result, run_ftkit
from tests.support.resuming import assert_identical, auto, died_after

# The score of each validation is looked up by its step, which is the last one in the run's metrics.
SCORER = """
    import json, os, pathlib

    def planned(completions, **_):
        file = pathlib.Path(pathlib.Path(__file__).with_suffix(".run").read_text()) / "metrics.jsonl"
        lines = file.read_text().splitlines()
        step = json.loads(lines[-1])["step"] if lines else 0
        return [[9, 1, 3, 2, 3, 1, 4, 0, 0, 0][step]] * len(completions)
"""


@pytest.fixture
def words(cases, tmp_path):
    (file := tmp_path / "scorer.py").write_text(textwrap.dedent(SCORER))

    def of(folder, *overrides):
        file.with_suffix(".run").write_text(str(folder))
        keys = (
            f"eval.metrics=[{file}:planned,token_f1]",
            "eval.select=planned",
            "eval.patience=3",
            "eval.every_steps=1",
        )
        saves = ("checkpoint.every_steps=1", "checkpoint.keep_last=null", "train.max_steps=9")
        return cases.overrides(
            "llama", f"dataset.val_path={cases.data}", *keys, *saves, f"output_dir={folder}", *overrides
        )

    return of


def same_weights(one, other):
    ours, theirs = (load_file(folder / "adapter_model.safetensors") for folder in (one, other))
    return all(tensor.equal(theirs[name]) for name, tensor in ours.items())


def test_a_run_stops_after_its_best_step_and_is_then_finished(cases, words, capsys):
    run_ftkit(words(folder := cases.fresh_path()))
    whole, checkpoints = Result(folder), folder / "checkpoints"
    assert whole.column("eval_planned") == [1, 3, 2, 3, 1]  # step 0 does not count, and a tie is no new best
    assert same_weights(folder / "best", checkpoints / "step_000002/adapter")
    assert same_weights(folder / "adapter", checkpoints / "step_000005/adapter")
    answers = [json.loads(line) for line in (folder / "answers.jsonl").read_text().splitlines()]
    assert {each["step"] for each in answers} == set(range(6)) and answers[0].keys() >= {"expected", "answer", "scores"}
    report.main([str(folder), "--output", str(folder)])
    assert "step&nbsp;5 planned 1, token_f1" in (folder / "report.html").read_text()

    capsys.readouterr()
    eval_command.main(
        [str(folder), f"dataset.path={cases.data}", "--metric", "token_f1", "--json", "train.self_check=off"]
    )
    assert json.loads(capsys.readouterr().out)["token_f1"] == pytest.approx(whole.column("eval_token_f1")[1])

    killed = died_after(cases, whole, 3)
    run_ftkit(words(killed.folder, *auto(killed)))
    assert_identical(killed, whole)
    assert same_weights(killed.folder / "best", folder / "best")
    assert (killed.folder / "answers.jsonl").read_text() == (folder / "answers.jsonl").read_text()

    lines = whole.lines
    run_ftkit(words(folder, "resume=auto"))
    assert whole.lines == lines and "already finished" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"stopped early.*raise eval.patience"):
        run_ftkit(words(folder, "resume=auto", "train.max_steps=20"))
    with pytest.raises(UserError, match=r"eval.metrics=.*Set that key again"):
        run_ftkit([f"resume={folder}", f"output_dir={cases.fresh_path()}"])
    run_ftkit(words(folder, "resume=auto", "eval.patience=4"))
    assert whole.column("eval_planned") == [1, 3, 2, 3, 1, 4, 0, 0, 0]
    assert same_weights(folder / "best", checkpoints / "step_000006/adapter")


def test_ranks_stop_together(cases, words):
    cases.ranks.run(
        2, run_ftkit, words(folder := cases.fresh_path(), "eval.patience=1", "parallel.keep_gathered=false")
    )
    assert Result(folder).column("eval_planned") == [1, 3, 2]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("eval.select=planed", "Did you mean planned"),
        ("eval.every_steps=null", "Set eval.every_steps"),
        ("dataset.val_path=null", "eval.metrics needs validation data"),
        ("dataset.train_on=all", "a prompt and an answer"),
    ],
)
def test_keys_that_could_do_nothing_are_refused(cases, words, key, message):
    with pytest.raises(UserError, match=message):
        run_ftkit(words(cases.fresh_path(), key))
