"""`ftkit export --format vllm`: what vLLM's loader makes of the folder computes the logits that PEFT does."""

import json
import shlex
import sys
from pathlib import Path

import psutil
import pytest
import torch

from ftkit.cli import export
from ftkit.errors import UserError
from ftkit.export import vllm
from ftkit.export.check import checker
from tests.export.conftest import SYSTEM
from tests.support import oracle, vllm_loader, zoo
from tests.support.shipping import ATTENTION, everyday, logits, peft_adapter

pytestmark = pytest.mark.usefixtures("programs")
WITH_EXPERTS = (
    *("llama4", "mixtral", "gpt_oss", "nemotron_h", "llama4_interleaved", "qwen3_moe", "granitemoe", "qwen3_5_moe"),
    *("gemma4_moe", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "qwen2_moe", "qwen3_next", "lfm2_moe"),
    *("granitemoehybrid", "ernie4_5_moe"),
)


@pytest.fixture
def exported(tmp_path, capsys):
    def run(adapter, *words):
        export.main([str(adapter), str(tmp_path / "out"), "--format", "vllm", *words])
        printed = capsys.readouterr()
        run.messages = printed.err
        return tmp_path / "out", shlex.split(printed.out)

    return run


def assert_served(out, command, base, trained):
    served = vllm_loader.add_to(oracle.load_base(base), out, int(command[command.index("--max-lora-rank") + 1]))
    torch.testing.assert_close(logits(served), logits(trained), rtol=1e-4, atol=1e-4)
    assert (logits(served) - logits(oracle.load_base(base))).abs().max() > 0.01


@pytest.mark.parametrize("family", everyday(WITH_EXPERTS, 0, 1, 2))
def test_every_family_with_experts(cases, exported, family):
    base, adapter = cases.model(family), cases.adapter(family)
    out, command = exported(adapter)
    assert_served(out, command, base, oracle.load_adapted(base, adapter))
    assert command[:4] == ["vllm", "serve", str(base), "--enable-lora"] and f"out={out}" in command
    for text in (exported.messages, (out / "README.md").read_text()):
        assert ("router's score" in text) == family.startswith("llama4")


def test_llama_4s_experts_are_refused_where_vllm_would_serve_them(cases, exported, programs, tmp_path):
    (programs / "vllm").touch(0o755)
    with pytest.raises(UserError, match=r"router's score.*ftkit merge.*lora.experts=false"):
        exported(cases.adapter("llama4"))
    assert not (tmp_path / "out").exists()
    out, _ = exported(cases.adapter("llama4"), "--no-check")
    assert (out / "adapter_model.safetensors").is_file()


def test_qlora_is_served_on_the_unrounded_weights_only_if_that_is_asked_for(cases, exported, tmp_path):
    base = cases.model("llama")
    trained = peft_adapter(oracle.load_base(base), adapter := tmp_path / "adapter", target_modules=ATTENTION)
    (adapter / "ftkit.yaml").write_text("model: {quantization: nf4}\ndataset: {}\n")
    with pytest.raises(UserError, match=r"unrounded.*ftkit merge"):
        exported(adapter)
    assert_served(*exported(adapter, "model.quantization=null"), base, trained)


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "like"), [("qwen3_vl_moe", "qwen3_vl"), ("gemma4_text", "gemma4_moe"), ("qwen3_5_moe_text", "qwen3_5_moe")]
)
def test_other_classes_of_those_families(exported, tmp_path, monkeypatch, kind, like):
    settings = zoo.LISTED[like][1]
    text = settings["text_config"] | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    monkeypatch.setitem(zoo.LISTED, kind, (kind, text if kind.endswith("text") else settings | {"text_config": text}))
    zoo.tiny_model(kind).save_pretrained(base := tmp_path / "base")
    oracle.write_random_adapter(base, adapter := tmp_path / "adapter")
    assert_served(*exported(adapter), base, oracle.load_adapted(base, adapter))


def test_the_list_of_families_is_whole():
    configs = {name: zoo.tiny_config(name) for name in zoo.LISTED}
    routed = {name for name, config in configs.items() if "experts_per_tok" in str(config) or "moe" in name}
    assert routed <= set(WITH_EXPERTS)


