"""Saving and resuming on one rank: what continues, what is refused, and what is never lost."""

import contextlib
import dataclasses
import io
import json
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from ftkit.checkpoint import folders
from ftkit.checkpoint.stored import open_checkpoint
from ftkit.config.compose import compose
from ftkit.config.manifest import Damaged, manifest_text, read_manifest
from ftkit.errors import UserError
from tests.support import oracle
from tests.support.cases import Result, assert_same, make_row, run_ftkit, write_rows
from tests.support.resuming import SCHEDULE, assert_identical, auto, checkpoint, died_after, files_of, saved_names

SETTINGS = (*SCHEDULE, "checkpoint.every_steps=2", "lora.dropout=0.2")
WEIGHTS = "adapter_model.safetensors"
FIXTURE = Path(__file__).parent.parent / "fixtures" / "format_1"


def _run_and_listen(words):
    """A refusal is returned, since raising it would cost the pool its rank."""
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            run_ftkit(words)
        except UserError as error:
            return f"error: {error}"
    return said.getvalue()


@pytest.fixture(scope="module")
def train(cases):
    def train(*words, rows=None, refused=False):
        words = cases.overrides("llama", *SETTINGS, *words, rows=rows)
        (said,) = cases.ranks.run(1, _run_and_listen, words)
        assert said.startswith("error: ") == refused, said
        return Result(Path(compose(words).config.output_dir)), said

    return train


@pytest.fixture(scope="module")
def unbroken(train):
    return train()[0]


@pytest.fixture
def finished(cases, unbroken):
    return Result(shutil.copytree(unbroken.folder, cases.fresh_path()))


def flip(file, position=-5):
    content = bytearray(file.read_bytes())
    content[position] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("step", [2, 4])
def test_auto_continues_bit_for_bit_in_the_first_and_second_epoch(cases, train, unbroken, step):
    resumed, said = train(*auto(died_after(cases, unbroken, step)))
    assert f"{step} of 6 steps are done" in said and "Changed" not in said
    assert_identical(resumed, unbroken)
    assert saved_names(resumed) == ["step_000002", "step_000004", "step_000006"]


@pytest.mark.parametrize("inside", ["", "adapter"])
def test_a_path_alone_brings_the_runs_keys_into_a_new_folder(cases, unbroken, inside):
    before, resumed = files_of(unbroken.folder), Result(cases.fresh_path())
    words = [f"resume={checkpoint(unbroken, 2) / inside}", f"output_dir={resumed.folder}", "train.self_check=off"]
    cases.ranks.run(1, run_ftkit, [*words, "device=cpu"])
    assert_identical(resumed, unbroken)
    assert files_of(unbroken.folder) == before
    repeated = compose(config_file=str(resumed.folder / "config.yaml")).config
    assert repeated == compose(config_file=str(unbroken.folder / "config.yaml")).config
    assert repeated.resume is None and repeated.output_dir is None


def test_typed_keys_win_over_a_checkpoints(unbroken):
    config = compose([f"resume={unbroken.folder}", "train.epochs=9", "optimizer.lr=0.5"]).config
    assert (config.train.epochs, config.train.max_steps, config.optimizer.lr) == (9, None, 0.5)
    assert config.lora.rank == 4


def test_peft_loads_a_checkpoints_adapter_and_no_base_weight_is_stored(cases, unbroken):
    folder = checkpoint(unbroken, 4)
    loaded = get_peft_model_state_dict(oracle.load_adapted(cases.model("llama"), folder / "adapter"))
    stored = load_file(folder / "adapter" / WEIGHTS)
    torch.testing.assert_close(loaded, stored, rtol=0, atol=0)
    everything = sum(each.numel() for file in folder.rglob("*.safetensors") for each in load_file(file).values())
    assert everything == 3 * sum(each.numel() for each in stored.values()) + len(stored)  # two moments and a count


def test_a_bare_adapter_starts_the_optimizer_and_the_data_afresh(cases):
    words = cases.overrides("llama", "lora.init_from=null", f"resume={cases.adapter('llama')}")
    (said,) = cases.ranks.run(1, _run_and_listen, words)
    assert "optimizer, the schedule and the data position start afresh" in said
    assert_same(Result(Path(compose(words).config.output_dir)).outcome, cases.expected("llama"))


def test_resuming_a_finished_run_changes_nothing(train, finished):
    before = files_of(finished.folder)
    assert "already finished" in train(*auto(finished))[1]
    assert files_of(finished.folder) == before


