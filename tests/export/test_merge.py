"""A merged model loads in plain transformers, and its logits are PEFT's with the adapter."""

import json
import shutil
import signal

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ftkit.checkpoint.conversions import Conversion
from ftkit.checkpoint.merged import change
from ftkit.cli import merge
from ftkit.errors import UserError
from ftkit.export import merge as merging
from ftkit.runtime import safetensors_files
from tests.data.tiny import VOCABULARY, byte_tokenizer
from tests.support import oracle
from tests.support.shipping import ATTENTION, assert_merged, everyday, logits, peft_adapter
from tests.support.zoo import LISTED, tiny_model

FAMILIES = (*LISTED, "gpt2", "gpt_neox", "mamba", "qwen2_moe", "ernie4_5_moe", "bert", "modernbert")
EMBEDDINGS = ["embed_tokens", "lm_head"]


def tensors_in(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def layout(folder):
    return {key: (tensor.shape, tensor.dtype) for key, tensor in tensors_in(folder).items()}


def config_of(folder, name="config.json"):
    return json.loads((folder / name).read_text())


@pytest.fixture
def merged(tmp_path, monkeypatch):
    monkeypatch.setattr(change, "_ELEMENTS", 700)  # so that every matrix takes several runs of rows

    def run(adapter, *words, name="out"):
        merge.main([str(adapter), str(tmp_path / name), *words])
        return tmp_path / name

    return run


@pytest.mark.parametrize("family", everyday(FAMILIES, FAMILIES.index("llama4"), FAMILIES.index("mixtral")))
def test_every_family_keeps_the_layout_of_its_files(cases, merged, family):
    out = merged(cases.adapter(family))
    assert_merged(out, oracle.load_adapted(cases.model(family), cases.adapter(family)))
    assert layout(out) == layout(cases.model(family)) and config_of(out) == config_of(cases.model(family))


@pytest.mark.parametrize(
    ("family", "options", "tied"),
    everyday(
        [
            ("llama", {"use_dora": True, "target_modules": ATTENTION + EMBEDDINGS}, False),
            ("gpt2", {"use_dora": True, "target_modules": ["c_attn"], "fan_in_fan_out": True}, True),
            (
                "llama",
                {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\..*o_proj": 20}},
                False,
            ),
            ("llama_tied", {"bias": "all", "modules_to_save": ["norm"]}, True),
            ("llama_tied", {"lora_bias": True}, True),
            ("llama_tied", {"modules_to_save": ["lm_head"]}, False),
            ("llama_tied", {"modules_to_save": EMBEDDINGS}, False),
            ("llama_tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
            ("llama_tied", {"target_modules": ["embed_tokens"]}, False),
            ("llama_tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
            ("llama_tied", {"trainable_token_indices": [5, 95]}, True),
            ("gemma3_vision", {"target_modules": ["embed_tokens", "q_proj"]}, False),
            ("mixtral", {"target_parameters": ["experts.down_proj"], "rank_pattern": {"down_proj": 2}}, False),
            ("qwen3_moe", {"target_modules": "all-linear"}, False),
        ],
        0,
        2,
        5,
    ),
    ids=str,
)
def test_pefts_options(cases, merged, tmp_path, family, options, tied):
    options = {"target_modules": ATTENTION} | options
    expected = peft_adapter(oracle.load_base(cases.model(family)), tmp_path / "adapter", **options)
    assert_merged(out := merged(tmp_path / "adapter"), expected)
    assert config_of(out)["tie_word_embeddings"] is tied


@pytest.mark.parametrize(
    ("family", "size", "options"),
    everyday(
        [
            ("llama_tied", 100, {"trainable_token_indices": [97, 98, 99]}),
            ("llama", 100, {"target_modules": ATTENTION + EMBEDDINGS}),
            ("llama_tied", 100, {"modules_to_save": EMBEDDINGS}),
            ("llama_tied", 90, {}),
        ],
        0,
    ),
)
def test_resized_embeddings(cases, merged, tmp_path, family, size, options):
    model = oracle.load_base(cases.model(family))
    model.resize_token_embeddings(size, mean_resizing=False)
    expected = peft_adapter(model, tmp_path / "adapter", **({"target_modules": ATTENTION} | options))
    assert_merged(out := merged(tmp_path / "adapter"), expected)
    assert config_of(out)["vocab_size"] == size


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.full
def test_experts_that_are_stored_transposed(merged, tmp_path, monkeypatch, traced):
    if traced:  # the way that any other rearrangement takes
        monkeypatch.setattr(Conversion, "view", None)
    text = LISTED["qwen3_moe"][1] | {"head_dim": 16, "moe_intermediate_size": 12}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
    config = transformers.AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(base := tmp_path / "base")
    stored = load_file(base / "model.safetensors")
    for key in (each for each in stored if ".experts." in each):
        wanted = (4, 32, 24) if key.endswith("gate_up_proj") else (4, 12, 32)
        stored[key] = stored[key] if stored[key].shape == wanted else stored[key].mT.contiguous()
    save_file(stored, base / "model.safetensors", {"format": "pt"})
    oracle.write_random_adapter(base, tmp_path / "adapter", target_modules=["q_proj"], lora_alpha=64)
    assert_merged(out := merged(tmp_path / "adapter"), oracle.load_adapted(base, tmp_path / "adapter"))
    assert layout(out) == layout(base)


@pytest.mark.full
def test_mxfp4_experts_are_widened_only_if_they_change(cases, merged, tmp_path):
    tensors = tensors_in(base := shutil.copytree(cases.model("gpt_oss"), tmp_path / "base"))
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file(tensors, tmp_path / "new", {"format": "pt"})
    (tmp_path / "new").replace(base / "model.safetensors")
    packed = {"quantization_config": {"quant_method": "mxfp4", "dequantize": True}}
    (base / "config.json").write_text(json.dumps(config_of(base) | packed))
    out = merged(cases.adapter("gpt_oss"), f"model.path={base}", "model.dtype=float32")
    assert_merged(out, peft.PeftModel.from_pretrained(oracle.load_base(base).float(), cases.adapter("gpt_oss")))
    assert "quantization_config" not in config_of(out) and layout(out) == layout(cases.model("gpt_oss"))

    peft_adapter(oracle.load_base(cases.model("gpt_oss")), tmp_path / "adapter", target_modules=ATTENTION)
    out = merged(tmp_path / "adapter", f"model.path={base}", name="packed")
    assert layout(out) == layout(base) and config_of(out) == config_of(base)


@pytest.mark.full
def test_an_older_adapter_with_a_pair_for_each_expert(cases, merged, tmp_path):
    weights, tensors = tensors_in(cases.model("mixtral")), {}
    for key in (each for each in weights if ".experts." in each):
        a, b = 0.1 * torch.randn(2, weights[key].shape[1]), 0.1 * torch.randn(len(weights[key]), 2)
        weights[key] = weights[key] + 3 * b @ a
        tensors |= {f"base_model.model.{key[:-6]}lora_{name}.weight": each for name, each in (("A", a), ("B", b))}
    peft.LoraConfig(r=2, lora_alpha=6, target_modules=["w1", "w2", "w3"]).save_pretrained(tmp_path / "adapter")
    save_file(tensors, tmp_path / "adapter" / "adapter_model.safetensors")
    torch.testing.assert_close(
        tensors_in(merged(tmp_path / "adapter", f"model.path={cases.model('mixtral')}")), weights
    )


@pytest.mark.full
def test_an_adapter_of_a_multimodal_models_language_model(cases, merged, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(cases.model("llama4"), attn_implementation="eager")
    expected = peft_adapter(model, tmp_path / "adapter", target_modules=ATTENTION)
    assert_merged(merged(tmp_path / "adapter"), expected)


def test_it_is_written_in_pieces_to_the_same_files_in_its_own_dtype(merged, tmp_path, monkeypatch, capsys):
    tiny_model("mixtral").bfloat16().save_pretrained(base := tmp_path / "base", max_shard_size="20KB")
    oracle.write_random_adapter(base, adapter := tmp_path / "adapter", lora_alpha=0.02)
    held, bytes_of = [], safetensors_files._bytes_of
    monkeypatch.setattr(safetensors_files, "_bytes_of", lambda piece: held.append(piece.numel()) or bytes_of(piece))
    out = merged(adapter, "model.dtype=bfloat16")
    assert layout(out) == layout(base)
    files = [[set(load_file(file)) for file in sorted(folder.glob("*.safetensors"))] for folder in (out, base)]
    assert files[0] == files[1] and len(files[0]) > 3
    assert max(held) == 32 * 48  # one matrix of one expert, which is less than the embeddings
    assert "model.dtype=bfloat16 is obeyed" in capsys.readouterr().err  # so small an update is mostly rounded away

    wide = merged(adapter, name="wide")
    assert "Writing float32" in capsys.readouterr().err
    assert_merged(wide, oracle.load_adapted(base, adapter))
    assert transformers.AutoModelForCausalLM.from_pretrained(wide).dtype == torch.float32


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen2", "mixtral"])  # qwen2's rows are no multiple of a block
def test_qlora_goes_into_the_base_that_it_was_trained_on(cases, merged, tmp_path, family):
    functional = pytest.importorskip("bitsandbytes.functional")
    adapter = shutil.copytree(cases.adapter(family), tmp_path / "adapter")
    (adapter / "ftkit.yaml").write_text("model: {quantization: nf4}\ndataset: {}\n")
    expected = oracle.load_adapted(cases.model(family), adapter)
    assert_merged(merged(adapter, "model.quantization=null", name="plain"), expected)
    for name, parameter in expected.named_parameters():
        if "_proj" in name and "lora_" not in name and parameter.ndim > 1:
            for matrix in parameter.data.view(-1, *parameter.shape[-2:]):
                packed = functional.quantize_4bit(matrix.flatten(), blocksize=64, quant_type="nf4")
                matrix.copy_(functional.dequantize_4bit(*packed).view_as(matrix))
    assert_merged(merged(adapter), expected)


def test_a_run_with_added_tokens_and_a_template_of_its_own(cases, merged, tmp_path):
    tiny_model("llama_tied", vocab_size=VOCABULARY).save_pretrained(base := tmp_path / "base")
    byte_tokenizer(template=None).save_pretrained(base)
    (base / "preprocessor_config.json").write_text("{}")
    transformers.GenerationConfig(eos_token_id=1, repetition_penalty=1.2).save_pretrained(base)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    (tmp_path / "own.jinja").write_text(template + "{% if add_generation_prompt %}assistant: {% endif %}")
    keys = (f"model.path={base}", "lora.init_from=null", f"dataset.chat_template={tmp_path / 'own.jinja'}")
    rows = [{"prompt": "a", "completion": "b"}] * 3
    run = cases.train("llama", 1, *keys, "dataset.added_tokens=['<end>']", rows=rows).folder

    model = oracle.load_base(base)
    model.resize_token_embeddings(VOCABULARY + 1, mean_resizing=False)
    assert_merged(out := merged(run), peft.PeftModel.from_pretrained(model, run / "adapter"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer("<end>")["input_ids"] == [VOCABULARY] and tokenizer.chat_template.startswith(template)
    generation = transformers.GenerationConfig.from_pretrained(out)
    assert generation.eos_token_id == [1, VOCABULARY] and generation.repetition_penalty == 1.2
    assert config_of(out)["tie_word_embeddings"] and (out / "preprocessor_config.json").exists()
    shutil.rmtree(run / "adapter")  # as in a run that is still going
    assert torch.equal(logits(oracle.load_base(merged(run, name="early"))), logits(oracle.load_base(out)))


def test_nothing_is_overwritten_or_left_half_written(cases, merged, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "mine").write_text("kept")
    with pytest.raises(UserError, match="never overwritten"):
        merged(cases.adapter("llama"))

    def full(*_, **__):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(merging, "write_tensors", full)
        merged(cases.adapter("llama"), name="new")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(merging, "write_tensors", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
        merged(cases.adapter("llama"), name="new")
    assert sorted(each.name for each in tmp_path.rglob("*")) == ["mine", "out"]
    (tmp_path / "empty").mkdir()
    assert (merged(cases.adapter("llama"), name="empty") / "model.safetensors").exists()


def test_refusals(cases, merged, tmp_path):
    adapter = shutil.copytree(cases.adapter("llama"), tmp_path / "adapter")
    options, tensors = config_of(adapter, "adapter_config.json"), load_file(adapter / "adapter_model.safetensors")
    first = min(tensors)
    for changed, stored, words, message in [
        ({}, tensors, [f"model.path={cases.model('qwen3')}"], "does not fit.*size mismatch"),
        ({}, {key: tensors[key] for key in tensors if key != first}, [], "lacks model.layers.0.mlp.down_proj.lora_A"),
        ({}, tensors | {"base_model.model.score.weight": torch.ones(2)}, [], "no place for score.weight"),
        ({}, tensors | {first: tensors[first] / 0}, [], "not finite"),
        ({"init_lora_weights": "pissa"}, tensors, [], "altered base weights"),
        ({"alora_invocation_tokens": [5]}, tensors, [], "alora_invocation_tokens"),
        ({"base_model_name_or_path": None}, tensors, [], "Set model.path"),
    ]:
        (adapter / "adapter_config.json").write_text(json.dumps(options | changed))
        save_file({key: each.clone() for key, each in stored.items()}, tmp_path / "new")
        (tmp_path / "new").replace(adapter / "adapter_model.safetensors")
        with pytest.raises(UserError, match=message):
            merged(adapter, *words)
    with pytest.raises(UserError, match="OUT is missing"):
        merge.main([str(adapter), "model.dtype=float32"])
    assert not (tmp_path / "out").exists()


def test_a_key_is_not_taken_for_a_folder_nor_a_sweeps_folder_for_a_key(cases, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(cases.adapter("llama"), "train.epochs=2")
    with pytest.raises(UserError, match="OUT is missing"):
        merge.main([str(cases.adapter("llama")), "output_dir=merged"])
    merge.main(["train.epochs=2", "merged"])
    assert sorted(each.name for each in tmp_path.iterdir()) == ["merged", "train.epochs=2"]
