"""GRPO against transformers and PEFT, on the samples that the run logged."""

import dataclasses
import functools
import json
import pickle
import re
import textwrap
from types import SimpleNamespace

import peft
import pytest
import torch

from ftkit.cli import plan, report
from ftkit.config.compose import compose
from ftkit.data.user_function import UserFunction
from ftkit.dry_run.job import describe_job, planned_world
from ftkit.dry_run.lengths import Assumed
from ftkit.errors import UserError
from ftkit.objectives.rollouts import load_rewards
from tests.data.tiny import VOCABULARY, byte_tokenizer
from tests.support import oracle
from tests.support.cases import Result, assert_same, make_row, run_ftkit
from tests.support.processes import Nodes, wait_until
from tests.support.resuming import assert_identical, auto, died_after
from tests.support.zoo import tiny_model

full = pytest.mark.full
SAMPLES, LONGEST = 3, 6
ROWS = [{"input_ids": make_row(5 + row, 0, row, (7, 8, 9))["input_ids"], "level": row} for row in range(7)]
REWARDS = """
    import json, pathlib

    def odd(completion_ids, level, **_):
        # Every third group has equal rewards, and some answers have none.
        pairs = zip(completion_ids, level)
        return [1 if own % 3 == 0 else None if ids[0] % 5 == 0 else sum(ids) % 7 for ids, own in pairs]

    def short(completion_ids, level, **_):
        return [None if own % 3 == 0 or ids[0] % 5 == 0 else -len(ids) for ids, own in zip(completion_ids, level)]

    def sparse(completion_ids, **columns):
        return [sum(ids) % 7 + (own or 0) for ids, own in zip(completion_ids, columns["bonus"])]

    def same(completions, **_):
        return [0.1] * len(completions)

    def raises(level, **_):
        return [1 / (each - 2) for each in level]

    def infinite(level, **_):
        return [float("inf") if each == 2 else 0 for each in level]

    def seen(prompts, completions, references, trainer_state, log_metric, **columns):
        found = [prompts, completions, references, columns["target"], trainer_state.global_step]
        pathlib.Path(__file__).with_suffix(".json").write_text(json.dumps(found))
        log_metric("own", 2)
        return [len(str(each)) for each in completions]
"""
ENDS = list(range(10, 25))  # so that the random model stops now and then


@pytest.fixture(scope="module")
def grpo(cases):
    (file := cases.fresh_path(".py")).write_text(textwrap.dedent(REWARDS))

    @functools.cache
    def base(family):
        oracle.load_base(cases.model(family)).save_pretrained(folder := cases.fresh_path())
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ENDS}))
        return folder

    def words(family, *overrides, rewards=("odd", "short"), rows=ROWS):
        named = ",".join(f"{file}:{name}" for name in rewards)
        keys = [f"grpo.samples={SAMPLES}", f"grpo.max_new_tokens={LONGEST}", "grpo.log_rollouts=true"]
        keys += ["recipe=lora_grpo_distributed", f"grpo.rewards=[{named}]", f"model.path={base(family)}"]
        return cases.overrides(family, *keys, "train.global_batch_size=4", *overrides, rows=rows)

    def train(family, size, *overrides, **options):
        folder = cases.fresh_path()
        cases.ranks.run(size, run_ftkit, words(family, *overrides, f"output_dir={folder}", **options))
        return Result(folder)

    return SimpleNamespace(file=file, words=words, train=train, once=functools.cache(train))


def rollouts_of(result):
    return [json.loads(line) for line in (result.folder / "rollouts.jsonl").read_text().splitlines()]


def log_probs_of(model, line, temperature):
    ids, start = line["prompt_ids"] + line["completion_ids"], len(line["prompt_ids"])
    logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, start - 1 : -1].float() / temperature
    return logits.log_softmax(-1)[range(len(ids) - start), ids[start:]]


