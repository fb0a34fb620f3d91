"""`ftkit eval` scores held-out rows, whole, in every trained turn, with the prompt and the dtype of the training."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ftkit.cli import eval as eval_command
from ftkit.cli import generate
from ftkit.data.torchtune_rows import alpaca
from ftkit.errors import UserError
from ftkit.evaluate.settings import read_settings
from ftkit.evaluate.trained_model import open_trained_model
from ftkit.generation.requests import Completion, Request
from tests.data.tiny import VOCABULARY, byte_tokenizer, chat
from tests.support import oracle
from tests.support.cases import write_rows
from tests.support.shipping import ATTENTION, everyday, peft_adapter
from tests.support.zoo import tiny_model

QUICK = ("device=cpu", "train.self_check=off")
ALPACA = "ftkit.data.torchtune_rows:alpaca"
LEARNED = chat("1", "one", "2", "two")
ROWS = [{"prompt": f"q{number}", "completion": "a" * (1 + number)} for number in range(8)]


@pytest.fixture
def figures(capsys):
    def run(*words):
        capsys.readouterr()
        eval_command.main([*map(str, words), *QUICK, "--json"])
        printed = capsys.readouterr()
        return SimpleNamespace(**json.loads(printed.out), said=printed.err)

    return run


@pytest.fixture(scope="module")
def base(cases):
    model = tiny_model("llama", vocab_size=VOCABULARY, eos_token_id=1, max_position_embeddings=400)
    model.lm_head.weight.data *= 3  # or no token could get most of the probability
    model.save_pretrained(folder := cases.fresh_path())
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def train(cases, base):
    return lambda *keys, rows=None: cases.train(
        "llama", 1, f"model.path={base}", "lora.init_from=null", *keys, rows=rows
    )


@pytest.fixture(scope="module")
def learned(train):
    """Its limit just fits the chat that it has learned by heart."""
    length = len(byte_tokenizer().apply_chat_template(LEARNED["messages"])["input_ids"])
    keys = (f"dataset.max_seq_len={length}", "dataset.on_overflow=truncate", "train.max_steps=40")
    return train(*keys, rows=[LEARNED]).folder


def data(cases, rows):
    return f"dataset.path={write_rows(cases.fresh_path('.jsonl'), rows)}"


def test_every_turn_is_scored_whole_and_rows_past_the_models_limit_are_reported(cases, learned, figures, tmp_path):
    rows = [chat("1", "uno", "2", "two"), chat("1", "one", "2", "two and more"), chat("1", "one", "2", "x" * 400)]
    found = figures(learned, data(cases, rows), "--wrong", tmp_path / "wrong")
    wrong = [json.loads(line) for line in (tmp_path / "wrong").read_text().splitlines()]
    assert [(each["expected"], each["answer"]) for each in (wrong[0], wrong[-1])] == [
        ("uno", "one"),
        ("two and more", "two"),
    ]
    assert (found.rows, found.rows_left_out, found.examples, found.turns) == (2, 1, 2, 4)
    assert found.exact_match == 1 - len(wrong) / 4 and found.tokens == len("unotwoonetwo and more") + 4
    assert figures(learned, data(cases, [LEARNED]), "--generate", "dataset.train_on=all").exact_match == 1


def test_a_folder_gives_its_test_split_then_its_validation_split_and_never_the_training_one(learned, figures, tmp_path):
    for count, name in enumerate(("train", "val", "test"), 1):
        write_rows(tmp_path / f"{name}.jsonl", ROWS[:count])
    folder = f"dataset.path={tmp_path}"
    for name, split, count in (("test", "test", 3), ("val", "validation", 2)):
        found = figures(learned, folder)
        assert found.rows == count and f"the {split} split" in found.said
        assert figures(learned, folder, "dataset.split='[:1]'").tokens == 2
        (tmp_path / f"{name}.jsonl").unlink()
    with pytest.raises(UserError, match=r"set dataset\.split=train"):
        figures(learned, folder)
    assert figures(learned, folder, "dataset.split=train").rows == 1
    (tmp_path / "train.jsonl").rename(tmp_path / "my_rows.jsonl")
    assert figures(learned, folder).rows == 1
    with pytest.raises(UserError, match="no test or validation split"):
        figures(learned, "--config", learned / "config.yaml")


@pytest.mark.parametrize("key", ["val_fraction=0.4", "val_split='train[5:]'"])
def test_a_runs_own_config_gives_the_rows_that_were_held_out(train, figures, key):
    run = train(
        f"dataset.{key}",
        "dataset.allow_overlap=false",
        *(["dataset.split='train[:6]'"] if "split" in key else []),
        rows=ROWS,
    )
    found = figures(run.folder, "--config", run.folder / "config.yaml")
    assert found.rows == (2 if "split" in key else 3) and found.rows_left_out == 0
    assert found.loss == pytest.approx(run.column("eval_loss")[-1], rel=1e-5)
    if "fraction" in key:
        with pytest.raises(UserError, match=r"which rows dataset\.val_fraction held out"):
            figures(run.folder, "--config", run.folder / "config.yaml", "seed=5")


def test_a_dpo_runs_own_config_gives_its_held_out_pairs(train, figures):
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "b"} for row in ROWS]
    run = train("recipe=lora_dpo_distributed", "dataset.val_fraction=0.5", rows=pairs)
    found = figures(run.folder, "--config", run.folder / "config.yaml", "--base")
    assert found.rows == 4 and found.reward_accuracy == run.column("eval_reward_accuracy")[-1]


def test_a_preset_gives_its_test_split_and_else_its_validation_data(learned, figures, tmp_path):
    for folder in ("rows", "dataset"):
        (tmp_path / folder).mkdir()
    for name, rows in (("rows/train", ROWS[:1]), ("other", ROWS[1:3]), ("rows/test", ROWS[3:6])):
        write_rows(tmp_path / f"{name}.jsonl", rows)
    (tmp_path / "dataset" / "mine.yaml").write_text(
        f"path: {tmp_path}/rows\nsplit: train\nval_path: {tmp_path}/other.jsonl"
    )
    assert figures(learned, "dataset=mine", "--config-dir", tmp_path).rows == 3
    (tmp_path / "rows" / "test.jsonl").unlink()
    assert figures(learned, "dataset=mine", "--config-dir", tmp_path).rows == 2


def test_a_run_of_the_first_release_gives_its_held_out_rows_and_its_prompt(figures, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1] / "fixtures" / "release_0_1")
    assert read_settings("torchtune").trained_keys(["transform"]) == {"transform": ALPACA}
    found = figures("sft", "--config", "sft/config.yaml", "model.path=model")
    assert (found.rows, found.rows_left_out) == (3, 1)  # that release had cut the fourth at the model's limit


def test_a_bundled_transform_is_inherited_and_the_users_own_is_asked_for(cases, train, figures, tmp_path, monkeypatch):
    rows = [{"instruction": "Add.", "output": "two"}] * 2
    adapter = shutil.copytree(train(f"dataset.transform={ALPACA}", rows=rows).folder / "adapter", tmp_path / "moved")
    worded = figures(adapter, data(cases, list(map(alpaca, rows))), "dataset.transform=null").loss
    assert figures(adapter, data(cases, rows)).loss == worded
    assert figures(adapter, data(cases, rows), "dataset.transform=null").loss != pytest.approx(worded)

    asked = []
    answer = Completion([1], True, [], [])
    monkeypatch.setattr("ftkit.generation.engine.Engine.generate", lambda _, own, *__: asked.extend(own) or [answer])
    generate.main([str(adapter), "--prompt", "Add."])
    assert alpaca(rows[0])["messages"][0]["content"] in byte_tokenizer().decode(asked[0].prompt)

    (code := tmp_path / "mine.py").write_text("def same(row):\n    return row\n")
    own = train(f"dataset.transform={code}:same", rows=ROWS).folder
    with pytest.raises(UserError, match=r"dataset.transform=mine.py:same"):
        figures(own, data(cases, ROWS))
    assert figures(own, data(cases, ROWS), f"dataset.transform={code}:same").rows == len(ROWS)


def test_the_system_prompt_is_the_one_that_the_examples_had(cases, train, figures, tmp_path):
    first, second, test = (write_rows(tmp_path / f"{name}.jsonl", ROWS) for name in ("a", "b", "c"))

    def mixed(other):
        mix = f"dataset.mix=[{{path: {first}, system_prompt: One}}, {{path: {second}, system_prompt: {other}}}]"
        return train("dataset.path=builtin:sample", mix).folder

    def assert_scored_with(prompt, run, file):
        expected = figures(run, f"dataset.path={file}", f"dataset.system_prompt={prompt}").loss
        assert figures(run, f"dataset.path={file}").loss == expected
        assert figures(run, f"dataset.path={file}", "dataset.system_prompt=null").loss != expected

    assert_scored_with("One", mixed("One"), test)
    assert_scored_with("Column", train(rows=[row | {"system": "Column"} for row in ROWS]).folder, test)
    assert_scored_with("Two", run := mixed("Two"), second)
    with pytest.raises(UserError, match=r"dataset.system_prompt: 'One'; 'Two'"):
        figures(run, f"dataset.path={test}")


def test_the_dtype_is_the_runs(cases, figures):
    run = cases.train("llama", 1, "model.dtype=bfloat16", f"dataset.val_path={cases.data}")
    words = (run.folder, f"dataset.path={cases.data}")
    assert (
        figures(*words).loss
        == figures(*words, "model.dtype=bfloat16").loss
        != figures(*words, "model.dtype=float32").loss
    )


@pytest.mark.parametrize(
    ("family", "options"),
    everyday(
        [
            ("llama_tied", {"target_modules": [*ATTENTION, "embed_tokens"], "use_dora": True}),
            ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "use_dora": True}),
            (
                "mixtral",
                {"target_modules": ATTENTION, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
            ),
            ("llama4_interleaved", {"target_modules": ATTENTION, "target_parameters": ["experts.down_proj"]}),
            ("llama_tied", {"target_modules": ATTENTION, "lora_bias": True}),
        ],
        0,
        2,
    ),
    ids=str,
)
def test_in_bfloat16_no_update_is_rounded_into_the_weights(cases, figures, tmp_path, family, options):
    tiny_model(family).bfloat16().save_pretrained(base := tmp_path / "base")
    exact = peft_adapter(oracle.load_base(base), adapter := tmp_path / "adapter", **options)
    words = [f"model.path={base}", "model.dtype=bfloat16", "device=cpu", "train.self_check=off"]
    with open_trained_model(read_settings(str(adapter), words)) as model:
        model.plan_for([Request([5, 6, 7], 4, bool)])
        network, stored = model.network(), oracle.load_base(base).state_dict()
        if network.dtype == torch.bfloat16:
            frozen = [each for each in network.model.parameters() if each.ndim == 2 and each.dtype == torch.bfloat16]
            frozen = [getattr(each, "full_tensor", each.detach)().float() for each in frozen if not each.requires_grad]
            rows = {
                tuple(row) for each in stored.values() if each.ndim == 2 for row in (*each.tolist(), *each.t().tolist())
            }
            assert frozen and all(tuple(row) in rows for each in frozen for row in each.tolist())  # some are fused
    found = figures(adapter, f"dataset.path={cases.data}", "model.dtype=bfloat16")
    assert found.loss == pytest.approx(oracle.mean_loss(exact, cases.rows), rel=5e-3)
    assert ("Computing in float32" in found.said) == (family == "llama4_interleaved" or "lora_bias" in options)
