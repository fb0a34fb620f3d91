"""The check of an export passes a faithful one, and fails one whose prompt, stopping or weights are wrong."""

import json
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file

from ftkit.cli import export, merge
from ftkit.errors import UserError
from ftkit.export import merge as merging
from ftkit.export.check import checker, transformers_engine
from ftkit.export.check.comparison import Comparison, Precision
from ftkit.export.check.engine import EngineFailed, Probe, Reply, lacks_memory
from ftkit.generation.requests import Completion
from ftkit.generation.stopping import Stop
from tests.data.tiny import byte_tokenizer
from tests.support import oracle
from tests.support.cases import write_rows
from tests.support.shipping import ATTENTION, assert_merged, peft_adapter


def merged(adapter, out, *words):
    merge.main([str(adapter), str(out), *words])
    return out


def test_a_merge_is_checked_on_the_runs_own_rows(chat_run, tmp_path, capsys):
    card = (merged(chat_run, tmp_path / "out") / "README.md").read_text()
    printed = capsys.readouterr().err
    result = "10 of 10 prompts have the same tokens, 8 of 8 greedy answers are the same, 8 of 8 answers stop"
    assert "8 prompts from the run's data" in printed and "loads the whole model" in printed
    assert result in printed and result in card


def test_the_prompts_come_from_dataset_path_or_else_from_ftkit(chat_run, tmp_path, capsys):
    shutil.copytree(chat_run / "adapter", adapter := tmp_path / "moved")
    merged(adapter, tmp_path / "first")
    assert "4 prompts from ftkit" in capsys.readouterr().err
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": text} for text in ("a", "b", "c <|im_end|>")])
    merged(adapter, tmp_path / "second", f"dataset.path={rows}")
    assert f"2 prompts from {rows}" in capsys.readouterr().err
    with pytest.raises(UserError, match="absent"):
        merged(adapter, tmp_path / "third", f"dataset.path={tmp_path / 'absent.jsonl'}")
    assert "Merging" not in capsys.readouterr().err


def lose_system_prompt(folder, base):
    shutil.copy(base / "chat_template.jinja", folder)


def lose_stop_token(folder, _):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 1}))


def lose_update(folder, base):
    assert not torch.equal(*(load_file(each / "model.safetensors")["lm_head.weight"] for each in (folder, base)))
    save_file(load_file(base / "model.safetensors"), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lose_system_prompt, "tokens differ"), (lose_stop_token, "goes on after"), (lose_update, "model is certain")],
)
def test_a_faulty_merge_fails_and_leaves_nothing(chat_run, chat_base, tmp_path, monkeypatch, damage, message):
    write = merging.write_merged
    monkeypatch.setattr(
        merging, "write_merged", lambda folder, *rest: (write(folder, *rest), damage(folder, chat_base))
    )
    with pytest.raises(UserError, match=message):
        merged(chat_run, tmp_path / "out")
    assert not list(tmp_path.iterdir())
    assert "## Check" not in (merged(chat_run, tmp_path / "out", "--no-check") / "README.md").read_text()


def test_a_lost_update_fails_also_where_the_trained_model_is_certain_of_nothing(chat_base, tmp_path, monkeypatch):
    peft_adapter(oracle.load_base(chat_base), tmp_path / "adapter", target_modules=ATTENTION)
    write, weights = merging.write_merged, chat_base / "model.safetensors"
    monkeypatch.setattr(merging, "write_merged", lambda to, *rest: (write(to, *rest), shutil.copy(weights, to)))
    with pytest.raises(UserError, match="log-probabilities of the trained answers differ"):
        merged(tmp_path / "adapter", tmp_path / "out")


def raising(error):
    def call(*_, **__):
        raise error

    return call


@pytest.mark.parametrize("place", [(checker.TrainedModel, "generate"), (transformers_engine.LoadedModel, "_load")])
def test_a_lack_of_memory_leaves_the_merge_unchecked(chat_run, chat_base, tmp_path, monkeypatch, capsys, place):
    monkeypatch.setattr(*place, raising(torch.OutOfMemoryError("Tried to allocate 2 GiB")))
    assert_merged(merged(chat_run, tmp_path / "out"), oracle.load_adapted(chat_base, chat_run / "adapter"))
    assert "unchecked" in capsys.readouterr().err and "greedy" not in (tmp_path / "out" / "README.md").read_text()