def expected(
    cases, family, lines, temperature=1, beta=0, updates=1, scaled=True, clip=(0.8, 1.2), by_sequence=False, mask=False
):
    """TRL's formulas, on every sample. Like the run, it reports each step's last update."""
    start = (cases.model(family), cases.adapter(family))
    model, reference = oracle.load_adapted(*start, is_trainable=True), oracle.load_adapted(*start)
    parameters = [each for each in model.parameters() if each.requires_grad]
    stepper, outcome = torch.optim.AdamW(parameters, lr=1e-2, eps=1e-4, weight_decay=0.1), oracle.Outcome([], [], {})
    for step in sorted({line["step"] for line in lines}):
        own = [line for line in lines if line["step"] == step]
        rewards = (
            torch.tensor([torch.nan if line["reward"] is None else line["reward"] for line in own])
            .double()
            .view(-1, SAMPLES)
        )
        centred = rewards - rewards.nanmean(1, keepdim=True)
        deviation = (centred.square().nansum(1, keepdim=True) / (rewards.isfinite().sum(1, keepdim=True) - 1)).sqrt()
        advantages = (centred / (deviation + 1e-4) if scaled else centred).nan_to_num().flatten().float()
        kept = [
            (line, each)
            for line, each in zip(own, advantages, strict=True)
            if not mask or line["completion_ids"][-1] in ENDS
        ]
        with torch.no_grad():
            before = [[log_probs_of(each, line, temperature) for each in (model, reference)] for line, _ in kept]
        for _ in range(updates):
            terms = []
            for (line, advantage), (old, first) in zip(kept, before, strict=True):
                now = log_probs_of(model, line, temperature)
                ratio = ((now - old).mean().expand_as(now) if by_sequence else now - old).exp()
                gain = torch.minimum(ratio * advantage, ratio.clamp(*clip) * advantage)
                terms.append(beta * ((first - now).exp() - (first - now) - 1) * (now - old).exp() - gain)
            (loss := torch.cat(terms).mean()).backward()
            norm = torch.nn.utils.clip_grad_norm_(parameters, 0.5)
            stepper.step()
            stepper.zero_grad()
        outcome.losses.append(loss.item())
        outcome.grad_norms.append(norm.item())
    outcome.adapter = peft.get_peft_model_state_dict(model)
    return outcome


def assert_follows(ours, theirs, tolerance=1e-4):
    """A step's loss may be exactly 0, which has no relative error."""
    assert ours.losses == pytest.approx(theirs.losses, abs=tolerance / 10)
    assert_same(dataclasses.replace(ours, losses=theirs.losses), theirs, tolerance)


def test_the_defaults_follow_the_oracle_and_skip_answers_without_a_gradient(cases, grpo):
    result = grpo.once("llama", 1)
    lines = rollouts_of(result)
    assert_follows(result.outcome, expected(cases, "llama", lines))
    assert [line["row"] for line in lines[:12]] == [row for row in range(4) for _ in range(SAMPLES)]
    assert {line["finished"] for line in lines} == {True, False} and None in [line["reward"] for line in lines]
    assert all(line["finished"] == (line["completion_ids"][-1] in ENDS) for line in lines)
    for line in (each for each in lines if each["row"] % 3 and each["reward"] is not None):
        assert line["reward"] == sum(line["completion_ids"]) % 7 - len(line["completion_ids"])
    first, logged = lines[:12], result.lines[0]
    assert logged["completion_tokens"] == sum(len(line["completion_ids"]) for line in first)
    assert logged["supervised_tokens"] == sum(len(line["completion_ids"]) for line in first if line["advantage"])
    assert logged["cut_off"] == sum(not line["finished"] for line in first) / 12
    assert logged["sampler_gap"] < 1e-5 and logged["entropy"] > 1 and logged["equal_groups"] >= 0.5
    assert {"reward/odd", "reward/short", "reward_std", "completion_length"} <= logged.keys()


