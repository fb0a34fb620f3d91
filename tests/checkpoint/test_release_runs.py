"""Runs that the release 61ab432 stored: their configs run, their checkpoints resume, and their adapters are evaluated.

Never regenerate the fixture: it stands for what users already have. Each run has four steps, and its checkpoint of step
2. `commands.json` holds the words that started it. The chats repeat their prompts, a chat and a pair were truncated,
and the torchtune config was run on other data, so today's defaults would give each of those runs other examples.
"""

import contextlib
import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from ftkit.cli import eval as eval_command
from ftkit.cli import run
from ftkit.config.compose import compose
from ftkit.config.manifest import MANIFEST_FILE, manifest_text, read_manifest
from ftkit.errors import UserError
from tests.support.cases import Result, assert_same

FIXTURE = Path(__file__).parent.parent / "fixtures" / "release_0_1"
COMMANDS = json.loads((FIXTURE / "commands.json").read_text())
QUICK = ("device=cpu", "model.dtype=float32", "train.self_check=off")


def _run_in(folder, words):
    with contextlib.chdir(folder):
        run.main([*words, *QUICK])


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "stored")


def assert_ends_as_the_release_did(ours, name):
    theirs = Result(FIXTURE / name)
    assert_same(ours.outcome, theirs.outcome)
    assert ours.column("eval_loss") == pytest.approx(theirs.column("eval_loss"), rel=1e-4)


@pytest.mark.parametrize("name", COMMANDS)
def test_its_config_runs(ranks, stored, name):
    overlap = ["dataset.allow_overlap=true"] * (name == "sft")  # the one changed default that the file does not list
    ranks.run(1, _run_in, stored, ["--config", f"{name}/config.yaml", "output_dir=again", *overlap])
    assert_ends_as_the_release_did(Result(stored / "again"), name)


@pytest.mark.parametrize("name", COMMANDS)
def test_its_checkpoint_resumes_by_its_path(ranks, stored, name):
    ranks.run(1, _run_in, stored, [f"resume={name}/checkpoints/step_000002", "output_dir=resumed"])
    assert_ends_as_the_release_did(Result(stored / "resumed"), name)


@pytest.mark.parametrize("name", COMMANDS)
def test_its_command_resumes_it_twice(ranks, stored, name):
    words = [*COMMANDS[name].split(), f"output_dir={name}", "resume=auto", "checkpoint.every_steps=1"]
    for _ in range(2):  # the second time from a checkpoint of today's
        shutil.rmtree(stored / name / "adapter")
        shutil.rmtree(stored / name / "checkpoints" / "step_000004", ignore_errors=True)
        ranks.run(1, _run_in, stored, words)
        assert_ends_as_the_release_did(Result(stored / name), name)


@pytest.mark.parametrize(
    ("name", "file"), [("sft", "alpaca"), ("qlora", "alpaca"), ("dpo", "chats"), ("torchtune", "alpaca")]
)
def test_its_adapter_is_evaluated(capsys, tmp_path, name, file):
    (rows := tmp_path / "rows.jsonl").write_text("\n".join((FIXTURE / f"{file}.jsonl").read_text().splitlines()[:4]))
    words = [FIXTURE / name / "adapter", f"model.path={FIXTURE / 'model'}", f"dataset.path={rows}", *QUICK]
    eval_command.main([*map(str, words), "--base", "--json"])
    figures = json.loads(capsys.readouterr().out)
    assert figures["examples"] == 4 and figures["loss"] != pytest.approx(figures["base_loss"], rel=1e-4)


def test_where_the_examples_have_changed_the_message_names_the_key_that_goes_on(stored):
    rows = (stored / "alpaca.jsonl").read_text().splitlines()
    (stored / "alpaca.jsonl").write_text("\n".join([*rows, rows[0].replace('"0"', '"zero"')]))
    words = ["resume=qlora/checkpoints/step_000002", "output_dir=resumed"]
    with pytest.raises(UserError, match=r"the training data has changed.*dataset\.allow_change=true"):
        _run_in(stored, words)
    _run_in(stored, [*words, "dataset.allow_change=true"])
    ours, theirs = Result(stored / "resumed"), Result(FIXTURE / "qlora")
    assert ours.lines[:2] == theirs.lines[:2] and ours.column("step") == [1, 2, 3, 4]
    assert not compose([f"resume={stored / 'resumed'}"]).config.dataset.allow_change


def test_a_resumed_run_keeps_the_length_of_4096_unless_the_user_sets_one(stored):
    folder = stored / "sft" / "checkpoints" / "step_000002"
    manifest = read_manifest(folder)
    longer = manifest.fingerprints | {"base model": {"config.json's max_position_embeddings": 131_072}}
    (folder / MANIFEST_FILE).write_text(manifest_text(dataclasses.replace(manifest, fingerprints=longer)))

    def dataset(*words, file=None):
        return compose([f"output_dir={stored / 'sft'}", *words], file).config.dataset

    for resume in ("resume=auto", f"resume={folder}"):
        for file in (None, str(stored / "sft" / "config.yaml")):
            assert (dataset(resume, file=file).max_seq_len, dataset(resume, file=file).on_overflow) == (
                4096,
                "truncate",
            )
        typed = dataset(resume, "dataset.max_seq_len=null", "dataset.on_overflow=auto")
        assert (typed.max_seq_len, typed.on_overflow) == (None, "auto")
