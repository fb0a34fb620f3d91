"""A recipe in a user's file gets typed keys and every command, like a bundled one."""

import dataclasses
import json
import shutil
import sys

import pytest
import torch
import yaml

from ftkit.cli import data, plan, prepare, run
from ftkit.cli import eval as eval_command
from ftkit.config.compose import compose
from ftkit.config.manifest import MANIFEST_FILE, manifest_text, read_manifest
from ftkit.errors import UserError
from tests.checkpoint.test_release_runs import COMMANDS, FIXTURE, _run_in, assert_ends_as_the_release_did
from tests.support import oracle, resuming
from tests.support.cases import BATCH_SIZE, STEPS, Result, assert_same

FOCAL = """
from dataclasses import dataclass

import ftkit


@dataclass(frozen=True)
class FocalConfig:
    gamma: float = 2.0
    note: str = "none"


class FocalLoss(ftkit.NextTokenLoss):
    def __init__(self, context):
        self.gamma = context.section.gamma

    def loss(self, outputs, batch):
        log_probs = outputs.label_log_probs()
        return {"loss": -((1 - log_probs.exp()) ** self.gamma * log_probs).sum()}


recipe = ftkit.Recipe(section=("focal", FocalConfig), data="supervised", objective=FocalLoss)
"""
# Each step's loss is scaled by the one before, so a resumed run differs unless the state is restored.
STATEFUL = """
import dataclasses, torch, ftkit

class Scaled(ftkit.NextTokenLoss):
    scale = 1.0

    @classmethod
    def workload(cls, setup, work):
        return dataclasses.replace(work, held_bytes=2**30)

    def loss(self, outputs, batch):
        return {"loss": -outputs.label_log_probs().sum() / self.scale}

    def close_step(self, means):
        self.scale = means["loss"]

    def state_dict(self):
        return {"scale": torch.tensor([self.scale], dtype=torch.float64)}

    def load_state_dict(self, state):
        self.scale = float(state["scale"])

recipe = ftkit.Recipe(objective=Scaled)
"""
PAIRS = """
import dataclasses, ftkit

@dataclasses.dataclass
class Keys:
    unused: int = 0

class Mine(ftkit.PreferenceLoss):
    pass

recipe = ftkit.Recipe(section=("mine", Keys), data="preference", objective=Mine)
"""
RELEASED = """
from ftkit.train.loop import train
from ftkit.train.planning import checked_plan


def main(run):
    train(run, checked_plan(run))
"""


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Writes a recipe's file, and returns the word that names it."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(code, name="mine.py"):
        (tmp_path / name).write_text(code)
        return f"recipe={tmp_path / name}"

    return write


def focal_loss(model, rows):
    total = 0
    for row in rows:
        logits, labels = (
            model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1],
            torch.tensor(row["labels"][1:]),
        )
        losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels != -100]
        total += ((1 - (-losses).exp()) ** 30 * losses).sum()
    return total / oracle.label_count(rows)


def test_it_trains_with_its_key_and_resumes_by_its_path(cases, recipe):
    words = (recipe(FOCAL), "checkpoint.every_steps=2")
    whole = cases.train("llama", 2, *words, "focal.gamma=30", "parallel.tp=2")
    expected = oracle.train(
        cases.model("llama"), cases.adapter("llama"), cases.rows, STEPS, BATCH_SIZE, step_loss=focal_loss
    )
    assert_same(whole.outcome, expected)
    assert compose([], str(whole.folder / "config.yaml")).config.focal.gamma == 30

    resume = f"resume={resuming.checkpoint(whole, 2)}"
    assert_same(cases.train("llama", 1, *words, resume).outcome, expected)
    with pytest.raises(UserError, match="Name the recipe again"):
        cases.train("llama", 1, resume)
    with pytest.raises(UserError, match=r"would change nothing: focal\.gamma was 30\.0 and is now 1\.0"):
        cases.train("llama", 1, *words, "focal.gamma=1", *resuming.auto(whole))


def test_an_edit_of_its_file_is_reported_and_is_not_passed_off_as_trained(cases, recipe, capsys):
    words = [*cases.overrides("llama", recipe(FOCAL)), "resume=auto"]
    run.main(words)
    run.main(words)
    recipe(FOCAL.replace("** self.gamma", "** 3"))
    with pytest.raises(UserError, match=r"would change nothing: recipe=.*mine\.py is not the code"):
        run.main(words)
    assert "Changed" not in capsys.readouterr().err
    run.main([*words, f"train.max_steps={STEPS + 1}"])
    assert "Changed: the recipe's code" in capsys.readouterr().err


def test_text_that_might_name_code_is_neither_inherited_nor_dropped(cases, recipe):
    words = (recipe(FOCAL), "checkpoint.every_steps=2")
    whole = cases.train("llama", 1, *words, "focal.note=007, private")
    assert "private" not in (whole.folder / "adapter" / "README.md").read_text()
    with pytest.raises(UserError, match=r"focal\.note=007, private.*Set that key again"):
        cases.train("llama", 1, *words, f"resume={resuming.checkpoint(whole, 2)}")


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("focal.gama=1", r"Did you mean focal\.gamma\?"),
        ("focal.gamma=high", "focal.gamma cannot be 'high'"),
        ("dpo.beta=0.3", "would have no effect"),
    ],
)
def test_its_keys_are_checked(recipe, word, message):
    with pytest.raises(UserError, match=message):
        compose([recipe(FOCAL), word])