@pytest.mark.parametrize(
    ("family", "keys", "options"),
    [
        (
            "gemma2",
            ["temperature=0.6", "beta=0.5", "mask_cut_off=true"],
            {"temperature": 0.6, "beta": 0.5, "mask": True},
        ),
        (
            "llama",
            ["updates=3", "clip_high=0.28", "scale_advantages=false", "beta=0.1"],
            {"updates": 3, "clip": (0.8, 1.28), "scaled": False, "beta": 0.1},
        ),
        (
            "llama",
            ["updates=2", "ratio=sequence", "clip=0.1", "beta=0.5", "reward_weights=[2,-0.5]"],
            {"updates": 2, "by_sequence": True, "beta": 0.5, "clip": (0.9, 1.1)},
        ),
        pytest.param("bloom", ["temperature=1.5", "beta=0.5"], {"temperature": 1.5, "beta": 0.5}, marks=full),
    ],
    ids=["temperature", "updates", "sequence", "plain"],
)
def test_each_option_follows_the_oracle(cases, grpo, family, keys, options):
    result = grpo.train(family, 1, *(f"grpo.{key}" for key in keys), "train.micro_batch_tokens=30")
    assert_follows(result.outcome, expected(cases, family, rollouts_of(result), **options), tolerance=1e-3)
    assert max(result.column("sampler_gap")) < 1e-5 and ("updates" not in options or max(result.column("clipped")) > 0)
    odd, short = (2, -0.5) if "reward_weights=[2,-0.5]" in keys else (1, 1)
    for line in (each for each in rollouts_of(result) if each["row"] % 3 and each["reward"] is not None):
        assert line["reward"] == odd * (sum(line["completion_ids"]) % 7) - short * len(line["completion_ids"])


@pytest.mark.parametrize(
    ("family", "size", "layout"),
    [
        ("llama", 2, ["parallel.keep_gathered=false"]),
        ("llama", 2, ["parallel.tp=2"]),
        pytest.param("llama", 2, ["parallel.cp=2"], marks=full),
        pytest.param("llama", 2, ["train.compile=true"], marks=full),
        pytest.param("llama", 4, ["parallel.tp=2", "parallel.cpu_offload=true"], marks=full),
        pytest.param("mixtral", 2, ["parallel.ep=2"], marks=full),
        pytest.param("qwen3_5", 2, [], marks=full),
    ],
    ids=str,
)
def test_every_layout_gives_the_same_samples_and_adapter(cases, grpo, family, size, layout):
    keys = ("grpo.beta=0.2", "grpo.temperature=0.8")
    alone, result = grpo.once(family, 1, *keys), grpo.train(family, size, *keys, *layout)
    assert rollouts_of(result) == rollouts_of(alone)
    assert_follows(
        result.outcome, expected(cases, family, rollouts_of(alone), beta=0.2, temperature=0.8), tolerance=1e-3
    )


@full
def test_it_trains_on_four_bit_weights(grpo):
    alone, two = (grpo.train("llama", size, "model.quantization=nf4") for size in (1, 2))
    assert rollouts_of(alone) == rollouts_of(two) and max(alone.column("sampler_gap")) < 1e-5
    assert_follows(two.outcome, alone.outcome)


def test_a_step_of_equal_rewards_has_no_gradient(cases, grpo):
    result = grpo.train("llama", 1, rewards=["same"])
    assert result.column("grad_norm") == [0, 0, 0] and result.column("supervised_tokens") == [1, 1, 1]
    assert (
        result.outcome.adapter.keys()
        == (theirs := expected(cases, "llama", rollouts_of(result), scaled=False).adapter).keys()
    )
    assert all(torch.allclose(tensor, theirs[name], atol=1e-6) for name, tensor in result.outcome.adapter.items())


def test_a_step_whose_answers_are_all_cut_off_and_masked_has_no_loss(cases, grpo):
    keys = (
        f"model.path={cases.model('llama')}",
        "grpo.mask_cut_off=true",
        "grpo.max_new_tokens=1",
        "train.max_steps=1",
    )
    result = grpo.train("llama", 1, *keys, rows=ROWS[1:3])
    assert result.column("cut_off") == [1] and rollouts_of(result)[0]["advantage"]
    assert result.column("loss") == result.column("grad_norm") == [0]


