"""The Python API against the oracle, and its example."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import ftkit
from tests.data.tiny import VOCABULARY, byte_tokenizer
from tests.support import oracle
from tests.support.cases import BATCH_SIZE, SETTINGS, assert_same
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
            (rows * 2, "train.global_batch_size"),
        ):
            with pytest.raises(ftkit.UserError, match=message):
                model.step(bad)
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
