"""DoRA, rsLoRA, LoRA+, patterns, adapted embeddings and modules trained whole, each against PEFT."""

import functools
import json
import shutil

import peft
import pytest
import tokenizers
import torch
import transformers
from peft.optimizers import create_loraplus_optimizer
from safetensors.torch import load_file, save_file

from ftkit.errors import UserError
from ftkit.runtime.seeds import derive_seed
from tests.support import oracle, variants
from tests.support.cases import BATCH_SIZE, STEPS, assert_same, make_row, standard_rows, write_rows
from tests.support.compiled import train_compiled
from tests.support.resuming import SCHEDULE, assert_identical, auto, died_after
from tests.support.variants import PROJECTIONS
from tests.support.zoo import VOCABULARY

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
full = pytest.mark.full

ENDS = ["embed_tokens", "lm_head"]
ATTENTION = PROJECTIONS[:4]
# The first pattern that matches counts, and PEFT's file has them sorted.
PATTERNS = {
    "rank_pattern": {r"1\.self_attn\.k_proj": 1, "k_proj|down_proj": 6},
    "alpha_pattern": {"v_proj": 3, r"layers\.0\.mlp\..*": 20.5},
}
KINDS = {
    "dora": {"use_dora": True, "use_rslora": True, "target_modules": [*PROJECTIONS[1:], *ENDS], **PATTERNS},
    "mixed": {"use_dora": True, "modules_to_save": ["k_proj", "input_layernorm"]},
    "ends": {"target_modules": ["q_proj", *ENDS], "use_rslora": True},
    "whole": {"modules_to_save": [*ENDS, "norm", "input_layernorm", "k_proj", "layers.0.mlp"]},
    "tied": {"modules_to_save": ENDS, "ensure_weight_tying": True},
    "head": {"modules_to_save": ["lm_head"]},
    "norms": {"modules_to_save": ["q_norm", "post_attention_layernorm"]},
    "sections": {"use_dora": True, "target_modules": ["qkv_proj", "o_proj"], "modules_to_save": ["gate_up_proj"]},
    "moe": {"target_modules": ATTENTION, "modules_to_save": ["layers.0.mlp", "layers.1.mlp.gate"]},
    "experts": {
        "target_modules": ATTENTION,
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
        "rank_pattern": {"gate_up_proj": 2},
        "alpha_pattern": {"experts.down_proj": 3},
    },
    "gpt2": {"use_dora": True, "target_modules": ["c_attn", "wte", "wpe"], "modules_to_save": ["c_fc", "ln_f"]},
    "bloom": {"use_dora": True, "target_modules": ["query_key_value", "word_embeddings", "lm_head"]},
    "bloom whole": {"target_modules": ["query_key_value"], "modules_to_save": ["word_embeddings", "dense"]},
}
ROWS = standard_rows()
ROWS[2]["input_ids"][1] = 0  # the padding token, whose row gets no gradient
TP, EVERYTHING = "parallel.tp=2", "lora.target_modules=[all-linear,embed_tokens,lm_head]"


@functools.cache
def start(cases, family, kind):
    adapter = variants.write_adapter(cases.model(family), cases.fresh_path(), **KINDS[kind])
    return f"lora.init_from={adapter}", variants.expected(cases.model(family), adapter, ROWS)


def reloaded_loss(cases, family, result, merged=False, rows=None):
    model = oracle.load_adapted(cases.model(family), result.folder / "adapter")
    if merged:
        model.merge_and_unload().save_pretrained(folder := cases.fresh_path())
        model = oracle.load_base(folder)
    return oracle.mean_loss(model, rows or cases.rows)


def slow(*values):
    return pytest.param(*values, marks=full)