def test_a_file_of_rewards_runs_once_in_a_run_and_its_functions_can_go_to_a_process_pool(tmp_path):
    text = "print(file=open(__file__ + '.runs', 'a'))\ndef one(): ...\ndef two(): ...\n"
    (file := tmp_path / "rewards.py").write_text(text)
    words = ["recipe=lora_grpo_distributed", f"grpo.rewards=[{file}:one,{file}:two]"]
    for runs in (1, 2):
        config = compose(words).config.grpo
        scorers = [*load_rewards(config), *load_rewards(config)]
        assert (tmp_path / "rewards.py.runs").read_text() == "\n" * runs
    UserFunction(f"{file}:one", "eval.metrics")
    for function in (each._function.function for each in scorers):
        assert pickle.loads(pickle.dumps(function)) is function


def test_a_column_that_a_steps_rows_lack_is_none(grpo):
    rows = [*ROWS[:-1], ROWS[-1] | {"bonus": 100}]
    rewards = grpo.train("llama", 1, rewards=["sparse"], rows=rows).column("reward")
    assert rewards[0] < 7 < rewards[1]


def error_of(words):
    with pytest.raises(UserError) as raised:
        run_ftkit(words)
    return str(raised.value)


@pytest.mark.parametrize(("name", "size"), [("raises", 2), ("infinite", 1)])
def test_a_faulty_reward_names_its_row_on_every_rank(cases, grpo, name, size):
    errors = cases.ranks.run(size, error_of, grpo.words("llama", rewards=[name]))
    assert len(errors) == size and all(re.search(rf"jsonl:3: grpo.rewards=\S+:{name}", each) for each in errors)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("grpo.top_p=0.9", "bias the gradient"),
        ("grpo.top_k=50", "bias the gradient"),
        ("grpo.rewards=[]", "needs a reward"),
        ("grpo.reward_weights=[1]", "needs 2 numbers"),
        ("grpo.rewards=[final_number]", "no row has one"),
        ("grpo.clip=0.1", "second update"),
        ("grpo.ratio=sequence", "second update"),
    ],
)
def test_mistakes_are_refused_before_any_weight_is_read(grpo, key, message):
    assert message in error_of(grpo.words("llama", key))


def test_a_killed_run_resumes_exactly(cases, grpo):
    keys = (
        "grpo.beta=0.2",
        "grpo.updates=2",
        "train.max_steps=4",
        "checkpoint.every_steps=2",
        "checkpoint.keep_last=null",
    )
    whole = grpo.train("llama", 1, *keys)
    killed = died_after(cases, whole, 2)
    cases.ranks.run(1, run_ftkit, grpo.words("llama", *keys, *auto(killed)))
    assert_identical(killed, whole)
    assert rollouts_of(killed) == rollouts_of(whole)
    with pytest.raises(UserError, match="Set that key again"):
        run_ftkit(["recipe=lora_grpo_distributed", f"resume={whole.folder}", f"output_dir={cases.fresh_path()}"])


HANGS = """
import pathlib, time
import ftkit

class Hangs(ftkit.PolicyGradientLoss):
    def prepare(self, batch, network):
        if self._progress.step == 2 and not self._is_first_update:
            pathlib.Path(__file__).with_suffix(".hang").touch()
            time.sleep(100)
        return super().prepare(batch, network)

recipe = ftkit.Recipe(section=("grpo", ftkit.GrpoConfig), data="prompts", objective=Hangs)
"""


@full
def test_a_signal_between_a_steps_updates_saves_the_step_before(cases, grpo):
    (recipe := cases.fresh_path(".py")).write_text(HANGS)
    whole, stopped = grpo.train("llama", 1, "grpo.updates=2"), Result(cases.fresh_path())
    words = grpo.words("llama", "grpo.updates=2", *auto(stopped))
    with Nodes(cases.fresh_path(), 1, [*words, f"recipe={recipe}"]) as nodes:
        wait_until(recipe.with_suffix(".hang").exists)
        nodes.processes[0].terminate()
        assert nodes.wait() == [143] and "Step 2 is saved" in nodes.said()
    cases.ranks.run(1, run_ftkit, words)
    assert_identical(stopped, whole)


