"""Training from torchtune's files."""

import sys

import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file

from ftkit.cli import run
from ftkit.cli.from_torchtune import main as from_torchtune
from ftkit.data import torchtune_rows
from tests.cli.test_run import start
from tests.data.tiny import VOCABULARY, byte_tokenizer
from tests.support import zoo
from tests.support.cases import Result, write_rows
from tests.support.torchtune_configs import RECIPES, changed, load_file_as_module, write_config

ROWS = [{"instruction": f"Add one to {n}.", "input": "", "output": str(n + 1)} for n in range(1, 9)]


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.full)])
def test_a_llama4_config_trains_with_only_paths_device_and_length_overridden(ranks, tmp_path, size):
    text = zoo.LISTED["llama4"][1]["text_config"] | {"vocab_size": VOCABULARY}
    zoo.tiny_model("llama4", text_config=text).save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    paths = {"model.path": tmp_path / "model", "dataset.path": write_rows(tmp_path / "rows.jsonl", ROWS)}
    words = [f"{key}={value}" for key, value in (paths | {"output_dir": tmp_path / "out"}).items()]
    ranks.run(size, run.main, ["--config", write_config(tmp_path), *words, "device=cpu", "train.max_steps=2"])

    result = Result(tmp_path / "out")
    answer = len(ROWS[0]["output"]) + 1  # the config's training on prompts went with its data set
    assert result.column("supervised_tokens") == [2 * size * answer] * 2 and result.column("lr") == [0, 1e-2]
    adapter = result.outcome.adapter
    assert {key.split(".")[-3] for key in adapter if "self_attn" in key} == {"q_proj", "o_proj"}
    assert all(tensor.any() for key, tensor in adapter.items() if "language_model" in key)
    assert any(".experts." in key for key in adapter) and any("projector" in key for key in adapter)


def test_rows_are_worded_as_torchtune_words_them():
    from torchtune.data import AlpacaToMessages

    for row in (ROWS[0], ROWS[0] | {"input": "In {words}."}):
        theirs = [{"role": each.role, "content": each.text_content} for each in AlpacaToMessages()(row)["messages"]]
        assert torchtune_rows.alpaca(row) == {"messages": theirs}
    row = torchtune_rows.cauldron({"texts": [{"user": "What?", "assistant": "A cat."}], "images": ["cat.png"]})
    assert [each["content"] for each in row["messages"]] == ["What?", "A cat."] and row["images"] == ["cat.png"]


@pytest.mark.full
def test_the_same_file_gives_the_adapter_that_torchtunes_own_recipe_gives(cases, tmp_path):
    sizes = {"vocab_size": zoo.VOCABULARY, "num_layers": 2, "num_heads": 4, "num_kv_heads": 2, "embed_dim": 32}
    sizes |= {"intermediate_dim": 48, "max_seq_len": 256, "rope_base": 10_000, "norm_eps": 1e-6}
    lora = {"lora_attn_modules": ["q_proj", "k_proj"], "apply_lora_to_mlp": True, "lora_rank": 4, "lora_alpha": 12}
    changes = {
        "model": {"_component_": "torchtune.models.llama3.lora_llama3", **lora, **sizes},
        "checkpointer.checkpoint_dir": str(cases.model("llama")),
        "checkpointer.checkpoint_files": ["model.safetensors"],
        "checkpointer.model_type": "LLAMA3",
        "dataset": {"_component_": "torchtune.datasets.alpaca_dataset", "train_on_input": False},
        "loss._component_": "torch.nn.CrossEntropyLoss",
        "optimizer.eps": 1e-4,
        "output_dir": str(tmp_path / "theirs"),
        # Thirteen rows make three steps of four an epoch, and one is left out.
        "batch_size": 2,
    } | {"epochs": 2, "clip_grad_norm": 0.5, "device": "cpu", "dtype": "fp32", "seed": 1}
    # Both read the same tokens.
    tokens = {"_component_": "tests.support.torchtune_configs.token_rows", "file": str(cases.data)}
    tokenizer = {"_component_": "types.SimpleNamespace", "pad_id": 0}
    config = OmegaConf.create(changed(changes | {"dataset": tokens, "tokenizer": tokenizer}))
    recipe = load_file_as_module(RECIPES / "lora_finetune_single_device.py").LoRAFinetuneRecipeSingleDevice(config)
    recipe.setup(config)
    torch.save({name: each.detach() for name, each in recipe.adapter_params.items()}, tmp_path / "theirs" / "first.pt")
    # On a CPU, saving merges the adapter into the weights that go on training.
    save, recipe.save_checkpoint = recipe.save_checkpoint, lambda epoch: None
    recipe.train()
    save(epoch=1)
    recipe.cleanup()

    from_torchtune([str(tmp_path / "theirs" / "first.pt"), str(tmp_path / "first")])
    done = start(sys.executable, "-m", "ftkit.cli.main", "from-torchtune", tmp_path / "theirs", tmp_path / "last")
    assert done.returncode == 0, done.stderr
    words = [f"dataset.path={cases.data}", f"lora.init_from={tmp_path / 'first'}", f"output_dir={tmp_path / 'ours'}"]
    run.main(["--config", write_config(tmp_path, changes), *words])
    ours = Result(tmp_path / "ours")
    assert ours.column("step")[-1] == recipe.global_step == 6
    expected = load_file(tmp_path / "last" / "adapter_model.safetensors")
    torch.testing.assert_close(ours.outcome.adapter, expected, atol=1e-5, rtol=0)


def test_converting_a_config_loads_neither_torch_nor_torchtune(tmp_path):
    done = start(sys.executable, "-X", "importtime", "-m", "ftkit.cli.main", "from-torchtune", write_config(tmp_path))
    assert done.returncode == 0 and "rank: 4" in done.stdout and "have no effect here" in done.stderr
    assert not {"torch", "torchtune"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
