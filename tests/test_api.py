"""The Python API against the oracle, and its example."""

import json
import operator
import runpy
import sys
from pathlib import Path

import datasets
import PIL.Image
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import ftkit
from ftkit.api.overrides import as_words
from ftkit.config.compose import compose
from ftkit.data.stored_rows import store_rows
from tests.cli.test_run import TORCHRUN, start
from tests.data.tiny import VOCABULARY, byte_tokenizer
from tests.support import oracle
from tests.support.cases import BATCH_SIZE, SETTINGS, assert_same, write_rows
from tests.support.zoo import tiny_model

KEYS = [word for word in SETTINGS if word.startswith(("device", "model.", "optimizer."))] + ["train.self_check=off"]


def own_loop(overrides, rows, folder):
    with ftkit.lora_model(*KEYS, *overrides) as model:
        torch.manual_seed(7)
        steps = [model.step(rows[first : first + BATCH_SIZE]) for first in range(0, len(rows), BATCH_SIZE)]
        assert torch.initial_seed() == 7
        model.save_adapter(folder)
        with pytest.raises(ftkit.UserError, match="is not empty"):
            model.save_adapter(folder)
        for bad, message in (
            (rows[dist.get_rank() :][:2], "different rows"),
            ([{"input_ids": [5, 97], "labels": [5, 5]}], "outside the model's vocabulary"),
            ([{"input_ids": [5] * 41, "labels": [5] * 41}], "has 41 tokens"),
            ([{"input_ids": [5, 6]}], "needs input_ids and labels"),
            ([rows[0] | {"weight": 0}], "has the weight 0"),
            ([rows[0] | {"label": False}], "has the label False"),
            (rows * 2, "train.global_batch_size"),
        ):
            with pytest.raises(ftkit.UserError, match=message):
                model.step(bad)
        ids, labels = rows[0]["input_ids"], rows[0]["labels"]
        masked = {"input_ids": [*ids, 0], "labels": [*ids, 0], "attention_mask": [1] * len(ids) + [0]}
        masked["completion_mask"] = [label != -100 for label in labels] + [True]
        assert model.loss([masked]) == model.loss(rows[:1])
        return steps, model.loss(rows)


def test_a_loop_of_ones_own_follows_the_oracle(cases, tmp_path):
    overrides = [f"lora.init_from={cases.adapter('llama')}", "parallel.tp=2", "dataset.max_seq_len=40"]
    steps, loss = cases.ranks.run(2, own_loop, overrides, cases.rows, tmp_path)[0]
    adapter = load_file(tmp_path / "adapter_model.safetensors")
    ours = oracle.Outcome([step.loss for step in steps], [step.grad_norm for step in steps], adapter)
    assert_same(ours, cases.expected("llama"))
    assert loss == pytest.approx(oracle.mean_loss(oracle.load_adapted(cases.model("llama"), tmp_path), cases.rows))


@pytest.mark.parametrize(
    "word", ["dataset.path=chats.jsonl", "lr_scheduler.name=linear", "recipe=lora_dpo_distributed"]
)
def test_a_key_without_effect_is_refused(word):
    with pytest.raises(ftkit.UserError, match="has no effect in a loop of your own"), ftkit.lora_model(word):
        pass


def run_example(*arguments):
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "own_loop.py"))["main"](*arguments)


def test_the_example_learns_its_answers(cases, tmp_path):
    tiny_model("llama", vocab_size=VOCABULARY).save_pretrained(base := tmp_path / "model")
    (tokenizer := byte_tokenizer()).save_pretrained(base)
    cases.ranks.run(2, run_example, str(tmp_path / "adapter"), f"model.path={base}", "device=cpu")
    prompt = tokenizer.encode("<|im_start|>user\nWhat does Wick eat?<|im_end|>\n<|im_start|>assistant\n")
    answer = tokenizer.encode("Only lamp oil.")
    rows = [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}]
    trained = oracle.load_adapted(base, tmp_path / "adapter")
    assert oracle.mean_loss(trained, rows) < oracle.mean_loss(oracle.load_base(base), rows) - 0.3


def test_a_refusal_leaves_no_process_group_behind(cases):
    words = (f"model.path={cases.model('llama')}", "device=cpu", "parallel.tp=2")
    with pytest.raises(ftkit.UserError, match="the run has 1 rank"), ftkit.lora_model(*words):
        pass
    assert not dist.is_initialized()


CHATS = [
    {"messages": [{"role": "user", "content": f"What is {n} + 1?"}, {"role": "assistant", "content": str(n + 1)}]}
    for n in range(6)
]


@pytest.fixture
def words(tmp_path):
    tiny_model("llama", vocab_size=VOCABULARY, max_position_embeddings=512).save_pretrained(base := tmp_path / "model")
    byte_tokenizer().save_pretrained(base)
    return [f"model.path={base}", "device=cpu", "train.self_check=off", "dataset.system_prompt=Count."]


