import shutil
from pathlib import Path

import pytest

from ftkit.config.compose import compose, to_yaml
from ftkit.config.dataset import MixEntry
from ftkit.config.decode import walk_keys
from ftkit.config.fields import Holds
from ftkit.config.manifest import MANIFEST_FILE, Damaged, Manifest, Progress, manifest_text, read_manifest
from ftkit.config.schema import Config
from ftkit.config.trust import holds_by_key, public_settings, takes_text
from ftkit.errors import UserError
from tests.support import resuming
from tests.support.processes import FAULTY_RECIPE

HOLDS = holds_by_key(Config)


def test_a_run_resumes_after_its_first_adapter_is_gone(cases):
    first = shutil.copytree(cases.adapter("llama"), cases.fresh_path())
    words = (f"lora.init_from={first}", "checkpoint.every_steps=2")
    whole = cases.train("llama", 1, *words)
    stopped = resuming.died_after(cases, whole, 2)
    shutil.rmtree(first)

    resuming.assert_identical(cases.train("llama", 1, *words, *resuming.auto(stopped)), whole)
    by_path = compose([f"resume={whole.folder}"], str(whole.folder / "config.yaml")).config.lora
    assert (by_path.rank, by_path.init_from) == (4, str(resuming.checkpoint(whole, 3)))
    with pytest.raises(UserError, match="no adapter in"):
        compose([*words, "resume=auto", f"output_dir={cases.fresh_path()}"])


def test_a_checkpoint_names_a_bundled_recipe_and_no_other(tmp_path):
    (folder := tmp_path / "checkpoints" / "step_000001").mkdir(parents=True)
    for saved, taken in (("lora_dpo_distributed", "lora_dpo_distributed"), ("theirs.py", "lora_distributed")):
        (folder / MANIFEST_FILE).write_text(manifest_text(Manifest(Progress(), {"recipe": saved}, {}, {})))
        assert compose([f"resume={tmp_path}"]).config.recipe == taken
    assert compose([f"resume={tmp_path}", f"recipe={FAULTY_RECIPE}"]).config.recipe == str(FAULTY_RECIPE)


def test_every_key_that_takes_text_says_what_it_holds():
    assert not [name for name, kind, field in walk_keys(Config) if takes_text(kind) and not field.metadata["holds"]]
    for name, kind, field in walk_keys(MixEntry):
        assert not takes_text(kind) or f"dataset.{name}" in HOLDS or field.metadata.get("holds"), name


@pytest.fixture
def strangers(tmp_path):
    """Writes a checkpoint with the given keys. `mine.txt` beside it is this user's private file."""
    (folder := tmp_path / "step_000001" / "adapter").mkdir(parents=True)
    (folder / "chat_template.jinja").write_text("theirs")
    (tmp_path / "mine.txt").write_text("secret")

    def write(keys):
        (folder.parent / MANIFEST_FILE).write_text(manifest_text(Manifest(Progress(), keys, {}, {})))
        return compose([f"resume={folder.parent}"]).config

    return write


def test_a_checkpoint_supplies_no_code_file_or_destination(strangers, tmp_path):
    mine, alpaca = str(tmp_path / "mine.txt"), "ftkit.data.torchtune_rows:alpaca"
    marked = [name for name, holds in HOLDS.items() if holds in (Holds.CODE, Holds.FILE, Holds.DESTINATION)]
    mix = [{"path": "a", "transform": mine}, {"path": "b", "transform": alpaca}]
    config = strangers(dict.fromkeys(marked, mine) | {"dataset.mix": mix})
    assert mine not in to_yaml(config) and [entry.transform for entry in config.dataset.mix] == [None, alpaca]
    assert Path(config.dataset.chat_template).read_text() == "theirs"
    Path(mine).write_text("theirs")
    assert strangers({"dataset.chat_template": mine}).dataset.chat_template == mine


def test_a_checkpoint_with_a_link_to_another_file_is_damaged(strangers, tmp_path):
    (copy := tmp_path / "step_000001" / "adapter" / "chat_template.jinja").unlink()
    copy.symlink_to(tmp_path / "mine.txt")
    assert strangers({"dataset.chat_template": "any"}).dataset.chat_template is None
    with pytest.raises(Damaged, match="is a link"):
        read_manifest(copy.parents[1])


def test_the_code_and_the_account_that_a_config_file_names_are_shown(tmp_path):
    mix = "dataset: {mix: [{path: a, transform: 'rows.py:f'}]}"
    (file := tmp_path / "theirs.yaml").write_text(f"recipe: r.py\n{mix}\nwandb: {{project: p, entity: team}}")
    (note,) = compose(["wandb.project=mine"], str(file), trusts_file=False).notes
    assert note.endswith(": recipe=r.py, wandb.entity=team, dataset.mix.0.transform=rows.py:f")
    assert not compose([f"recipe={FAULTY_RECIPE}", "wandb.project=mine"]).notes


def test_public_settings_hold_no_path_and_no_text(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "private")
    mix = "dataset.mix=[{path: private, weight: 2}]"
    keys = (f"model.path={tmp_path}", "dataset.system_prompt=${oc.env:PRIVATE}", mix)
    public = public_settings(
        compose([*keys, f"recipe={shutil.copy(FAULTY_RECIPE, tmp_path / 'private.py')}", "output_dir=private"]).config
    )
    assert "private" not in str(public) and str(tmp_path) not in str(public)
    assert (public["lora.rank"], public["dataset.mix.0.weight"]) == (16, 2)
