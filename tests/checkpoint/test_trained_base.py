"""An adapter is used on the base that it was trained on, and each loads as its own library loads it."""

import json
import re
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ftkit
from ftkit.cli import eval as eval_command
from ftkit.cli import generate, merge
from ftkit.errors import UserError
from tests.data.tiny import VOCABULARY, byte_tokenizer
from tests.support import oracle
from tests.support.cases import BATCH_SIZE, make_row
from tests.support.shipping import ATTENTION, assert_merged, everyday, peft_adapter
from tests.support.zoo import LISTED, tiny_model

ENDS = ["embed_tokens", "lm_head"]


def rewrite(folder, change):
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def scored(capsys, *words):
    capsys.readouterr()
    eval_command.main([*map(str, words), "train.self_check=off", "device=cpu", "--json"])
    return json.loads(capsys.readouterr().out)["loss"]


def from_its_card(adapter):
    code = re.search(r"```python\n(.*?)```", (adapter / "README.md").read_text(), re.DOTALL)[1]
    exec(code.replace("THIS_FOLDER", str(adapter)), scope := {})
    return scope["model"]


def test_other_weights_in_the_bases_folder_are_refused_by_every_command(cases, tmp_path):
    tiny_model("llama", vocab_size=VOCABULARY).save_pretrained(base := tmp_path / "base")
    byte_tokenizer().save_pretrained(base)
    with ftkit.lora_model(f"model.path={base}", "train.self_check=off", "device=cpu") as model:
        model.save_adapter(adapter := tmp_path / "adapter")
    rewrite(base, lambda tensors: tensors["model.norm.weight"][-1].add_(0.01))
    commands = [
        lambda *keys: merge.main([str(adapter), str(tmp_path / "out"), *keys]),
        lambda *keys: generate.main([str(adapter), "--prompt", "a", "--max-new-tokens", "1", *keys]),
        lambda *keys: eval_command.main([str(adapter), f"dataset.path={cases.data}", "train.self_check=off", *keys]),
        lambda *keys: cases.train("llama", 1, f"model.path={base}", f"lora.init_from={adapter}", *keys),
    ]
    for command in commands:
        with pytest.raises(UserError, match="trained on other base weights"):
            command()
        command("model.allow_other_weights=true")