def test_the_loader_cannot_read_llama_4s_adapter_as_peft_stores_it(cases, tmp_path):
    base = cases.model("llama4")
    with pytest.raises(KeyError, match=r"experts\.0\.gate_proj"):
        vllm_loader.add_to(oracle.load_base(base), cases.adapter("llama4"), 8)
    trained = peft_adapter(oracle.load_base(base), tmp_path, target_modules=r".*language_model.*\.q_proj")
    assert (logits(vllm_loader.add_to(oracle.load_base(base), tmp_path, 8)) - logits(trained)).abs().max() > 0.01


@pytest.mark.parametrize(
    ("family", "options", "flag"),
    everyday(
        [
            ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 9}, "alpha_pattern": {"v_proj": 1}}, "16"),
            ("llama", {"target_modules": ["embed_tokens", "lm_head"]}, "--enable-lora-embedding-modules"),
            ("llama4", {"target_modules": r".*(projector.linear_1|language.*k_proj)"}, "--enable-tower-connector-lora"),
            ("mixtral", {"target_parameters": ["experts.down_proj"]}, "8"),
            ("gpt_oss", {"target_parameters": ["experts.gate_up_proj"]}, "8"),
            ("nemotron_h", {"target_parameters": ["experts.up_proj"]}, "8"),
        ],
        *range(4),
    ),
)
def test_pefts_options(cases, exported, tmp_path, family, options, flag):
    base, options = cases.model(family), {"target_modules": ATTENTION} | options
    trained = peft_adapter(oracle.load_base(base), tmp_path / "adapter", **options)
    out, command = exported(tmp_path / "adapter")
    assert_served(out, command, base, trained)
    assert flag in command


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["norm"]}, "trained in full"),
        ({"trainable_token_indices": [3]}, "added tokens"),
    ],
)
def test_what_vllm_cannot_load_is_refused(cases, exported, tmp_path, options, cause):
    peft_adapter(oracle.load_base(cases.model("llama")), tmp_path / "adapter", target_modules=ATTENTION, **options)
    with pytest.raises(UserError, match=f"{cause}.*ftkit merge"):
        exported(tmp_path / "adapter")
    assert not (tmp_path / "out").exists()


def test_a_model_that_needs_several_gpus_gets_them(cases, exported, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(vllm, "_USUAL_GPU", (cases.model("llama") / "model.safetensors").stat().st_size / 2.5)
    assert "--tensor-parallel-size 4" in shlex.join(exported(cases.adapter("llama"))[1])


def test_without_vllm_the_export_is_unchecked_and_has_the_prompt(chat_run, exported):
    out, command = exported(chat_run)
    assert "unchecked in vLLM" in exported.messages and "pip install vllm" in exported.messages
    assert SYSTEM in Path(command[command.index("--chat-template") + 1]).read_text()
    assert command[command.index("--generation-config") + 1] == str(out)
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [1, 3]


@pytest.mark.parametrize(
    ("fault", "message"),
    [("", None), ("template", "tokens differ"), ("stop", "goes on after"), ("no start", "no room for the KV cache")],
)
def test_the_printed_command_is_started_asked_and_ended(chat_run, exported, programs, monkeypatch, fault, message):
    script = Path(vllm_loader.__file__).with_name("stand_in_vllm.py")
    (programs / "vllm").write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-P", str(script)])} "$@"\n')
    (programs / "vllm").chmod(0o755)
    monkeypatch.setenv("STAND_IN_FAULT", fault)
    monkeypatch.setenv("STAND_IN_PID", str(programs / "pid"))
    monkeypatch.setattr(checker, "_MOST_MEMORY", 0)  # as for Scout, whose answers no single device gives
    if message is None:
        exported(chat_run)
        assert "answers are unchecked" in exported.messages and "10 of 10 prompts have the same" in exported.messages
    else:
        with pytest.raises(UserError, match=message):
            exported(chat_run)
        assert [each.name for each in programs.parent.iterdir()] == ["programs"]
    assert not psutil.pid_exists(int((programs / "pid").read_text()))