@pytest.mark.parametrize(
    ("family", "kind", "size", "overrides"),
    [
        slow("llama_tied", "dora", 1, []),
        ("llama_tied", "dora", 2, ["train.micro_batch_tokens=40"]),
        ("llama_tied", "dora", 2, [TP]),
        slow("llama_tied", "whole", 2, ["train.micro_batch_tokens=40"]),
        ("llama_tied", "whole", 2, [TP]),
        slow("llama_tied", "whole", 4, [TP, "parallel.cpu_offload=true", "train.activation_checkpointing=true"]),
        slow("llama_tied", "dora", 4, [TP, "parallel.cp=2", "train.activation_checkpointing=selective"]),
        slow("llama_tied", "dora", 4, ["parallel.dp_replicate=2", "parallel.cpu_offload=true"]),
        slow("llama_tied", "tied", 2, [TP]),
        slow("llama_tied", "head", 2, ["parallel.cp=2"]),
        slow("gemma2", "ends", 2, [TP]),
        slow("qwen3", "norms", 2, [TP]),
        slow("phi3", "sections", 2, [TP]),
        slow("mixtral", "moe", 2, [TP]),
        slow("mixtral", "experts", 2, ["parallel.ep=2"]),
        slow("gpt2", "gpt2", 2, ["train.self_check=error"]),
        slow("bloom", "bloom", 2, []),
        slow("bloom", "bloom whole", 2, []),
    ],
)
def test_it_follows_peft_and_loads_in_peft(cases, family, kind, size, overrides):
    init, expected = start(cases, family, kind)
    validation = write_rows(cases.fresh_path(".jsonl"), ROWS)
    result = cases.train(family, size, init, f"dataset.val_path={validation}", *overrides, rows=ROWS)
    assert_same(result.outcome, expected)
    merges = kind in ("whole", "tied", "head")
    assert result.column("eval_loss") == pytest.approx([reloaded_loss(cases, family, result, merges, ROWS)], rel=1e-5)


@full
def test_it_compiles_once(cases):
    init, expected = start(cases, "llama_tied", "mixed")
    result, breaks = train_compiled(cases, "llama_tied", 1, init, "train.micro_batch_tokens=40", rows=ROWS)
    assert_same(result.outcome, expected)
    assert not breaks


@pytest.mark.parametrize("layout", [[], slow([TP])])
def test_dora_in_bfloat16_starts_as_the_base_model_and_its_magnitudes_move(cases, layout):
    new = ("lora.init_from=null", "model.dtype=bfloat16", EVERYTHING, "optimizer.lr=1e-4", *layout)
    plain, dora = (cases.train("llama_tied", 2, *new, f"lora.use_dora={each}") for each in ("false", "true"))
    assert dora.column("loss")[0] == pytest.approx(plain.column("loss")[0], rel=1e-4)
    base = oracle.load_base(cases.model("llama_tied"), torch.bfloat16)
    magnitudes = {key: each for key, each in dora.outcome.adapter.items() if "magnitude" in key}
    assert "`merge_and_unload` would change both" in (dora.folder / "adapter" / "README.md").read_text()
    assert len(magnitudes) == 2 * len(PROJECTIONS) + 2
    for key, magnitude in magnitudes.items():
        weight = base.get_submodule(key.removeprefix("base_model.model.").rpartition(".")[0]).weight.float()
        moved = (magnitude - weight.norm(dim=0 if "embed" in key else 1)).abs()
        assert 1e-5 < moved.max() < 4e-4, key  # three steps, all far below what bfloat16 resolves


@full
def test_dora_drops_out_as_peft_does(cases):
    """With one adapter and one example a step, both draw their mask first, and in the same shape."""
    for layer in ("layers.0.self_attn.o_proj", "lm_head"):
        options = {"use_dora": True, "target_modules": [layer], "lora_dropout": 0.3}
        adapter = variants.write_adapter(cases.model("llama_tied"), cases.fresh_path(), **options)
        rows = [make_row(9, 8, 0)]
        result = cases.train("llama_tied", 1, f"lora.init_from={adapter}", "lora.dropout=0.3", rows=rows)
        steps = iter(range(STEPS))

        def step_loss(model, rows, steps=steps):
            torch.manual_seed(derive_seed(0, "dropout", next(steps), 0))
            return oracle.next_token_loss(model, rows)

        assert_same(result.outcome, variants.expected(cases.model("llama_tied"), adapter, rows, step_loss=step_loss))


@pytest.mark.parametrize("layout", [(2, TP), slow((1,)), slow((2,))])
def test_lora_plus_follows_pefts_optimizer(cases, layout):
    adapter = variants.write_adapter(cases.model("llama"), cases.fresh_path(), use_dora=True)
    keys = (f"lora.init_from={adapter}", "optimizer.lora_plus_ratio=4", "optimizer.weight_decay=0")
    result = cases.train("llama", *layout, *keys, "optimizer.max_grad_norm=null")
    model = oracle.load_adapted(cases.model("llama"), adapter, is_trainable=True)
    optimizer = create_loraplus_optimizer(model, torch.optim.AdamW, lr=1e-2, loraplus_lr_ratio=4, eps=1e-4)
    for step in range(STEPS):
        oracle.next_token_loss(model, cases.rows[step * BATCH_SIZE :][:BATCH_SIZE]).backward()
        optimizer.step()
        optimizer.zero_grad()
    for key, tensor in peft.get_peft_model_state_dict(model).items():
        assert (result.outcome.adapter[key] - tensor).norm() <= 1e-4 * tensor.norm(), key


