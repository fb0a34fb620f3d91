"""Adapters that torchtune's own models computed and its own checkpointer saved."""

import importlib
import json
import os

import pytest
import torch
from peft import PeftModel
from torchtune.modules.peft import get_adapter_state_dict
from torchtune.training import FullModelHFCheckpointer
from transformers import MllamaConfig

from ftkit.cli.from_torchtune import main as from_torchtune
from ftkit.errors import UserError
from tests.support.torchtune_configs import RECIPES, load_file_as_module
from tests.support.zoo import LISTED, VOCABULARY, model_class, tiny_model

TOKENS = torch.arange(3, 14)[None]
SIZES = {"vocab_size": VOCABULARY, "num_layers": 2, "num_heads": 4, "num_kv_heads": 2, "embed_dim": 32}
SIZES |= {"intermediate_dim": 48, "max_seq_len": 256, "rope_base": 10_000, "norm_eps": 1e-6}
# torchtune caps Gemma 2's last hidden state, and transformers its logits. Caps this high make the two one model.
AS_IN_TORCHTUNE = {"sliding_window": 256, "rms_norm_eps": 1e-6}
AS_IN_TORCHTUNE |= {"final_logit_softcapping": 1e4, "attn_logit_softcapping": 1e4}
GEMMA2 = {"head_dim": 16, "query_pre_attn_scalar": 12, "hidden_capping_value": 1e4, "final_capping_value": 1e4}
# Our family: torchtune's family, its checkpointer's name for it, and its builder's further arguments.
FAMILIES = {
    "llama": ("llama3", "LLAMA3", {"apply_lora_to_output": True}),
    "mistral": ("mistral", "MISTRAL", {}),
    "qwen2": ("qwen2", "QWEN2", {"intermediate_dim": 45}),
    "gemma2": ("gemma2", "GEMMA2", GEMMA2),
    "phi3": ("phi3", "PHI4", {}),
}


def saved_by_torchtune(folder, family, modules, dora=False):
    """The transformers model, and torchtune's logits with the adapter that it saved in `folder`/run/epoch_0."""
    theirs, kind, arguments = FAMILIES[family]
    base = tiny_model(family, **AS_IN_TORCHTUNE).eval()
    for block in base.model.layers if family == "gemma2" else ():  # torchtune loads each of the two as the other
        block.pre_feedforward_layernorm.load_state_dict(block.post_feedforward_layernorm.state_dict())
    base.save_pretrained(folder / "base")
    builder = getattr(importlib.import_module(f"torchtune.models.{theirs}"), f"lora_{theirs}")
    model = builder(modules, True, lora_rank=3, lora_alpha=5, use_dora=dora, **SIZES | arguments).eval()
    checkpointer = FullModelHFCheckpointer(folder / "base", ["model.safetensors"], kind, folder / "run")
    assert not model.load_state_dict(checkpointer.load_checkpoint()["model"], strict=False).unexpected_keys
    adapter = get_adapter_state_dict(model.state_dict())
    for name, tensor in adapter.items():
        tensor.uniform_(0.5, 1.5) if name.endswith("magnitude") else tensor.normal_(std=0.1)
    settings = {"r": 3, "lora_alpha": 5, "target_modules": modules, "peft_type": "LORA"}
    checkpointer.save_checkpoint({"adapter": adapter, "adapter_config": settings}, epoch=0, adapter_only=True)
    with torch.no_grad():
        return base, model(TOKENS)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_are_torchtunes(tmp_path, family, dora):
    modules = ["q_proj", "v_proj"] if family == "phi3" else ["q_proj", "k_proj", "output_proj"]
    base, expected = saved_by_torchtune(tmp_path, family, modules, dora)
    assert (base(TOKENS).logits - expected).abs().max() > 0.05
    (tmp_path / "run" / "torchtune_config.yaml").write_text(
        f"model: {{lora_alpha: 5}}\ncheckpointer: {{checkpoint_dir: {tmp_path / 'base'}}}"
    )
    from_torchtune([str(tmp_path / "run"), str(tmp_path / "out")])
    adapted = PeftModel.from_pretrained(base, tmp_path / "out")
    assert adapted.peft_config["default"].base_model_name_or_path == str(tmp_path / "base")
    torch.testing.assert_close(adapted(TOKENS).logits, expected, atol=2e-4, rtol=0)


@pytest.mark.full
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_ftkit_trains_on_from_a_converted_adapter(cases, tmp_path, family):
    _, logits = saved_by_torchtune(tmp_path, family, ["q_proj", "v_proj"], dora=True)
    base = f"model.path={tmp_path / 'base'}"
    from_torchtune([str(tmp_path / "run" / "epoch_0"), str(tmp_path / "out"), base, "lora.alpha=5"])
    rows = [{"input_ids": TOKENS[0].tolist()}]
    result = cases.train(family, 1, base, f"lora.init_from={tmp_path / 'out'}", "train.max_steps=1", rows=rows)
    expected = torch.nn.functional.cross_entropy(logits[0, :-1], TOKENS[0, 1:]).item()
    assert result.column("loss") == pytest.approx([expected], rel=1e-4)


def merged_change(base, tensors, folder):
    base.save_pretrained(folder / "base")
    torch.save(tensors, folder / "adapter_model.pt")
    from_torchtune([str(folder), str(folder / "out"), f"model.path={folder / 'base'}", "lora.alpha=6"])
    before = {name: tensor.clone() for name, tensor in base.state_dict().items()}
    after = PeftModel.from_pretrained(base, folder / "out").merge_and_unload().state_dict()
    return {name: after[name] - before[name] for name in before if not torch.equal(after[name], before[name])}