def _retrained_first_adapter(cases):
    folder = shutil.copytree(cases.adapter("llama"), cases.fresh_path())
    flip(folder / WEIGHTS, -8)
    return f"lora.init_from={folder}"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda _: "optimizer.lr=0.5", "optimizer.lr was 0.01 and is now 0.5"),
        (lambda _: "lr_scheduler.warmup_steps=3", "warmup_steps was 1 and is now 3"),
        (lambda _: "train.max_steps=4", "the run now has only 4"),
        (_retrained_first_adapter, "is not what it began from"),
    ],
)
def test_a_finished_run_is_not_passed_off_as_one_with_other_keys(cases, train, finished, change, named):
    before = files_of(finished.folder)
    assert named in train(*auto(finished), change(cases), refused=True)[1]
    assert files_of(finished.folder) == before


def test_a_finished_run_is_the_same_with_its_inputs_moved_and_other_saving(cases, train, finished):
    moved = f"lora.init_from={shutil.copytree(cases.adapter('llama'), cases.fresh_path())}"
    assert "already finished" in train(*auto(finished), moved, "checkpoint.keep_last=1", rows=cases.rows)[1]


def test_the_best_adapter_is_set_aside_when_the_validation_data_changes(cases, train):
    run, _ = train(f"dataset.val_path={cases.data}", *(words := ("checkpoint.keep_best=true", "eval.every_steps=2")))
    other = f"dataset.val_path={write_rows(cases.fresh_path('.jsonl'), [make_row(20, 19, 'other')])}"
    assert "other validation data" in train(*auto(run), *words, other, refused=True)[1]
    shutil.rmtree((stopped := died_after(cases, run, 4)).folder / "best")
    shutil.copytree(checkpoint(run, 4) / "best", stopped.folder / "best")
    train(*auto(stopped), *words, other)
    assert (stopped.folder / "best.superseded" / WEIGHTS).read_bytes() == (
        checkpoint(run, 4) / "best" / WEIGHTS
    ).read_bytes()


def test_a_run_that_died_after_its_last_checkpoint_gets_its_adapter(cases, train, unbroken):
    assert_identical(train(*auto(died_after(cases, unbroken, 6)))[0], unbroken)


def test_a_run_that_died_before_its_first_checkpoint_starts_again(cases, train, unbroken):
    dead = died_after(cases, unbroken, 0)
    shutil.copytree(checkpoint(unbroken, 2) / "optimizer", folders.aside(checkpoint(dead, 2)) / "optimizer")
    resumed, said = train(*auto(dead))
    assert "starts from the beginning" in said
    assert_identical(resumed, unbroken)
    assert saved_names(resumed) == saved_names(unbroken)


def test_a_checkpoint_that_was_being_replaced_comes_back(cases, train, unbroken):
    dead = died_after(cases, unbroken, 4)
    checkpoint(dead, 4).rename(dead.folder / "checkpoints" / ".step_000004.old")
    assert "4 of 6 steps are done" in train(*auto(dead))[1]


def test_more_epochs_give_a_stated_new_schedule(train, finished):
    longer, said = train(*auto(finished), "train.max_steps=null", "train.epochs=3")
    assert "steps was 6 and is now 9" in said and "new schedule: cosine over 9 steps" in said
    assert longer.column("step") == list(range(1, 10))
    assert longer.column("lr")[6:] == pytest.approx([3.0866e-3, 1.4645e-3, 3.806e-4], rel=1e-3)
    assert (longer.folder / "adapter" / WEIGHTS).read_bytes() == (
        checkpoint(longer, 9) / "adapter" / WEIGHTS
    ).read_bytes()


def test_what_a_finished_run_published_is_set_aside_when_it_goes_on(cases, train):
    words = (f"dataset.val_path={cases.data}", "checkpoint.keep_best=true", "checkpoint.keep_last=1")
    run, _ = train(*words)
    before = {name: (run.folder / name / WEIGHTS).read_bytes() for name in ("adapter", "best")}
    train(*words, *auto(run), "train.max_steps=9")
    for name, weights in before.items():
        assert (run.folder / f"{name}.superseded" / WEIGHTS).read_bytes() == weights
        assert (run.folder / name / WEIGHTS).read_bytes() != weights


def test_another_rate_and_batch_size_apply_and_each_example_still_comes_once_an_epoch(cases, train, unbroken):
    changes = ("train.max_steps=null", "train.epochs=2", "train.global_batch_size=2", "optimizer.lr=0.003")
    resumed, said = train(*auto(died_after(cases, unbroken, 2)), *changes, "lr_scheduler.name=constant")
    assert "train.global_batch_size was 5 and is now 2" in said and "optimizer.lr was 0.01 and is now 0.003" in said
    assert resumed.column("lr")[2:] == [0.003] * (2 + 7)
    epoch, tokens = sum(len(row["input_ids"]) for row in cases.rows), resumed.column("tokens")
    assert (sum(tokens[:4]), sum(tokens[4:])) == (epoch, epoch)