@full
def test_a_new_run_resumes_exactly_and_on_another_layout_and_refuses_a_change(cases):
    keys = (
        *SCHEDULE,
        "checkpoint.every_steps=2",
        "lora.init_from=null",
        "lora.use_dora=true",
        "lora.target_modules=[all-linear,embed_tokens]",
        "lora.rank_pattern={self_attn.v_proj:2,.*_proj:5}",
        "lora.alpha_pattern.mlp.up_proj=4",
        "lora.modules_to_save=[lm_head,norm,q_proj]",
        "optimizer.lora_plus_ratio=2",
    )
    unbroken = cases.train("llama_tied", 2, TP, *keys, f"dataset.val_path={cases.data}")
    keys += (f"dataset.val_path={cases.data}",)
    assert unbroken.outcome.adapter["base_model.model.model.layers.0.self_attn.v_proj.lora_A.weight"].shape == (2, 32)
    assert unbroken.column("eval_loss") == pytest.approx([reloaded_loss(cases, "llama_tied", unbroken)], rel=1e-5)
    assert_identical(cases.train("llama_tied", 2, TP, *keys, *auto(died_after(cases, unbroken, 2))), unbroken)
    assert_same(cases.train("llama_tied", 2, *keys, *auto(died_after(cases, unbroken, 4))).outcome, unbroken.outcome)
    assert_same(cases.train("llama_tied", 1, *keys).outcome, unbroken.outcome)
    stopped = auto(died_after(cases, unbroken, 2))
    for change in (
        "lora.use_dora=false",
        "lora.modules_to_save=[norm]",
        "lora.alpha_pattern={}",
        "model.quantization=nf4",
    ):
        with pytest.raises(UserError, match=f"Cannot resume .* {change.partition('=')[0]} was"):
            cases.train("llama_tied", 1, *keys, *stopped, change)


@full
@pytest.mark.parametrize("tie", ["false", "true"])
def test_added_tokens_get_rows_in_tables_that_are_trained_whole(cases, tie):
    base = shutil.copytree(cases.model("llama_tied"), cases.fresh_path())
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2").save_pretrained(base)
    rows = [make_row(12, 11, seed, [5, VOCABULARY, 7, VOCABULARY + 1]) for seed in range(BATCH_SIZE)]
    keys = (
        f"model.path={base}",
        f"dataset.val_path={write_rows(cases.fresh_path('.jsonl'), rows)}",
        "lora.init_from=null",
        "dataset.added_tokens=['<a>','<b>']",
        "lora.modules_to_save=[embed_tokens,lm_head]",
        f"lora.ensure_weight_tying={tie}",
    )
    result = cases.train("llama_tied", 4, TP, *keys, rows=rows)
    assert_same(cases.train("llama_tied", 1, *keys, rows=rows).outcome, result.outcome)
    model = oracle.load_base(base)
    model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    merged = peft.PeftModel.from_pretrained(model, result.folder / "adapter").merge_and_unload()
    assert result.column("eval_loss") == pytest.approx([oracle.mean_loss(merged, rows)], rel=1e-5)
    assert merged.config.tie_word_embeddings == (tie == "true")


@full
def test_towers_that_are_trained_whole_are_saved_for_peft(cases):
    result = cases.train("gemma3_vision", 2, "lora.init_from=null", "model.vision_encoder=full", "model.projector=full")
    config = json.loads((result.folder / "adapter" / "adapter_config.json").read_text())
    assert sorted(config["modules_to_save"]) == ["multi_modal_projector", "vision_tower"]
    loaded = oracle.load_adapted(cases.model("gemma3_vision"), result.folder / "adapter")
    torch.testing.assert_close(dict(peft.get_peft_model_state_dict(loaded)), result.outcome.adapter, rtol=0, atol=0)
    again = cases.train("gemma3_vision", 1, f"lora.init_from={result.folder}")
    assert again.outcome.adapter.keys() == result.outcome.adapter.keys()


def test_an_adapter_that_brings_other_frozen_embeddings_is_refused(cases):
    folder = shutil.copytree(start(cases, "llama_tied", "dora")[0].partition("=")[2], cases.fresh_path())
    tensors = load_file(folder / "adapter_model.safetensors")
    tensors["base_model.model.lm_head.base_layer.weight"][-1] += 0.1
    save_file(tensors, folder / "adapter_model.safetensors")
    with pytest.raises(UserError, match=r"its own values for the frozen lm_head\.weight"):
        cases.train("llama_tied", 1, f"lora.init_from={folder}")
