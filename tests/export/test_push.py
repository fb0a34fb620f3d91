"""`ftkit push` against a stand-in for the hub, and the model cards that it uploads."""

import json
import shutil
import time

import huggingface_hub
import pytest
import yaml

from ftkit.cli import merge, push
from ftkit.errors import UserError
from tests.export.conftest import SYSTEM
from tests.support import oracle
from tests.support.shipping import ATTENTION, assert_merged, peft_adapter
from tests.support.writable_hub import WritableHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)  # the stand-in speaks Git LFS
    monkeypatch.setenv("HF_TOKEN", "stand-in")
    monkeypatch.setattr(time, "sleep", lambda _: None)
    with WritableHub() as server, server.in_this_process(tmp_path / "home"):
        yield server


def pushed(hub, folder, *words, repository="me/model"):
    push.main([str(folder), repository, *words])
    return hub.files(repository)


def header_of(files):
    return yaml.safe_load(files["README.md"].split(b"---\n")[1])


def assert_nothing_private(files, tmp_path_factory):
    for name, content in files.items():
        assert str(tmp_path_factory.getbasetemp()).encode() not in content and b"secret" not in content, name


def test_a_run_is_pushed_privately_with_its_card_and_nothing_else(hub, chat_run, tmp_path, tmp_path_factory, capsys):
    shutil.copytree(chat_run, run := tmp_path / "run")
    (run / "adapter" / "notes.json").write_text('"secret"')
    (scores := tmp_path / "scores.json").write_text(json.dumps({"exact_match": 0.9125, "file": "secret.csv"}))
    files = pushed(hub, run, f"--scores={scores}")
    assert capsys.readouterr().out == f"{hub.url}/me/model\n" and hub.private["me/model"]
    assert set(files) == {each.name for each in (chat_run / "adapter").iterdir()}
    assert files["adapter_model.safetensors"] == (run / "adapter" / "adapter_model.safetensors").read_bytes()
    assert_nothing_private(files, tmp_path_factory)
    card, last = (
        files["README.md"].decode(),
        [each for each in (run / "metrics.jsonl").open() if "eval_loss" in each][-1],
    )
    wanted = (
        SYSTEM,
        "optimizer.lr: 0.03",
        "| `exact_match` | 0.9125 |",
        f"{json.loads(last)['eval_loss']:.4g}",
        '"me/model"',
    )
    assert all(each in card for each in wanted)
    assert header_of(files)["license"] == "mit" and "base_model" not in header_of(files)


def test_a_merged_model_from_the_hub_names_its_base_and_licence(hub, chat_run, chat_base, tmp_path, tmp_path_factory):
    hub.push("them/base", chat_base)
    merge.main([str(chat_run), str(tmp_path / "merged"), "model.path=them/base", "--no-check"])
    pushed(hub, chat_run)
    files = pushed(hub, tmp_path / "merged")
    assert "adapter_config.json" not in files  # or transformers would load that in the model's place
    assert header_of(files).items() >= {"base_model": "them/base", "license": "mit"}.items()
    assert SYSTEM in files["README.md"].decode() and "optimizer.lr: 0.03" in files["README.md"].decode()
    assert_nothing_private(files, tmp_path_factory)
    (copy := tmp_path / "copy").mkdir()
    for name, content in files.items():
        (copy / name).write_bytes(content)
    assert_merged(copy, oracle.load_adapted(chat_base, chat_run / "adapter"))


def test_pefts_own_adapter_and_a_modelfile_lose_their_local_paths(hub, chat_base, tmp_path, tmp_path_factory):
    peft_adapter(oracle.load_base(chat_base), tmp_path / "adapter", target_modules=ATTENTION)
    assert str(chat_base) in (tmp_path / "adapter" / "README.md").read_text()
    assert_nothing_private(pushed(hub, tmp_path / "adapter"), tmp_path_factory)
    (folder := tmp_path / "gguf").mkdir()
    (folder / "a.gguf").write_bytes(b"GGUF")
    (folder / "Modelfile").write_text(f"FROM {tmp_path}/base.gguf\nADAPTER ./a.gguf\n")
    assert pushed(hub, folder, repository="me/gguf")["Modelfile"] == b"FROM ./base.gguf\nADAPTER ./a.gguf\n"


def test_nothing_becomes_public_unless_that_is_asked_for(hub, chat_run):
    pushed(hub, chat_run, "--public")
    before = hub.main["me/model"]
    with pytest.raises(UserError, match="is public"):
        pushed(hub, chat_run)
    assert not hub.private["me/model"] and hub.main["me/model"] == before


def test_a_broken_upload_resumes_and_sends_no_file_twice(hub, tmp_path):
    (folder := tmp_path / "gguf").mkdir()
    for name in "abc":
        (folder / f"{name}.gguf").write_text(name * 10_000)
    hub.is_cut = lambda _, path: "/commit/" in path
    with pytest.raises(UserError, match="Repeat the command"):
        pushed(hub, folder)
    assert hub.files("me/model") == {} and len(hub.received) == 3
    (folder / "d.gguf").write_text("d" * 10_000)
    cuts = iter([True, True])
    hub.is_cut = lambda method, _: method == "PUT" and next(cuts, False)
    assert pushed(hub, folder) == {file.name: file.read_bytes() for file in folder.iterdir()}
    assert len(hub.received) == 4


def test_mistakes_get_one_message(hub, chat_run, tmp_path):
    with pytest.raises(UserError, match="no adapter in"):
        pushed(hub, tmp_path)
    with pytest.raises(UserError, match="not a repository's name"):
        pushed(hub, chat_run, repository="a/b/c")
    assert not hub.requests
    hub.fault = lambda *_: 401
    with pytest.raises(UserError, match="hf auth login"):
        pushed(hub, chat_run)