@pytest.mark.parametrize("differs", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_tied_head_is_its_own_where_the_files_hold_other_values_for_it(cases, tmp_path, capsys, differs):
    def store_the_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["lm_head.weight"][-16:] += differs

    rewrite(base := shutil.copytree(cases.model("llama_tied"), tmp_path / "base"), store_the_head)
    run = cases.train("llama_tied", 2, f"model.path={base}", f"dataset.val_path={cases.data}")
    expected = oracle.load_adapted(base, run.folder / "adapter")
    loss = pytest.approx(oracle.mean_loss(expected, cases.rows), rel=1e-5)
    assert run.column("eval_loss")[-1] == loss and scored(capsys, run.folder, f"dataset.path={cases.data}") == loss
    merge.main([str(run.folder), str(tmp_path / "out")])
    assert_merged(tmp_path / "out", expected)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["tie_word_embeddings"] is not differs


def assert_is_continued(cases, capsys, base, adapter, start, rows, *keys, size=1):
    """Training starts from PEFT's model, and PEFT, eval and a second run all load what it trained."""
    data = cases.overrides("llama", rows=rows)[-3]
    shared = (f"model.path={base}", data, data.replace("path", "val_path", 1), "checkpoint.every_steps=2", *keys)
    run = cases.train("llama", size, *shared, f"lora.init_from={adapter}")
    assert run.column("loss")[0] == pytest.approx(oracle.mean_loss(start, rows[:BATCH_SIZE]), rel=1e-5)
    trained = pytest.approx(run.column("eval_loss")[-1], rel=1e-5)
    assert oracle.mean_loss(from_its_card(run.folder / "adapter"), rows) == trained
    assert scored(capsys, run.folder, data) == trained
    resumed = cases.train(
        "llama", 1, *shared[:4], f"lora.init_from={adapter}", f"resume={run.folder}/checkpoints/step_000002"
    )
    assert resumed.column("eval_loss")[-1] == pytest.approx(run.column("eval_loss")[-1], rel=1e-4)
    second = cases.train("llama", 1, *shared[:3], f"lora.init_from={run.folder}", "train.global_batch_size=13")
    assert second.column("loss")[0] == trained


@pytest.mark.parametrize(
    ("family", "size", "options"),
    everyday(
        [
            ("llama", 128, {"modules_to_save": ENDS}),
            ("llama_tied", 128, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
            ("llama_tied", 100, {}),
            ("llama_tied", 100, {"trainable_token_indices": [99, 97]}),
            ("llama", 100, {"trainable_token_indices": [99, 5]}),
            ("llama", 100, {"target_modules": ATTENTION + ENDS, "use_dora": True}),
            ("llama", 90, {"modules_to_save": ["lm_head"]}),
            ("llama_tied", 97, {"bias": "all"}),
            ("llama_tied", 97, {"bias": "lora_only", "use_dora": True}),
            ("llama", 97, {"trainable_token_indices": [5]}),
        ],
        0,
        4,
    ),
    ids=str,
)
def test_an_adapter_that_changed_the_bases_tensors_is_continued(cases, tmp_path, capsys, family, size, options):
    model = oracle.load_base(cases.model(family))
    model.resize_token_embeddings(size, mean_resizing=False)
    start = peft_adapter(model, tmp_path / "adapter", **({"target_modules": ["q_proj", "v_proj"]} | options))
    rows = [make_row(9, 8, seed, [4, size - 1, 5, size - 3]) for seed in range(6)]
    rows = [{name: [min(token, size - 1) for token in ids] for name, ids in row.items()} for row in rows]
    assert_is_continued(cases, capsys, cases.model(family), tmp_path / "adapter", start, rows, "parallel.tp=2", size=2)


def test_an_adapter_of_a_multimodal_models_language_model_is_continued(cases, tmp_path, capsys):
    text = LISTED["qwen3"][1] | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
    text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_value_heads": 4}
    text["rope_parameters"] = {"rope_theta": 1e4, "mrope_section": [1, 1, 0], "partial_rotary_factor": 0.25}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "num_position_embeddings": 4}
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(base := tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    start = peft_adapter(model, tmp_path / "adapter", target_modules=["q_proj", "in_proj_qkv", "down_proj"])
    assert_is_continued(cases, capsys, base, tmp_path / "adapter", start, cases.rows[:3])


@pytest.mark.full
def test_an_older_adapter_with_a_pair_for_each_expert_is_continued(cases, tmp_path, capsys):
    weights, tensors = load_file(cases.model("mixtral") / "model.safetensors"), {}
    for key in (each for each in weights if ".experts." in each or "q_proj" in each):
        a, b = 0.1 * torch.randn(2, weights[key].shape[1]), 0.1 * torch.randn(len(weights[key]), 2)
        tensors |= {f"base_model.model.{key[:-6]}lora_{name}.weight": each for name, each in (("A", a), ("B", b))}
    peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "w1", "w2", "w3"]).save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    start = oracle.load_adapted(cases.model("mixtral"), tmp_path)
    assert_is_continued(cases, capsys, cases.model("mixtral"), tmp_path, start, cases.rows)


def test_a_vocabulary_size_without_an_adapter_that_has_the_rows_is_refused(cases):
    with pytest.raises(UserError, match="vocab_size is for an adapter"):
        cases.train("llama", 1, "model.vocab_size=128")


@pytest.mark.parametrize("family", everyday(["qwen3_moe", "qwen2", "llama4"], 0))
def test_the_card_loads_a_qlora_adapter_as_trained_and_holds_nothing_private(cases, family):
    pytest.importorskip("bitsandbytes")
    keys = ("model.quantization=nf4", f"dataset.val_path={cases.data}", "dataset.system_prompt=${oc.env:FTKIT_CACHE}")
    run = cases.train(family, 1, *keys)
    loss = oracle.mean_loss(from_its_card(run.folder / "adapter"), cases.rows)
    assert loss == pytest.approx(run.column("eval_loss")[-1], rel=1e-5)
    card = (run.folder / "adapter" / "README.md").read_text()
    assert str(cases.folder.parent) not in card and "optimizer.lr: 0.01" in card


def test_the_card_spells_out_control_and_bidirectional_characters(cases):
    pattern = "q_proj|\u202e\u200f\x9b"
    run = cases.train("llama", 1, "lora.init_from=null", f"lora.target_modules='.*({pattern})'", "train.max_steps=1")
    card = (run.folder / "adapter" / "README.md").read_text()
    assert r"q_proj|\u202E\u200F\x9B" in card and all(line.isprintable() for line in card.split("\n"))
