"""Sample generations are PEFT's greedy answers on every layout, and change nothing."""

import functools
import json

import pytest
import torch

from ftkit.train.tracking.lines import SAMPLES_FILE, read_samples
from tests.data.tiny import VOCABULARY, assistant, byte_tokenizer, chat, user
from tests.support import oracle
from tests.support.cases import assert_same, make_row, run_ftkit, write_rows
from tests.support.compiled import train_compiled
from tests.support.pictures import PictureCases
from tests.support.resuming import auto, checkpoint, died_after
from tests.support.zoo import tiny_model

full = pytest.mark.full
SAMPLES = ("samples.count=4", "samples.max_new_tokens=10")
ASKED = "<|im_start|>user\nHi?<|im_end|>\n<|im_start|>assistant\n"


@torch.no_grad()
def greedy(model, prompt, most, stops=(2,)):
    ids = list(prompt)
    while len(ids) < len(prompt) + most and not (len(ids) > len(prompt) and ids[-1] in stops):
        ids.append(int(model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def numbers(text):
    return [int(word) for word in text.split()]


def assert_answers(cases, family, result, step=3):
    model = oracle.load_adapted(cases.model(family), result.folder / "adapter").eval()
    samples = [line for line in read_samples(result.folder) if line["step"] == step]
    assert len(samples) == 4
    for line in samples:
        assert numbers(line["answer"]) == greedy(model, numbers(line["prompt"]), 10)


@pytest.mark.parametrize(
    ("family", "size", "overrides"),
    [
        ("gemma2", 1, ["train.micro_batch_tokens=20"]),
        pytest.param("llama4", 2, ["parallel.tp=2"], marks=full),
        pytest.param("gpt_oss", 2, ["parallel.cp=2"], marks=full),
        pytest.param("gpt2", 2, [], marks=full),
        pytest.param("mixtral", 2, ["parallel.ep=2", "train.activation_checkpointing=true"], marks=full),
        pytest.param("llama_tied", 2, ["parallel.cpu_offload=true", "model.attention=sdpa"], marks=full),
        pytest.param("llama4", 4, ["parallel.tp=2", "parallel.cp=2"], marks=full),
        pytest.param("granitemoe", 4, ["parallel.tp=2", "parallel.dp_replicate=2"], marks=full),
        pytest.param("mamba", 1, [], marks=full),
    ],
)
def test_answers_are_pefts_and_the_result_is_the_oracles(cases, family, size, overrides):
    result = cases.check(family, size, *SAMPLES, "eval.every_steps=2", *overrides)
    assert [line["step"] for line in read_samples(result.folder)] == [2] * 4 + [3] * 4
    assert_answers(cases, family, result)


@full
@pytest.mark.parametrize("mode", ["true", "reduce-overhead"])
def test_no_graph_is_compiled_for_them(cases, mode):
    result, _ = train_compiled(cases, "llama", 1, f"train.compile={mode}", *SAMPLES, "eval.every_steps=1")
    assert_same(result.outcome, cases.expected("llama"))
    assert_answers(cases, "llama", result)


def test_prompts_come_from_the_validation_set_and_stay_inside_the_models_positions(cases, tmp_path):
    answered, text, longest = make_row(9, 4, "a"), make_row(10, 10, "b"), make_row(256, 2, "c")
    answered["labels"][7] = -100  # a second turn follows
    held = write_rows(tmp_path / "held.jsonl", [answered, answered, text, longest])
    first, second, third = read_samples(cases.train("llama", 1, *SAMPLES, f"dataset.val_path={held}").folder)
    assert numbers(first["prompt"]) == answered["input_ids"][:5] and first["origin"].endswith("held.jsonl:1")
    assert numbers(first["expected"]) == answered["input_ids"][5:7]
    assert numbers(second["prompt"]) == text["input_ids"][:5]
    assert 1 <= len(numbers(third["answer"])) <= 2


def chat_sample(cases, tmp_path, row, size, *overrides):
    tiny_model("llama", vocab_size=VOCABULARY).save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    data = write_rows(tmp_path / "chats.jsonl", [row])
    words = [f"model.path={tmp_path / 'model'}", f"dataset.path={data}", f"output_dir={tmp_path / 'run'}", *SAMPLES]
    cases.ranks.run(size, run_ftkit, [*words, "train.self_check=off", "device=cpu", *overrides])
    (line,) = read_samples(tmp_path / "run")
    return line


@full
def test_a_chat_is_answered_in_text_with_the_added_tokens(cases, tmp_path):
    words = ("train.max_steps=30", "optimizer.lr=2e-2", "dataset.added_tokens=['<new>']", "parallel.tp=2")
    line = chat_sample(cases, tmp_path, chat("Hi?", "<new>é"), 2, *words)
    assert line["prompt"] == ASKED and line["answer"] == line["expected"] == "<new>é<|im_end|>"


@full
def test_a_resume_leaves_the_samples_of_an_unbroken_run(cases):
    words = (*SAMPLES, "eval.every_steps=1", "checkpoint.every_steps=1", "checkpoint.keep_last=null")
    unbroken = cases.train("llama", 1, *words)
    expected = (unbroken.folder / SAMPLES_FILE).read_text()
    cut = died_after(cases, unbroken, 2)
    (cut.folder / SAMPLES_FILE).write_text(expected[: expected.index(json.dumps({"step": 2})[:-1]) + 20])
    for resume in (auto(died_after(cases, unbroken, 1)), auto(cut), [f"resume={checkpoint(unbroken, 1)}"]):
        assert (cases.train("llama", 1, *words, *resume).folder / SAMPLES_FILE).read_text() == expected
    assert not (cases.train("llama", 1).folder / SAMPLES_FILE).exists()


def test_a_preference_pair_is_asked_its_prompt(cases, tmp_path):
    pair = {"prompt": [user("Hi?")], "chosen": [assistant("yes")], "rejected": [assistant("no")]}
    line = chat_sample(cases, tmp_path, pair, 1, "recipe=lora_dpo_distributed", "train.max_steps=1")
    assert line["prompt"] == ASKED and line["expected"] == "yes<|im_end|>" and line["answer"]


def test_a_masked_language_model_gives_none(cases):
    result = cases.train("roberta", 1, "recipe=lora_mlm_distributed", *SAMPLES)
    assert len(result.column("loss")) == 3 and not (result.folder / SAMPLES_FILE).exists()


@full
def test_dora_and_a_head_that_is_trained_whole_answer_as_in_peft(cases):
    variant = ("lora.init_from=null", "lora.use_dora=true", "lora.modules_to_save=[lm_head]", "parallel.tp=2")
    assert_answers(cases, "llama", cases.train("llama", 2, *SAMPLES, *variant))


@full
def test_the_model_sees_a_prompts_images(cases):
    pictures = PictureCases(cases)
    result = pictures.train("idefics3", ("lora", "lora"), 2, *SAMPLES, "parallel.tp=2")
    model = oracle.load_adapted(pictures.model("idefics3"), result.folder / "adapter").eval()
    tokenizer, rows = pictures.processor("idefics3").tokenizer, pictures.inputs("idefics3")
    lines = read_samples(result.folder)
    for line, row in zip(lines, (rows[index] for index in (0, 1, 3, 4)), strict=True):
        prompt = row["input_ids"][: row["labels"].count(-100)]
        pixels = {name: value for name, value in row["inputs"].items() if name.startswith("pixel")}
        assert line["answer"] == tokenizer.decode(greedy(functools.partial(model, **pixels), prompt, 10, stops=()))
    assert [line["prompt"].count("[image ") for line in lines] == [1, 1, 2, 0]
    assert lines[0]["prompt"] != lines[1]["prompt"] and lines[0]["answer"] != lines[1]["answer"]
