"""Exports in real llama.cpp and Ollama, on a local port. CONTRIBUTING.md says how to install the two."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from ftkit.cli import export
from ftkit.errors import UserError
from ftkit.export.check.local_server import HOST, free_port, run_server
from ftkit.export.check.servers import run_ollama
from ftkit.export.gguf import modelfile, prompt_format
from ftkit.export.gguf.llama_cpp import LlamaCpp
from ftkit.export.template_defaults import template_with_defaults
from tests.data.tiny import CHATML, trl_template
from tests.export.conftest import ROWS
from tests.export.test_gguf import HOSTILE
from tests.support.zoo import tiny_model

pytestmark = pytest.mark.full
QUESTION = [{"role": "user", "content": ROWS[0]["prompt"]}]


@pytest.fixture(scope="module", autouse=True)
def _engines():
    llama = LlamaCpp.named(None)
    if missing := [name for name in ("llama-server", "llama-quantize", "ollama") if not llama.program(name)]:
        pytest.skip(f"needs {' and '.join(missing)} on the PATH")
    try:
        llama.source()
    except UserError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def run(cases, tmp_path_factory):
    """A tiny model that has learned to answer `yes`. The converter knows its tokenizer, which is SmolLM2's.

    The template, the end token and the system prompt are all the run's own.
    """
    base = tmp_path_factory.mktemp("base")
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(base)
    tiny_model("llama", vocab_size=len(tokenizer), hidden_size=64, intermediate_size=64).save_pretrained(base)
    (template := base / "own.txt").write_text(CHATML.replace("<|im_end|>", "<filename>"))
    keys = (
        f"model.path={base}",
        "lora.init_from=null",
        f"dataset.chat_template={template}",
        "dataset.system_prompt=Hm.",
    )
    learning = ("optimizer.lr=0.02", "train.max_steps=24", "train.epochs=24", "lora.train_chat_tokens=false")
    adapter = ("lora.target_modules=[all-linear,lm_head]", "lora.use_rslora=true")
    return cases.train("llama", 1, *keys, *learning, *adapter, rows=ROWS).folder


@pytest.mark.parametrize("words", ["--format=gguf", "--format=gguf --quantize=Q5_0", "--format=gguf-adapter"])
def test_a_plain_request_gets_the_trained_answer(run, tmp_path, capsys, words):
    export.main([str(run), str(out := tmp_path / "out"), *words.split()])
    printed = capsys.readouterr()
    for engine in ("llama.cpp", "Ollama"):
        assert f"In {engine}, 10 of 10 prompts have the same tokens, 8 of 8 greedy answers" in printed.err
    body = {"model": "served", "messages": QUESTION, "temperature": 0, "max_tokens": 8}
    _, *words = shlex.split(printed.out.splitlines()[0])
    port, program = free_port(), LlamaCpp.named(None).program("llama-server")
    command = [program, *words, "--host", HOST, "--port", str(port), "--threads", "1"]
    for serving in (
        run_server(command, port, "/health", os.environ),
        run_ollama(shutil.which("ollama"), out, "served"),
    ):
        with serving as server:
            choice = server.post("/v1/chat/completions", body)["choices"][0]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("yes", "stop")


def test_the_check_finds_the_base_models_template(run, tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_format.PromptFormat, "adapter_flags", lambda *_: [])
    with pytest.raises(UserError, match=r"(?s)in llama\.cpp.*tokens differ"):
        export.main([str(run), str(tmp_path / "out"), "--format=gguf-adapter"])


def test_the_check_finds_a_lost_go_template(run, tmp_path, monkeypatch):
    monkeypatch.setattr("ftkit.export.gguf.go_template.GoTemplate.source", lambda *_, **__: "{{ .Prompt }}")
    with pytest.raises(UserError, match=r"(?s)in Ollama.*tokens differ"):
        export.main([str(run), str(tmp_path / "out"), "--format=gguf"])


def test_ollama_renders_real_templates_and_a_hostile_system_prompt_as_transformers_does(run, tmp_path):
    export.main([str(run), str(out := tmp_path / "out"), "--format=gguf", "--no-check"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "adapter")
    turns = [("user", " a {{ .System }}\n"), ("assistant", "\tb "), ("user", " é \n")]
    chat = [{"role": role, "content": text} for role, text in turns]
    with run_ollama(shutil.which("ollama"), out, "served") as server:
        for name, system in (("llama3", HOSTILE), ("gemma3", 'Say "a"\n\tthen b. '), ("qwen3", '"a'), ("phi3", None)):
            tokenizer.chat_template = trl_template(name)
            first = [{"role": "system", "content": system}] * bool(system)
            expected = tokenizer.apply_chat_template(first + chat, tokenize=False, add_generation_prompt=True)
            tokenizer.chat_template = template_with_defaults(tokenizer, system, {})
            modelfile.Modelfile.describe(out, tokenizer, system, ["</s>"], "").write(out, "./out-F32.gguf")
            own = {"OLLAMA_HOST": f"{HOST}:{server.port}", "HOME": str(tmp_path)}
            create = ["ollama", "create", name, "--file", out / "Modelfile"]
            subprocess.run(create, env=os.environ | own, check=True, capture_output=True)
            shown = server.post("/api/chat", {"model": name, "messages": chat, "_debug_render_only": True})
            assert shown["_debug_info"]["rendered_template"] == expected, name


@pytest.mark.timeout(3 * 3600)
def test_the_tutorials_model_is_within_a_point_when_served_in_eight_bits(tmp_path):
    if not (data := os.environ.get("FTKIT_BANKING77")):
        pytest.skip("needs FTKIT_BANKING77, a folder with banking77_train.csv and banking77_test.csv")
    script = Path(__file__).parents[2] / "benchmarks" / "served_accuracy.py"
    subprocess.run([sys.executable, script, data, tmp_path / "run"], check=True)