def test_finetune_and_a_loop_on_chats_agree_with_a_run_on_a_file(words, tmp_path):
    keys = {"train": {"global_batch_size": 2}, "dataset.shuffle": False, "lr_scheduler.name": "constant"}
    files = [f"dataset.path={write_rows(tmp_path / 'a.jsonl', CHATS[:4])}"]
    files += [f"dataset.val_path={write_rows(tmp_path / 'b.jsonl', CHATS[4:])}"]
    table = datasets.Dataset.from_list(CHATS)
    results = [
        ftkit.finetune(*words, keys, *files, {"output_dir": tmp_path / "file"}),
        ftkit.finetune(*words, keys, f"output_dir={tmp_path}/rows", data=CHATS[:4], validation=table.select([4, 5])),
    ]
    first, second = ([line.get("loss", line.get("eval_loss")) for line in each.metrics] for each in results)
    assert first == second and len(set(first)) > 2 and results[1].folder == tmp_path / "rows"
    with pytest.raises(ftkit.UserError, match="Leave one out"):
        ftkit.finetune(*words, *files, data=CHATS)

    earlier = ftkit.lora_model(*words)
    model = ftkit.lora_model(words, {"dataset.max_seq_len": 200})  # as when a notebook's cell is run again
    earlier.close()
    losses = [model.step(table[:2]).loss, model.step(CHATS[2:4]).loss, model.loss(table.select([4, 5]))]
    assert losses == pytest.approx(first[-3:], rel=1e-5) and model.loss(table[0]) == model.loss(CHATS[:1])
    for bad, message in (
        ("text", "must be a list of rows"),
        ([CHATS[0]["messages"]], "must be a dict"),
        (datasets.DatasetDict(train=table), "has the splits train"),
        ([{"colour": "red"}], "has the columns: colour"),
        ([{"prompt": "a", "completion": ""}], "would be left out"),
        ([{"text": "a" * 300}], "Cut it"),
        ([{"input_ids": ["a"], "labels": [[1], [1, 2]]}], "whole numbers"),
        ([], "no rows"),
    ):
        with pytest.raises(ftkit.UserError, match=message):
            model.step(bad)
    with pytest.raises(ftkit.UserError, match="lr cannot be"):
        model.step(CHATS[:1], lr="fast")
    with pytest.raises(ftkit.UserError, match="Cannot write"):
        model.save_adapter(tmp_path / "a.jsonl" / "adapter")
    model.close()
    model.close()
    assert not dist.is_initialized()
    with pytest.raises(ftkit.UserError, match="is closed"):
        model.step(CHATS)


def test_a_warm_up_ratio_is_rounded_up_as_in_transformers(words, tmp_path):
    keys = {"train.max_steps": 4, "lr_scheduler": {"name": "constant", "warmup_ratio": 0.3}, "optimizer.lr": 1e-3}
    result = ftkit.finetune(*words, keys, {"output_dir": tmp_path / "out"}, data=CHATS)
    assert [line["lr"] for line in result.metrics] == [0, 5e-4, 1e-3, 1e-3]


def test_a_dict_of_overrides_keeps_its_values():
    values = {
        "dataset.system_prompt": 'It\'s "null", [really]\\\n',
        "lora.rank_pattern": {r"layers\.[01]\.mlp.*": 4, "q_proj": 2},
        "lora.target_modules": ("q_proj", "a b"),
        "optimizer.max_grad_norm": None,
        "optimizer.lr": 1e-5,
    }
    config = compose(as_words([values, {"model": "qwen3_8b", "dataset": {"mix": [{"path": "007"}]}}])).config
    assert {name: operator.attrgetter(name)(config) for name in values} == values
    assert (config.model.path, config.dataset.mix[0].path) == ("Qwen/Qwen3-8B", "007")


def test_images_and_class_labels_in_memory_reach_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (picture := PIL.Image.new("RGB", (3, 2), "red")).save("red.png")
    stored = store_rows([{"image": picture, "text": "red.png"}, {"images": ["red.png"]}], "data", None)
    first, second = map(json.loads, stored.file.read_text().splitlines())
    assert PIL.Image.open(stored.file.parent / first["image"]).convert("RGB").tobytes() == picture.tobytes()
    assert (first["text"], second["images"]) == ("red.png", [str(tmp_path / "red.png")])
    labels = datasets.Dataset.from_dict({"label": [1]}, datasets.Features(label=datasets.ClassLabel(names=["a", "b"])))
    assert datasets.Dataset.from_parquet(str(store_rows(labels, "data", None).file)).features == labels.features


PROGRAM = """
import os, signal, sys, time, ftkit
from tests.test_api import CHATS
scene, folder, *words = sys.argv[1:]
if scene == "interrupt":
    class Slow(ftkit.NextTokenLoss):
        steps = 0
        def close_step(self, means):
            Slow.steps += 1
        def loss(self, outputs, batch):
            if Slow.steps == 1:
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(8)  # a step that outlasts the monitor's patience
            return super().loss(outputs, batch)
    ftkit.Slow = Slow
    open(f"{folder}/slow.py", "w").write("import ftkit\\nrecipe = ftkit.Recipe(objective=ftkit.Slow)")
    try:
        ftkit.finetune(*words, f"recipe={folder}/slow.py", f"output_dir={folder}/out", "train.epochs=9", data=CHATS)
    except KeyboardInterrupt as stop:
        print("still alive:", stop)
else:
    model = ftkit.lora_model(*words)
    if scene == "crash" and model.rank == 1:
        raise ZeroDivisionError("on one rank")
    print("loss", model.step(CHATS).loss)
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("scene", "ranks", "succeeds", "said"),
    [
        ("interrupt", 1, True, "still alive: Stopped by SIGINT. Step 1"),
        ("open", 2, True, "loss"),
        ("crash", 2, False, "on one rank"),
    ],
)
def test_how_a_program_ends(words, tmp_path, scene, ranks, succeeds, said):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    launcher = [*TORCHRUN, f"--nproc_per_node={ranks}"] if ranks > 1 else [sys.executable]
    done = start(*launcher, program, scene, tmp_path, *words, PYTHONPATH=str(Path(__file__).parents[1]))
    assert (done.returncode == 0) == succeeds and said in done.stdout + done.stderr, done.stderr
    assert not succeeds or "Traceback" not in done.stderr
