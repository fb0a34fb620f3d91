"""Reward models against transformers' own classification models and PEFT."""

import dataclasses
import functools
import json
import math
import shutil

import pytest
import torch
import transformers

import ftkit
from ftkit.cli import eval as eval_command
from ftkit.config.compose import compose
from ftkit.dry_run.job import describe_job, planned_world
from ftkit.errors import UserError
from tests.data.tiny import byte_tokenizer, trl_template
from tests.support import heads, oracle
from tests.support.cases import BATCH_SIZE, STEPS, assert_same, write_rows
from tests.support.preferences import PAIRS
from tests.support.resuming import SCHEDULE, assert_identical, auto, died_after

full = pytest.mark.full


@functools.cache
def start(cases, family):
    base = heads.write_base(cases.fresh_path(), family)
    return base, heads.write_random_adapter(base, cases.fresh_path(), outputs=1)


def train(cases, size, *overrides, family="llama", rows=PAIRS):
    base, adapter = start(cases, family)
    keys = ("recipe=lora_reward_distributed", f"model.path={base}", f"lora.init_from={adapter}")
    return cases.train("llama", size, *keys, *overrides, rows=rows)


@pytest.mark.parametrize(
    ("family", "size", "center_weight", "overrides"),
    [
        ("llama", 2, 0.1, ["train.micro_batch_tokens=70", "train.self_check=error"]),
        pytest.param("llama", 4, 0, ["parallel.tp=2", "parallel.cp=2"], marks=full),
        pytest.param("mixtral", 2, 0, ["parallel.ep=2"], marks=full),
        pytest.param("bloom", 3, 0, ["parallel.keep_gathered=false"], marks=full),
    ],
)
def test_it_follows_the_oracle_and_computes_a_prompt_once(cases, family, size, center_weight, overrides):
    result = train(cases, size, f"reward.center_weight={center_weight}", *overrides, family=family)
    assert_same(result.outcome, heads.train(*start(cases, family), 1, PAIRS, STEPS, BATCH_SIZE, center_weight))
    for line in result.lines if family != "bloom" else ():
        assert line["computed_tokens"] <= line["tokens"] - (line["tokens"] - line["supervised_tokens"]) // 2 + 8


def test_eval_and_the_python_class_give_pefts_rewards(cases, capsys, tmp_path):
    base, system = start(cases, "llama")[0], [{"role": "system", "content": "Judge."}]
    oracle.write_random_adapter(base, supervised := cases.fresh_path())  # it has no head, so it gets a new one
    run = train(cases, 1, f"lora.init_from={supervised}", "dataset.system_prompt=Judge.")
    assert run.column("loss")[0] == pytest.approx(math.log(2))
    model, tokenizer = (
        heads.load_adapted(base, run.folder / "adapter", 1),
        transformers.AutoTokenizer.from_pretrained(base),
    )
    with torch.no_grad():
        rewards = heads.pair_rewards(model, tokenizer, [pair | {"prompt": system + pair["prompt"]} for pair in PAIRS])
        silence = heads.reward(model, tokenizer, [*system, *PAIRS[0]["prompt"], {"role": "assistant", "content": ""}])

    capsys.readouterr()
    data = write_rows(tmp_path / "pairs.jsonl", PAIRS)
    eval_command.main([str(run.folder), f"dataset.path={data}", "device=cpu", "train.self_check=off", "--json"])
    figures = json.loads(capsys.readouterr().out)
    assert figures["accuracy"] == pytest.approx((rewards[:, 0] > rewards[:, 1]).float().mean().item())
    assert figures["reward_margin"] == pytest.approx((rewards[:, 0] - rewards[:, 1]).mean().item(), abs=1e-5)
    assert figures["accuracy_low"] < figures["accuracy"] <= figures["accuracy_high"]

    judge = ftkit.RewardModel(run.folder, device="cpu")
    prompts, answers = [pair["prompt"] for pair in PAIRS], [pair["chosen"] for pair in PAIRS]
    assert judge(prompts, answers) == pytest.approx(rewards[:, 0].tolist(), abs=1e-5)
    texts = [[messages[0]["content"] for messages in each] for each in (prompts, answers)]
    assert judge(*texts) == pytest.approx(rewards[:, 0].tolist(), abs=1e-5)
    assert judge(texts[0][:1], [""]) == pytest.approx([silence.item()], abs=1e-5)
    with pytest.raises(UserError, match="is no reward model"):
        ftkit.RewardModel(supervised)