def test_a_servers_lack_of_memory_is_told_from_its_other_failures():
    assert lacks_memory(EngineFailed("500: model requires more system memory (210 GiB) than is available (60 GiB)"))
    assert not lacks_memory(EngineFailed("error loading model: unknown model architecture"))


def test_a_check_that_is_stopped_leaves_the_merged_model(chat_run, chat_base, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(checker, "open_trained_model", lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        merged(chat_run, tmp_path / "out")
    assert_merged(tmp_path / "out", oracle.load_adapted(chat_base, chat_run / "adapter"))
    assert "is whole, and unchecked" in capsys.readouterr().err


def test_a_failed_check_removes_no_file_of_the_users(chat_run, tmp_path, monkeypatch):
    def load(_):
        (tmp_path / "out" / "notes.txt").write_text("mine")
        raise OSError("damaged")

    monkeypatch.setattr(transformers_engine.LoadedModel, "_load", load)
    with pytest.raises(UserError, match=r"(?s)damaged.*is kept"):
        merged(chat_run, tmp_path / "out")
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"


def test_a_classifiers_outputs_are_checked_and_it_has_no_export(cases, chat_base, tmp_path, monkeypatch, capsys):
    keys = (f"model.path={chat_base}", "lora.init_from=null", "recipe=lora_classifier_distributed", "optimizer.lr=0.03")
    run = cases.train("llama", 1, *keys, rows=[{"text": text, "label": text} for text in "abab"]).folder
    card = (merged(run, tmp_path / "out") / "README.md").read_text()
    assert "text-classification" in card and "4 of 4 texts have the same tokens" in card
    for kind in ("gguf", "vllm"):
        with pytest.raises(UserError, match="generates nothing"):
            export.main([str(run), str(tmp_path / kind), f"--format={kind}"])

    def keep_only_the_head(folder, _):
        head = load_file(tmp_path / "out" / "model.safetensors")["score.weight"]
        weights = load_file(chat_base / "model.safetensors") | {"score.weight": head}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})

    monkeypatch.setattr(merging, "_write_weights", keep_only_the_head)
    with pytest.raises(UserError, match="outputs differ"):
        merged(run, tmp_path / "damaged")
    assert not (tmp_path / "damaged").exists()


TOKENIZER = byte_tokenizer()
STOP, END = Stop(TOKENIZER, frozenset({3}), ""), [3]


def compare(answer, stopped=True, *, log_prob=-0.01, is_lossy=False, prompt_length=None):
    """Of two prompts that the trained model answers with `yes`."""
    probe = Probe("Q", [9], "a row", answer=Completion(TOKENIZER.encode("yes") + END, True, [log_prob] * 4, []))
    return Comparison.of(
        [(probe, Reply([9], answer, stopped, prompt_length))] * 2, STOP, Precision("Q8_0" if is_lossy else None)
    )


@pytest.mark.parametrize("spell", [lambda text: text, lambda text: TOKENIZER.encode(text) + END], ids=["text", "ids"])
def test_other_answers_fail_only_where_nothing_explains_them(spell):
    assert compare(spell(" yes")).equal_answers == 2 and not compare(spell("yes")).faults
    for text in ("yet", "ye", "yes!"):
        assert "certain" in compare(spell(text)).faults[0]
        for allowed in (compare(spell(text), is_lossy=True), compare(spell(text), log_prob=-0.7)):
            assert not allowed.faults and allowed.equal_answers == 0


def test_stopping_and_token_counts_fail_a_lossy_export_too():
    assert "goes on after" in compare("yes<|im_end|>no", is_lossy=True).faults[0]
    assert "ends none" in compare("yes yes yes", stopped=False, is_lossy=True).faults[0]
    assert "stops at" in compare([*TOKENIZER.encode("ye"), 2], is_lossy=True).faults[0]
    assert "tokens differ" in compare("yes", is_lossy=True, prompt_length=2).faults[0]
