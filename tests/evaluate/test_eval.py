"""`ftkit eval` and `ftkit generate` against plain transformers and PEFT."""

import io
import json
import math
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import yaml

from ftkit.cli import eval as eval_command
from ftkit.cli import generate, merge
from ftkit.errors import UserError
from ftkit.evaluate import likelihood
from ftkit.evaluate.evaluation import EvalOptions, evaluate_adapter
from ftkit.evaluate.settings import read_settings
from ftkit.generation.engine import Engine
from ftkit.generation.stopping import Stop, end_of_turn, stop_of
from ftkit.scorers.questions import Question
from tests.data.tiny import VOCABULARY, byte_tokenizer, trl_template
from tests.support import oracle
from tests.support.cases import make_row, write_rows
from tests.support.shipping import ATTENTION, everyday, greedy, peft_adapter
from tests.support.zoo import tiny_model

QUICK = ("device=cpu", "train.self_check=off")
SYSTEM, END_OF_TURN = "Be brief.", 3
LEARNED = [{"ask": "1", "say": "one"}, {"ask": "22", "say": "é"}]
TEST = [*LEARNED, {"ask": "1", "say": "on"}, {"ask": "22", "say": "two"}, {"ask": "1", "say": "one "}]


@pytest.fixture
def figures(capsys):
    def run(*words):
        capsys.readouterr()
        eval_command.main([*map(str, words), *QUICK, "--json"])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture(scope="module")
def chat(cases):
    """A run that has learned two answers by heart. Its template ends a turn with a token that is not the end token."""
    model = tiny_model("llama", vocab_size=VOCABULARY, eos_token_id=1)
    model.lm_head.weight.data *= 3  # or no token could get most of the probability
    model.save_pretrained(base := cases.fresh_path())
    (tokenizer := byte_tokenizer()).save_pretrained(base)
    columns = ("dataset.columns.prompt=ask", "dataset.columns.completion=say", f"dataset.system_prompt={SYSTEM}")
    test = write_rows(cases.fresh_path(".jsonl"), TEST)
    keys = (f"model.path={base}", "lora.init_from=null", "train.max_steps=40", f"dataset.val_path={test}")
    run = cases.train("llama", 1, *columns, *keys, "dataset.allow_overlap=true", rows=LEARNED)
    return SimpleNamespace(base=base, run=run, tokenizer=tokenizer, data=f"dataset.path={test}")


def answer_of(model, tokenizer, *turns, system=SYSTEM, count=12):
    messages = [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(turns)]
    prompt = tokenizer.apply_chat_template(
        [{"role": "system", "content": system}, *messages], add_generation_prompt=True
    )
    tokens = greedy(model, prompt["input_ids"], count, (1, END_OF_TURN))
    return tokenizer.decode([token for token in tokens if token not in (1, END_OF_TURN)])


def half_right_rows(model):
    rows = []
    for index, length in enumerate((5, 9, 6, 20)):
        prompt = make_row(length, 0, index, (7, 8, 9))["input_ids"]
        answer = greedy(model, prompt, 3)
        answer[-1] = (answer[-1] + index % 2) % 97
        rows.append({"input_ids": prompt + answer, "labels": [-100] * length + answer})
    return rows


def test_an_adapter_of_pefts_on_rows_of_ids(cases, figures, tmp_path):
    base = cases.model("llama_tied")
    options = {"target_modules": [*ATTENTION, "embed_tokens"], "use_dora": True, "rank_pattern": {"v_proj": 2}}
    model = peft_adapter(oracle.load_base(base), tmp_path / "adapter", **options)
    data = write_rows(tmp_path / "rows.jsonl", rows := half_right_rows(model))
    found = figures(tmp_path / "adapter", f"dataset.path={data}", "--base", "--wrong", tmp_path / "wrong.jsonl")
    assert found["loss"] == pytest.approx(oracle.mean_loss(model, rows), rel=1e-5)
    assert found["base_loss"] == pytest.approx(oracle.mean_loss(oracle.load_base(base), rows), rel=1e-5)
    assert found["perplexity"] == pytest.approx(math.exp(found["loss"]))
    assert (found["exact_match"], found["base_exact_match"], found["examples"], found["tokens"]) == (0.5, 0, 4, 12)
    wrong = [json.loads(line) for line in (tmp_path / "wrong.jsonl").read_text().splitlines()]
    assert [each["row"][-2:] for each in wrong] == [":2", ":4"]
    assert [each["answer"] for each in wrong] == [greedy(model, each["prompt"], 3) for each in wrong]
    with pytest.raises(UserError, match="never overwritten"):
        figures(tmp_path / "adapter", f"dataset.path={data}", "--wrong", tmp_path / "wrong.jsonl")


def on_ranks(adapter, words):
    return evaluate_adapter(read_settings(adapter, words), EvalOptions(generate=True))


