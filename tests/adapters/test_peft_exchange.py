"""Adapters go to PEFT and come from it."""

import json
import shutil

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from ftkit.config.compose import compose
from ftkit.errors import UserError
from tests.data.tiny import byte_tokenizer
from tests.support import oracle
from tests.support.cases import BATCH_SIZE, STEPS, assert_same, make_row, write_rows
from tests.support.zoo import VOCABULARY, tiny_model


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": True},
        {"target_modules": r".*layers\.1\..*(k|down)_proj"},
        {"target_modules": ["k_proj", "o_proj"], "layers_to_transform": [1]},
    ],
    ids=["some of a fused group", "a pattern", "some layers"],
)
def test_anyones_adapter_is_continued(cases, options):
    oracle.write_random_adapter(cases.model("llama"), adapter := cases.fresh_path(), **options)
    result = cases.train("llama", 2, "parallel.tp=2", f"lora.init_from={adapter}")
    assert_same(result.outcome, oracle.train(cases.model("llama"), adapter, cases.rows, STEPS, BATCH_SIZE))
    loaded = peft.get_peft_model_state_dict(oracle.load_adapted(cases.model("llama"), result.folder / "adapter"))
    torch.testing.assert_close(dict(loaded), result.outcome.adapter, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["llama4", pytest.param("qwen3_moe", marks=pytest.mark.full)])
def test_a_new_adapter_starts_as_the_base_model_and_is_continued_from_its_run(cases, family):
    first = cases.train(family, 1, "lora.init_from=null", "model.projector=lora", f"dataset.val_path={cases.data}")
    base = oracle.mean_loss(oracle.load_base(cases.model(family)), cases.rows[:BATCH_SIZE])
    assert first.column("loss")[0] == pytest.approx(base, rel=1e-5)
    loaded = oracle.mean_loss(oracle.load_adapted(cases.model(family), first.folder / "adapter"), cases.rows)
    second = cases.train(family, 2, f"lora.init_from={first.folder}", "train.global_batch_size=13")
    assert [first.column("eval_loss")[0], second.column("loss")[0]] == pytest.approx([loaded] * 2, rel=1e-5)


def test_an_adapter_replaces_the_towers_of_a_preset(cases):
    config = compose(["model=llama4_scout", f"lora.init_from={cases.adapter('llama4')}"]).config
    assert (config.model.projector, compose(["model=llama4_scout"]).config.model.projector) == ("frozen", "lora")


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.full)])
def test_added_tokens_keep_the_heads_bias(cases, size):
    """One has a row in the model's tables, and one is past their end."""
    model, base = tiny_model("phi", vocab_size=261), cases.fresh_path()
    model.lm_head.bias.data.normal_(mean=2)
    model.save_pretrained(base)
    byte_tokenizer().save_pretrained(base)
    rows = [{"input_ids": ids, "labels": ids} for ids in ([5, 260, 6, 261, 7], [261, 260, 260, 9])]
    keys = (f"model.path={base}", "lora.init_from=null", "dataset.added_tokens=[Ahoy,Avast]", f"parallel.tp={size}")
    validation = f"dataset.val_path={write_rows(cases.fresh_path('.jsonl'), rows)}"
    result = cases.train("llama", size, *keys, validation, "train.self_check=error", rows=rows)
    model.resize_token_embeddings(262)
    loaded = peft.PeftModel.from_pretrained(model, result.folder / "adapter")
    assert result.column("eval_loss") == pytest.approx([oracle.mean_loss(loaded, rows)], rel=1e-5)


def test_dense_mlps_beside_frozen_experts_load_in_peft(cases):
    result = cases.train("qwen3_moe", 1, "lora.init_from=null", "lora.experts=false")
    loaded = peft.get_peft_model_state_dict(oracle.load_adapted(cases.model("qwen3_moe"), result.folder / "adapter"))
    assert loaded.keys() == result.outcome.adapter.keys() and any("mlp.gate_proj" in key for key in loaded)


@pytest.mark.parametrize(
    ("changes", "overrides", "message"),
    [
        ({"lora_bias": True}, [], "uses lora_bias"),
        ({}, ["lora.use_dora=true"], "has lora.use_dora=False"),
        ({}, ["lora.alpha_pattern={q_proj:2}"], "has lora.alpha_pattern={}"),
        ({"init_lora_weights": "pissa"}, [], "uses init_lora_weights=pissa"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, [], "the experts' down_proj alone"),
        ({"trainable_token_indices": [5]}, [], "it lacks .*trainable_tokens_delta"),
        ({}, ["lora.alpha=1"], "has lora.alpha=8"),
        ({}, ["lora.target_modules=[q_proj]"], "does not fit this run"),
    ],
)
def test_an_adapter_that_would_mean_something_else_is_refused(cases, changes, overrides, message):
    file = shutil.copytree(cases.adapter("llama"), cases.fresh_path()) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(UserError, match=message):
        cases.train("llama", 1, f"lora.init_from={file.parent}", *overrides)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", (1,)),
        pytest.param("llama_tied", (4, "parallel.tp=2"), marks=pytest.mark.full),
        pytest.param("gemma2", (2,), marks=pytest.mark.full),
        ("gemma4", (2, "parallel.tp=2")),
    ],
)
def test_added_tokens_train_reload_and_merge(cases, family, layout):
    base = shutil.copytree(cases.model(family), cases.fresh_path())
    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), eos_token="w2").save_pretrained(
        base
    )
    rows = [make_row(12, 11, seed, [5, VOCABULARY, 7, VOCABULARY + 1 - seed % 2]) for seed in range(BATCH_SIZE)]
    shared = (f"model.path={base}", f"dataset.val_path={write_rows(cases.fresh_path('.jsonl'), rows)}")
    first = cases.train(
        family, *layout, *shared, "lora.init_from=null", "dataset.added_tokens=['<a>','<b>','w7']", rows=rows
    )

    def reload(**options):
        model = oracle.load_base(base)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        return peft.PeftModel.from_pretrained(model, first.folder / "adapter", **options)

    tokenizer = transformers.AutoTokenizer.from_pretrained(first.folder / "adapter")
    assert tokenizer.convert_tokens_to_ids(["<a>", "<b>"]) == [VOCABULARY, VOCABULARY + 1]
    losses = [oracle.mean_loss(model, rows) for model in (reload(), reload().merge_and_unload())]
    assert losses == pytest.approx(first.column("eval_loss") * 2, rel=1e-5)

    sgd = ("optimizer.name=sgd", "optimizer.lr=1", "optimizer.weight_decay=0", "optimizer.max_grad_norm=null")
    second = cases.train(
        family, *layout, *shared, f"lora.init_from={first.folder}", *sgd, "train.max_steps=1", rows=rows
    )
    model, start = reload(is_trainable=True), load_file(first.folder / "adapter" / "adapter_model.safetensors")
    (sum(oracle.summed_loss(model, row) for row in rows) / oracle.label_count(rows)).backward()
    expected = {
        name.replace(".default", ""): each.grad for name, each in model.named_parameters() if each.requires_grad
    }
    assert any("trainable_tokens" in key for key in start)
    torch.testing.assert_close({key: start[key] - each for key, each in second.outcome.adapter.items()}, expected)