def _other_data(cases):
    rows = [make_row(23, 15, "another"), *cases.rows[1:]]
    return [f"dataset.path={write_rows(cases.fresh_path('.jsonl'), rows)}"]


def _other_weights(cases):
    folder = shutil.copytree(cases.model("llama"), cases.fresh_path())
    flip(folder / "model.safetensors", -4000)
    return [f"model.path={folder}"]


def _other_model_config(cases):
    file = shutil.copytree(cases.model("llama"), cases.fresh_path()) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rms_norm_eps": 0.5}))
    return [f"model.path={file.parent}"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (_other_data, "the training data has changed"),
        (lambda _: ["dataset.max_seq_len=30", "dataset.max_left_out=1"], "dataset.max_seq_len was null and is now 30"),
        (_other_weights, "checksum of the weights was"),
        (_other_model_config, "rms_norm_eps was 1e-06 and is now 0.5"),
        (lambda _: ["lora.rank=8"], "lora.rank was 4 and is now 8"),
        (lambda _: ["lora.target_modules=[q_proj]"], "mlp.down_proj.lora_A.weight is [4, 48] there and absent here"),
        (lambda _: ["train.drop_last=true"], "where an epoch ends"),
        (lambda _: ["seed=1"], "seed was 0 and is now 1"),
        (lambda _: ["optimizer.name=sgd"], "optimizer.name was adamw and is now sgd"),
        (lambda _: ["resume=null"], "continue it with resume=auto"),
        (lambda _: ["checkpoint.keep_best=true"], "needs validation data"),
    ],
)
def test_a_refusal_names_the_difference_and_touches_nothing(cases, train, unbroken, change, named):
    dead = died_after(cases, unbroken, 2)
    before = files_of(dead.folder)
    assert named in train(*auto(dead), *change(cases), refused=True)[1]
    assert files_of(dead.folder) == before


def test_the_same_model_and_data_may_move_and_be_split_anew(cases, train, unbroken):
    (model := cases.fresh_path()).mkdir()
    shutil.copy(cases.model("llama") / "config.json", model)
    tensors = load_file(cases.model("llama") / "model.safetensors")
    files = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, model / file)
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_identical(train(*auto(died_after(cases, unbroken, 4)), f"model.path={model}", rows=cases.rows)[0], unbroken)


@pytest.mark.parametrize("damage", [flip, Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-9])])
def test_damage_to_any_file_is_found(cases, unbroken, damage):
    names = [file.relative_to(checkpoint(unbroken, 2)) for file in files_of(checkpoint(unbroken, 2))]
    assert len(names) >= 7
    for name in names:
        copy = shutil.copytree(checkpoint(unbroken, 2), cases.fresh_path())
        damage(copy / name)
        with pytest.raises(Damaged, match=name.name):
            open_checkpoint(copy)


def test_a_changed_digit_in_the_manifest_is_found(finished):
    file = checkpoint(finished, 2) / "checkpoint.json"
    file.write_text(file.read_text().replace('"position": 10', '"position": 11'))
    with pytest.raises(Damaged, match="checksum"):
        open_checkpoint(file.parent)


def test_auto_skips_damaged_checkpoints_and_nothing_deletes_them(cases, train, unbroken):
    dead = died_after(cases, unbroken, 6)
    for step in (4, 6):
        flip(checkpoint(dead, step) / "adapter" / WEIGHTS)
    assert "is damaged" in train(f"resume={checkpoint(dead, 4)}", refused=True)[1]
    resumed, said = train(*auto(dead), "checkpoint.every_steps=3", "checkpoint.keep_last=1")
    assert said.count("It is skipped") == 2 and "2 of 6 steps are done" in said
    assert_identical(resumed, unbroken)
    assert saved_names(resumed) == ["step_000004", "step_000006", "step_000006.damaged"]


def test_a_newer_format_is_refused_and_not_skipped(train, finished):
    file = checkpoint(finished, 6) / "checkpoint.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 2}))
    assert "format version 2, which is newer" in train(*auto(finished), refused=True)[1]


class _Touch:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