@full
@pytest.mark.parametrize(("family", "overrides"), [("modernbert", []), ("llama", ["model.quantization=nf4"])])
def test_the_python_class_reads_bare_texts_and_rounds_the_base_as_training_did(cases, family, overrides):
    rows = [{name: messages[0]["content"] for name, messages in pair.items()} for pair in PAIRS]
    validation = f"dataset.val_path={write_rows(cases.fresh_path('.jsonl'), rows)}"
    run = train(cases, 1, validation, *overrides, family=family, rows=rows)
    rewards = ftkit.RewardModel(run.folder, "cpu")([row["prompt"] for row in rows], [row["chosen"] for row in rows])
    assert sum(rewards) / len(rows) == pytest.approx(run.column("eval_reward_chosen")[-1], abs=1e-4)


def test_grpo_is_rewarded_by_a_reward_model(cases):
    base, judge = start(cases, "llama")
    keys = ("recipe=lora_grpo_distributed", f"model.path={base}", "lora.init_from=null", f"grpo.rewards=[{judge}]")
    sampling = ("grpo.samples=2", "grpo.max_new_tokens=4", "grpo.log_rollouts=true", "train.max_steps=1")
    run = cases.train("llama", 2, *keys, *sampling, rows=[{"prompt": pair["prompt"]} for pair in PAIRS])
    model, tokenizer = heads.load_adapted(base, judge, 1), transformers.AutoTokenizer.from_pretrained(base)
    rollouts = list(map(json.loads, (run.folder / "rollouts.jsonl").read_text().splitlines()))
    assert len(rollouts) == 2 * BATCH_SIZE and run.column("reward/reward_model") == run.column("reward")
    for rollout in rollouts:
        answer = {"role": "assistant", "content": tokenizer.decode(rollout["completion_ids"], skip_special_tokens=True)}
        expected = heads.reward(model, tokenizer, [*PAIRS[rollout["row"]]["prompt"], answer])
        assert rollout["reward"] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize(("fast_bfloat16", "element"), [(True, 2), (False, 4)])
def test_the_plan_of_grpo_counts_a_reward_model(cases, tmp_path, fast_bfloat16, element):
    base, judge = start(cases, "llama")
    shutil.copytree(judge, tmp_path, dirs_exist_ok=True)
    (tmp_path / "ftkit.yaml").write_text("dataset: {}\ntrained_on: {sets: [], dtype: bfloat16}")
    keys = ("recipe=lora_grpo_distributed", f"model.path={base}", "lora.init_from=null", "train.global_batch_size=1")
    keys += ("grpo.samples=2", "grpo.max_new_tokens=1", "dataset.max_seq_len=2")
    words = cases.overrides("llama", *keys, rows=[{"input_ids": [5]}])
    world = dataclasses.replace(planned_world("cuda", 1, 80), fast_bfloat16=fast_bfloat16)
    (file := tmp_path / "rewards.py").write_text("def nothing(): ...")
    plans = [
        describe_job(compose([*words, f"grpo.rewards=[{reward}]"]).config, world).plans()[0]
        for reward in (tmp_path, f"{file}:nothing")
    ]
    weights = element * heads.load_base(base, 1).num_parameters()
    assert weights < plans[0].memory - plans[1].memory < 1.5 * weights
    assert plans[0].generation.peak_bytes - plans[1].generation.peak_bytes == plans[0].memory - plans[1].memory


@pytest.mark.parametrize(
    ("template", "answer"), [("deepseek_r1_distill", "<think>a</think>b"), ("qwen3", "<think>a<think>b</think>c")]
)
def test_a_sampled_answer_that_the_template_would_lose_part_of_is_read_whole(cases, tmp_path, template, answer):
    shutil.copytree(start(cases, "llama")[1], tmp_path, dirs_exist_ok=True)
    byte_tokenizer(trl_template(template)).save_pretrained(tmp_path)
    judge = ftkit.RewardModel(tmp_path, "cpu")
    usual, odd = (judge.tokenizer.decode(judge.encode("Why?", each)) for each in ("Because", answer))
    assert odd == usual.replace("Because", answer)


@full
def test_it_resumes_exactly(cases):
    options = (*SCHEDULE, "checkpoint.every_steps=2", "lora.init_from=null")
    whole = train(cases, 2, *options)
    assert_identical(train(cases, 2, *options, *auto(died_after(cases, whole, 2))), whole)