@pytest.mark.parametrize("layout", everyday(["parallel.dp_shard=2", "parallel.tp=2", "parallel.cp=2"], 0))
def test_any_layout_gives_the_same_figures(cases, ranks, tmp_path, layout):
    model = oracle.load_adapted(cases.model("mixtral"), cases.adapter("mixtral"))
    data = write_rows(tmp_path / "rows.jsonl", rows := half_right_rows(model))
    for found in ranks.run(2, on_ranks, str(cases.adapter("mixtral")), [f"dataset.path={data}", layout, *QUICK]):
        assert found["loss"] == pytest.approx(oracle.mean_loss(model, rows), rel=1e-5) and found["exact_match"] == 0.5


def test_a_run_is_scored_as_it_was_trained(chat, figures, tmp_path):
    found = figures(chat.run.folder, chat.data, "--base", "--wrong", tmp_path / "wrong.jsonl")
    assert found["loss"] == pytest.approx(chat.run.column("eval_loss")[-1], rel=1e-5)
    assert (found["exact_match"], found["base_exact_match"]) == (0.6, 0)
    wrong = [json.loads(line) for line in (tmp_path / "wrong.jsonl").read_text().splitlines()]
    assert [(each["expected"], each["answer"]) for each in wrong] == [("on", "one"), ("two", "é")]
    assert SYSTEM in wrong[0]["prompt"]
    assert figures(chat.run.folder, chat.data, "dataset.system_prompt=null")["loss"] != pytest.approx(found["loss"])
    everything = figures(chat.run.folder, chat.data, "dataset.train_on=all", "--generate")
    assert everything["exact_match"] == 0.6 and everything["tokens"] > found["tokens"]


def test_answers_that_the_loss_proves_right_are_not_generated(chat, figures, monkeypatch):
    asked, complete = [], Engine.generate
    monkeypatch.setattr(Engine, "generate", lambda *args: asked.append(len(args[1])) or complete(*args))
    assert figures(chat.run.folder, chat.data, "--generate")["exact_match"] == 0.6
    monkeypatch.setattr(likelihood, "_CERTAIN", 1.0)
    assert figures(chat.run.folder, chat.data, "--generate", "--batch-size", 1)["exact_match"] == 0.6
    assert asked == [3, 5]


def test_an_older_adapter_takes_its_columns_from_its_run_or_checkpoint(chat, tmp_path):
    run = shutil.copytree(chat.run.folder, tmp_path / "run")
    for file in run.rglob("ftkit.yaml"):
        file.write_text(yaml.safe_dump({"dataset": yaml.safe_load(file.read_text())["dataset"]}))
    for path in (run, run / "adapter", *run.glob("checkpoints/*")):
        columns = read_settings(str(path), ["dataset.columns.prompt=other"]).trained_keys(["columns"])["columns"]
        assert (columns.prompt, columns.completion) == ("other", "say")


def test_rows_of_another_shape_and_pairs(chat, figures, tmp_path):
    pairs = [{"prompt": "1", "chosen": a, "rejected": b} for a, b in (("one", "two"), ("one", "six"), ("ten", "one"))]
    found = figures(chat.run.folder, f"dataset.path={write_rows(tmp_path / 'pairs.jsonl', pairs)}", "--base")
    assert found["preference_accuracy"] == found["reward_accuracy"] == pytest.approx(2 / 3)
    texts = write_rows(tmp_path / "texts.jsonl", [{"text": "no question"}])
    with pytest.raises(UserError, match="needs prompts with answers"):
        figures(chat.run.folder, f"dataset.path={texts}", "--generate")
    with pytest.raises(UserError, match="Name the data"):
        figures(chat.run.folder)


def test_generate_answers_and_chats(chat, capsys, monkeypatch):
    def said(*words):
        capsys.readouterr()
        generate.main([str(chat.run.folder), "--max-new-tokens", "12", *words])
        return capsys.readouterr().out

    model = oracle.load_adapted(chat.base, chat.run.folder / "adapter")
    assert said("--prompt", "22") == "é\n"
    assert said("--prompt", "1", "--base") == answer_of(oracle.load_base(chat.base), chat.tokenizer, "1") + "\n"
    other = "Answer at length, please."
    assert (
        said("--prompt", "1", f"dataset.system_prompt={other}")
        == answer_of(model, chat.tokenizer, "1", system=other) + "\n"
    )
    continued = greedy(model, chat.tokenizer("abc")["input_ids"], 12, (1, END_OF_TURN))
    assert said("--prompt", "abc", "--raw") == chat.tokenizer.decode(continued, skip_special_tokens=True) + "\n"
    hot = ("--prompt", "1", "--temperature", "5")
    assert said(*hot) == said(*hot) != said(*hot, "seed=1") and said(*hot, "--top-p", "0.001") == "one\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO("1\nand?\n/new\n22\n/exit\n1\n"))
    assert said() == f"one\n{answer_of(model, chat.tokenizer, '1', 'one', 'and?')}\né\n"