def test_the_report_shows_the_best_and_the_worst_answers(grpo, tmp_path):
    result = grpo.once("llama", 1)
    report.main([str(result.folder), "--output", str(page := tmp_path / "report.html")])
    rewards = [line["reward"] for line in rollouts_of(result) if line["step"] == 3 and line["reward"] is not None]
    for kind, reward in (("best", max(rewards)), ("worst", min(rewards))):
        assert f"{kind} of step&nbsp;3, reward {reward:.3g}<" in page.read_text()


def test_the_plan_shares_a_groups_prompt_on_a_gpu(grpo, capsys):
    rows = [{"input_ids": make_row(20, 0, row)["input_ids"], "level": row} for row in range(8)]
    plan.main([*grpo.words("llama", "device=cuda", rows=rows), "--device-memory", "80"])
    said = "".join(capsys.readouterr())
    assert re.search(r"shared prefixes +true", said) and "KV cache" in said and "estimate" not in said, said


def test_the_plan_traces_a_micro_batch_that_shorter_answers_have_filled(grpo):
    job = describe_job(compose(grpo.words("llama")).config, planned_world("cpu", 1, memory_gib=1))
    job = job.changed({"train.micro_batch_tokens": 11 * job.work.longest})  # of a step's 12 answers
    assert Assumed(job.work, "").heaviest(job.config, job.plans()[0]).tokens == 11 * job.work.longest


def test_weights_that_do_not_fit_are_an_answer_of_the_plan_and_no_error(grpo):
    config = compose(grpo.words("llama", "device=cuda")).config
    job = describe_job(config, planned_world("cuda", 1, memory_gib=1e-6))
    assert job.plans()[0].memory > job.world.memory


def test_chats_and_texts_reach_a_reward_as_in_trl_and_validation_rewards_greedy_answers(cases, grpo):
    tiny_model("llama", vocab_size=VOCABULARY, eos_token_id=1).save_pretrained(base := cases.fresh_path())
    (tokenizer := byte_tokenizer()).save_pretrained(base)
    question, answer = {"role": "user", "content": "Two?"}, {"role": "assistant", "content": "2"}
    keys = (f"model.path={base}", "lora.init_from=null", "train.max_steps=2", "train.global_batch_size=1")
    for row, prompt, reference in [
        ({"messages": [question, answer], "target": [1]}, [question], "2"),
        ({"prompt": [question], "target": [1], "answer": 2, "label": False}, [question], "2"),
        ({"prompt": "Two?", "target": [1]}, "Two?", "[1]"),
    ]:
        result = grpo.train("llama", 1, *keys, rewards=["seen"], rows=[row])
        prompts, completions, references, targets, step = json.loads(grpo.file.with_suffix(".json").read_text())
        last = rollouts_of(result)[-1]
        text = tokenizer.decode(last["completion_ids"], skip_special_tokens=True)
        assert completions[-1] == (text if isinstance(prompt, str) else [{"role": "assistant", "content": text}])
        assert (prompts[0], targets[0], step, result.column("logged/own")) == (prompt, [1], 1, [2, 2])
        assert references[0] == (None if "answer" in row else reference)  # both target and answer could be it
        assert last["prompt_ids"] == tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]

    rows = [{"prompt": f"{row}?", "target": row} for row in range(6)]
    result = grpo.train(
        "llama", 1, *keys, "dataset.val_fraction=0.34", "eval.select=reward", rewards=["seen"], rows=rows
    )
    prompts, completions, *_ = json.loads(grpo.file.with_suffix(".json").read_text())
    assert result.column("eval_reward") == [sum(map(len, completions)) / 2] and (result.folder / "best").is_dir()