def test_a_checkpoint_runs_no_code(cases, finished):
    folder, sign, recipe = checkpoint(finished, 4), cases.fresh_path(), cases.fresh_path(".py")
    (folder / "optimizer" / ".metadata").write_bytes(pickle.dumps(_Touch(sign)))
    recipe.write_text(f"open({str(sign)!r}, 'w')")
    manifest = read_manifest(folder)
    config = manifest.config | {"recipe": str(recipe), "dataset.system_prompt": "${oc.env:HOME}"}
    (folder / "checkpoint.json").write_text(manifest_text(dataclasses.replace(manifest, config=config)))
    words = [f"resume={folder}", f"output_dir={cases.fresh_path()}", "train.self_check=off", "device=cpu"]
    assert compose(words).config.dataset.system_prompt == "${oc.env:HOME}"
    cases.ranks.run(1, run_ftkit, [*words, "dataset.system_prompt=null"])
    assert not sign.exists()


def test_going_back_in_the_same_folder_keeps_what_came_later(train, finished, unbroken):
    resumed, _ = train(f"resume={checkpoint(finished, 4)}", f"output_dir={finished.folder}")
    assert_identical(resumed, unbroken)
    assert "step_000006.superseded" in saved_names(resumed) and (resumed.folder / "adapter.superseded").is_dir()


def test_other_runs_and_lone_adapters_are_never_overwritten(train, finished, unbroken):
    elsewhere = (f"resume={checkpoint(unbroken, 2)}", f"output_dir={finished.folder}")
    assert "already holds a run" in train(*elsewhere, refused=True)[1]
    shutil.rmtree(finished.folder / "checkpoints")
    assert "holds adapter but no checkpoint" in train(*auto(finished), refused=True)[1]


def test_what_a_moved_run_left_of_a_half_written_checkpoint_is_no_run(cases, train, unbroken):
    ((folder := cases.fresh_path()) / "checkpoints" / ".step_000002.partial" / "adapter").mkdir(parents=True)
    assert_identical(train(f"output_dir={folder}", "resume=auto")[0], unbroken)


def test_a_folder_that_cannot_be_made_is_refused(cases, train):
    assert "Cannot write to output_dir" in train(f"output_dir={cases.data}/run", refused=True)[1]


def _run_with_little_space(words):
    with mock.patch("shutil.disk_usage", return_value=SimpleNamespace(total=10**9, free=1000)):
        return _run_and_listen(words)


def test_a_disk_too_full_for_one_checkpoint_is_refused_before_training(cases):
    words = cases.overrides("llama")
    assert "of disk space left" in cases.ranks.run(1, _run_with_little_space, words)[0]
    assert not Path(compose(words).config.output_dir, "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("words", "message"), [(["resume=auto"], "output_dir, which is not set"), (["resume=atuo"], "It takes auto")]
)
def test_a_resume_that_names_nothing_is_refused_by_the_config(words, message):
    with pytest.raises(UserError, match=message):
        compose(words)


def test_keep_last_with_plain_sgd(cases, train):
    words = ("optimizer.name=sgd", "checkpoint.every_steps=1", "checkpoint.keep_last=2")
    run, _ = train(*words)
    assert saved_names(run) == ["step_000005", "step_000006"]
    assert_identical(train(*words, *auto(died_after(cases, run, 5)))[0], run)


def test_the_best_adapter_is_kept_across_a_resume(cases, train):
    held_out = write_rows(cases.fresh_path(".jsonl"), rows := [make_row(20, 19, seed) for seed in "abc"])
    words = (f"dataset.val_path={held_out}", "eval.every_steps=1", "checkpoint.keep_best=true", "optimizer.lr=0.1")
    run, _ = train(*words)
    losses = run.column("eval_loss")
    assert losses.index(min(losses)) < 3
    resumed, _ = train(*words, f"resume={checkpoint(run, 4)}")
    assert_identical(resumed, run)
    for each in (run, resumed):
        best = oracle.load_adapted(cases.model("llama"), each.folder / "best")
        assert oracle.mean_loss(best, rows) == pytest.approx(min(losses), rel=1e-5)


def test_the_committed_checkpoint_of_format_1_resumes(cases):
    """Never regenerate this fixture: it stands for the checkpoints that users already have."""
    resumed = Result(cases.fresh_path())
    moved = [f"model.path={FIXTURE / 'model'}", f"dataset.path={FIXTURE / 'rows.jsonl'}", "train.self_check=off"]
    cases.ranks.run(1, run_ftkit, [f"resume={FIXTURE / 'step_000002'}", f"output_dir={resumed.folder}", *moved])
    assert_same(resumed.outcome, Result(FIXTURE / "unbroken").outcome)