@pytest.mark.parametrize(
    ("name", "closing"), [("llama3", "<|eot_id|>"), ("gemma", "<end_of_turn>"), ("gptoss", "<|return|>")]
)
def test_the_end_of_a_turn_is_found_in_the_template(name, closing):
    tokenizer = byte_tokenizer(trl_template(name))
    assert end_of_turn(tokenizer, {}) == (None, closing)
    stop, tokens = Stop(tokenizer, frozenset(), closing), tokenizer(f"yes{closing}more")["input_ids"]
    request = Question(0, [5], tokens[:-4], stop).request(None, None, is_open=False, whole=False)
    assert next(count for count in range(1, 99) if request.is_finished(tokens[:count])) == len(tokens) - 4
    assert stop.before(tokens) == "yes"
    tokenizer.add_tokens([closing], special_tokens=True)
    assert end_of_turn(tokenizer, {}) == (VOCABULARY, "")


def test_an_answer_also_ends_at_the_token_that_closes_a_tool_call(chat):
    (tokenizer := byte_tokenizer(trl_template("gptoss"))).add_tokens(["<|return|>", "<|call|>"], special_tokens=True)
    assert {VOCABULARY, VOCABULARY + 1} <= stop_of(read_settings(str(chat.run.folder)).config, tokenizer).tokens


@pytest.mark.full
def test_the_commands_as_users_start_them(chat, tmp_path):
    def printed(*words):
        done = subprocess.run([sys.executable, "-m", *map(str, words)], capture_output=True, text=True, timeout=500)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert printed("ftkit.cli.main", "generate", chat.run.folder, "--prompt", "1") == "one\n"
    assert printed("ftkit.cli.main", "merge", chat.run.folder, tmp_path / "out") == ""
    assert answer_of(oracle.load_base(tmp_path / "out"), chat.tokenizer, "1") == "one"
    two = ("torch.distributed.run", "--standalone", "--nproc_per_node=2")
    found = json.loads(
        printed(*two, "-m", "ftkit.cli.main", "eval", chat.run.folder, chat.data, "--generate", "--json")
    )
    assert found["exact_match"] == 0.6


@pytest.mark.full
def test_a_masked_language_model(cases, figures, tmp_path):
    model = peft_adapter(oracle.load_base(cases.model("bert")), tmp_path / "adapter", target_modules=["query", "value"])
    row = make_row(9, 4, "masked")
    data = f"dataset.path={write_rows(tmp_path / 'rows.jsonl', [row])}"
    expected = model(**{name: torch.tensor([values]) for name, values in row.items()}).loss.item()
    assert figures(tmp_path / "adapter", data)["loss"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(UserError, match="generates nothing"):
        figures(tmp_path / "adapter", data, "--generate")


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama_tied", ("lora.use_dora=true", "lora.target_modules=[q_proj,embed_tokens,lm_head]")),
        ("llama_tied", ("lora.modules_to_save=[lm_head,norm]", "lora.rank_pattern.q_proj=2")),
        ("llama_tied", ("lora.modules_to_save=[lm_head]", "lora.ensure_weight_tying=true")),
        ("llama", ("model.quantization=nf4", "lora.use_dora=true")),
        ("llama4", ("model.quantization=nf4",)),
        ("mixtral", ("model.quantization=nf4",)),
    ],
    ids=str,
)
def test_the_run_the_score_and_the_merged_model_agree(cases, figures, tmp_path, family, keys):
    run = cases.train(family, 1, "lora.init_from=null", f"dataset.val_path={cases.data}", *keys)
    found = figures(run.folder, f"dataset.path={cases.data}", "--base")
    merge.main([str(run.folder), str(tmp_path / "out")])
    assert found["loss"] == pytest.approx(run.column("eval_loss")[-1], rel=1e-5) and found["loss"] < found["base_loss"]
    assert found["loss"] == pytest.approx(oracle.mean_loss(oracle.load_base(tmp_path / "out"), cases.rows), rel=1e-5)


@pytest.mark.full
def test_the_keys_of_another_training_do_not_reshape_the_adapter(chat, figures, tmp_path):
    (file := tmp_path / "other.yaml").write_text("lora: {rank: 3, use_dora: true}\ndataset: {added_tokens: [<x>]}")
    assert figures(chat.run.folder, chat.data, "--config", file) == figures(chat.run.folder, chat.data)


def test_a_chats_input_in_another_encoding(chat, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("é\n".encode("cp1252")), "utf-8"))
    with pytest.raises(UserError, match="not utf-8 text"):
        generate.main([str(chat.run.folder), "device=cpu"])