@pytest.mark.full
def test_its_state_is_in_checkpoints_and_its_memory_in_the_plan(cases, recipe, capsys):
    words = (recipe(STATEFUL), "checkpoint.every_steps=2")
    whole = cases.train("llama", 2, *words)
    assert whole.column("loss")[1] == pytest.approx(1, abs=0.2) and whole.plan["estimated_memory_gib"] >= 1
    resumed = cases.train("llama", 2, *words, *resuming.auto(resuming.died_after(cases, whole, 2)))
    resuming.assert_identical(resumed, whole)
    plan.main([*cases.overrides("llama", *words), "--json"])
    assert 1 <= json.loads(capsys.readouterr().out)["peak_memory_gib"] < 1.1


def test_every_command_reads_its_kind_of_data(recipe, tmp_path, capsys):
    keys = [f"model.path={FIXTURE / 'model'}", f"dataset.path={FIXTURE / 'pairs.jsonl'}", "device=cpu", "dpo.beta=0.3"]
    keys += ["optimizer.lr=1e-3"]
    keys += ["dataset.val_fraction=0.25", "dataset.max_left_out=1", "train.max_steps=1", "train.self_check=off"]

    def answers(word, folder):
        prepare.main([word, *keys])
        data.main([word, *keys, "--json"])
        plan.main([word, *keys, "--json"])
        run.main([word, *keys, f"output_dir={folder}"])
        eval_command.main([str(folder), keys[1], "dataset.split=train", "--json"])
        *rows, planned, scored = map(json.loads, capsys.readouterr().out.splitlines())
        return rows, planned["peak_memory_gib"], scored

    ours = answers(recipe(PAIRS), tmp_path / "own")
    assert ours == answers("recipe=lora_dpo_distributed", tmp_path / "bundled")
    assert "rejected_labels" in ours[0][0] and "preference_accuracy" in ours[2]


def test_an_objective_that_reads_values_is_planned_by_an_estimate(cases, recipe, capsys):
    word = recipe(FOCAL.replace("        return {", "        log_probs.detach().numpy()\n        return {"))
    plan.main(cases.overrides("llama", word))
    assert "memory is an estimate" in capsys.readouterr().out


def test_a_recipe_that_only_a_file_names_is_not_run_to_print_the_config(recipe, tmp_path, capsys):
    word = recipe(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{FOCAL}")
    (file := tmp_path / "theirs.yaml").write_text(f"{word.replace('=', ': ')}\nfocal: {{gamma: 3}}")
    run.main(["--config", str(file), "--cfg", "job"])
    assert yaml.safe_load(capsys.readouterr().out)["focal"] == {"gamma": 3} and not (tmp_path / "ran").exists()
    run.main([word, "--cfg", "job"])
    assert yaml.safe_load(capsys.readouterr().out)["focal"] == {"gamma": 2, "note": "none"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("objective=FocalLoss", "objective=ftkit.NextTokenLoss()", "line 22: .* must be a class"),
        ('"supervised"', '"preferences"', r"Did you mean preference\?"),
        ('("focal", FocalConfig)', "FocalConfig", "a name and a dataclass"),
        ('("focal"', '("lora"', "like one of ftkit's own"),
        ("gamma: float = 2.0", "gamma: float", "focal.gamma needs a default"),
        ("recipe = ", "", "must declare recipe = "),
        (".sum()}", "}", "FocalLoss.loss must return a dict of scalar tensors"),
    ],
)
def test_a_mistake_in_the_declaration(cases, recipe, old, new, message):
    with pytest.raises(UserError, match=message):
        run.main(cases.overrides("llama", recipe(FOCAL.replace(old, new))))


def test_a_recipe_of_the_release_gets_one_message_and_resumes_once_rewritten(ranks, recipe, tmp_path):
    stored = shutil.copytree(FIXTURE, tmp_path / "stored")
    shutil.rmtree(stored / "sft" / "adapter")
    manifest = read_manifest(checkpoint := stored / "sft" / "checkpoints" / "step_000002")
    as_own = manifest.config | {"recipe": str(tmp_path / "mine.py"), "dpo.beta": 0.5}  # it had no key of its own
    (checkpoint / MANIFEST_FILE).write_text(manifest_text(dataclasses.replace(manifest, config=as_own)))
    words = [*COMMANDS["sft"].split(), "dpo.beta=0.5", "output_dir=sft", "resume=auto"]
    with pytest.raises(UserError, match=r"defines main\(run\).*CHANGELOG\.md"):
        _run_in(stored, [*words, recipe(RELEASED)])
    ranks.run(1, _run_in, stored, [*words, recipe(FOCAL), "focal.gamma=0"])
    assert_ends_as_the_release_did(Result(stored / "sft"), "sft")