def linear(name, outputs, inputs):
    return {f"{name}.lora_a.weight": torch.randn(3, inputs), f"{name}.lora_b.weight": torch.randn(outputs, 3)}


def change_of(tensors, name):
    return 2 * tensors[f"{name}.lora_b.weight"] @ tensors[f"{name}.lora_a.weight"]


def test_llama4s_experts(tmp_path):
    """torchtune 0.6.1 has no Llama 4. In later ones, an expert adds `x @ a @ b`, and no rows are reordered."""
    experts, query = "decoder.layers.1.mlp.experts.lora", "decoder.layers.0.attn.q_proj"
    tensors = linear(query, 32, 32) | linear(shared := "decoder.layers.1.mlp.shared_expert.w3", 48, 32)
    for name, (inputs, outputs) in {"gate": (32, 48), "up": (32, 48), "down": (48, 32)}.items():
        tensors |= {f"{experts}_{name}_a": torch.randn(8, inputs, 3), f"{experts}_{name}_b": torch.randn(8, 3, outputs)}
    gate, up, down = (2 * tensors[f"{experts}_{n}_a"] @ tensors[f"{experts}_{n}_b"] for n in ("gate", "up", "down"))
    layers = "language_model.model.layers"
    expected = {
        f"{layers}.0.self_attn.q_proj.weight": change_of(tensors, query),
        f"{layers}.1.feed_forward.shared_expert.up_proj.weight": change_of(tensors, shared),
        f"{layers}.1.feed_forward.experts.gate_up_proj": torch.cat([gate, up], dim=-1),
        f"{layers}.1.feed_forward.experts.down_proj": down,
    }
    torch.testing.assert_close(merged_change(tiny_model("llama4"), tensors, tmp_path), expected)


def test_llama_visions_layers_are_where_torchtune_puts_them(tmp_path):
    # The package around this file needs torchvision.
    conversion = load_file_as_module(RECIPES.parent / "torchtune/models/llama3_2_vision/_convert_weights.py")
    text = LISTED["llama"][1] | {"num_hidden_layers": 5, "cross_attention_layers": [1, 3]}
    vision = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_global_layers": 1}
    config = MllamaConfig(text_config=text, vision_config=vision | {"image_size": 28, "vision_output_dim": 64})
    shapes = {"decoder.layers.2.attn.k_proj": (16, 32), "decoder.layers.2.fusion_layer.attn.q_proj": (32, 32)}
    shapes |= {"decoder.layers.1.fusion_layer.mlp.w2": (32, 48), "encoder.clip.layers.0.attn.q_proj": (32, 32)}
    shapes |= {"encoder.projection.layers.0.mlp.w1": (16, 32), "encoder.projection.output": (32, 64)}
    tensors = {key: value for name, shape in shapes.items() for key, value in linear(name, *shape).items()}
    changes = {f"{name}.weight": change_of(tensors, name) for name in shapes}
    theirs = conversion.llama3_vision_tune_to_hf(changes, 4, 2, 32, cross_attention_layers=[1, 3])
    expected = {
        f"model.{name.replace('language_model.model', 'language_model')}": each for name, each in theirs.items()
    }
    torch.testing.assert_close(merged_change(model_class(config)(config), tensors, tmp_path), expected)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_bad_input_writes_and_runs_nothing(cases, tmp_path):
    file, out, base = tmp_path / "adapter_model.pt", tmp_path / "out", f"model.path={cases.model('llama')}"
    fitting = linear("layers.0.attn.q_proj", 32, 32)
    for content, words, message in [
        ({"lora_a": MakesAFolder(str(out))}, [], "runs no code"),
        ({"weight": torch.ones(1)}, [], "holds no adapter"),
        (fitting, [base], "lora.alpha="),
        (fitting, ["lora.alpha=2"], "model.path="),
        (fitting, ["lora.rank=2"], "does not apply"),
        (fitting | {"norm.scale": torch.ones(32)}, [base, "lora.alpha=2"], "norm.scale"),
        (linear("layers.0.attn.q_proj", 64, 32), [base, "lora.alpha=2"], "does not fit"),
        (linear("layers.9.attn.q_proj", 32, 32), [base, "lora.alpha=2"], "does not fit"),
    ]:
        torch.save(content, file)
        with pytest.raises(UserError, match=message):
            from_torchtune([str(file), str(out), *words])
        assert not out.exists()
    (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_alpha": 2}))
    with pytest.raises(UserError, match="already exists"):
        from_torchtune([str(file), str(tmp_path), base])


def test_neither_the_working_folder_nor_a_file_beside_the_result_is_replaced(cases, tmp_path, monkeypatch):
    torch.save(linear("layers.0.attn.q_proj", 32, 32), file := tmp_path / "adapter_model.pt")
    keys = [f"model.path={cases.model('llama')}", "lora.alpha=2"]
    for name in ("here", ".out.partial", ".out.old"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(UserError, match="working folder"):
        from_torchtune([str(file), ".", *keys])
    from_torchtune([str(file), "../out", *keys])
    assert {each.name for each in tmp_path.iterdir()} == {file.name, "here", ".out.partial", ".out.old", "out"}
