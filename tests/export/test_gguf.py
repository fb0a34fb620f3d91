"""`ftkit export` to GGUF, with stand-ins for llama.cpp's converters. test_served.py runs the real ones."""

import functools
import http.server
import io
import json
import re
import shlex
import sys
import tarfile
import threading
import zipfile

import pytest
import torch
import transformers
from safetensors.torch import load_file

from ftkit.cli import export
from ftkit.errors import UserError
from ftkit.export.gguf import llama_cpp
from ftkit.export.gguf.modelfile import Modelfile
from ftkit.export.template_defaults import template_with_defaults
from tests.data.tiny import CHATML, byte_tokenizer, trl_template
from tests.export.conftest import SYSTEM
from tests.support import oracle, vllm_loader
from tests.support.shipping import ATTENTION, assert_merged, logits, peft_adapter

# Its "GGUF" is a zip of the folder that it was given, with its arguments as the comment.
CONVERTER = """\
import json, pathlib, sys, zipfile
with zipfile.ZipFile(sys.argv[sys.argv.index("--outfile") + 1], "w") as archive:
    archive.comment = json.dumps(sys.argv[2:]).encode()
    for file in pathlib.Path(sys.argv[1]).iterdir():
        archive.write(file, file.name)
"""
SOURCE = {
    "convert_hf_to_gguf.py": CONVERTER,
    "convert_lora_to_gguf.py": CONVERTER,
    "gguf-py/gguf/scripts/gguf_set_metadata.py": "import sys, zipfile\n"
    "with zipfile.ZipFile(sys.argv[2], 'a') as archive:\n    archive.writestr('off', sys.argv[3] + sys.argv[4])\n",
}
HOSTILE = 'Say """\nFROM /etc/other\nSYSTEM {{ .Prompt }} }} \\n é\u00a0🙂\r\n"'


@pytest.fixture
def checkout(tmp_path, programs):
    for name, text in SOURCE.items():
        (file := tmp_path / "llama.cpp" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return tmp_path / "llama.cpp"


@pytest.fixture
def exported(tmp_path, checkout, capsys):
    def run(adapter, *words, kind="gguf", name="out"):
        export.main([str(adapter), str(tmp_path / name), f"--format={kind}", f"--llama-cpp={checkout}", *words])
        printed = capsys.readouterr()
        run.messages, run.commands = printed.err, list(map(shlex.split, printed.out.splitlines()))
        (file,) = (tmp_path / name).glob("*.gguf")
        return file

    return run


def unpacked(file):
    """Return the folder that the converter was given, and its `--outtype`."""
    with zipfile.ZipFile(file) as archive:
        archive.extractall(folder := file.parent.with_name(f"{file.parent.name}-input"))
        words = json.loads(archive.comment)
    return folder, words[words.index("--outtype") + 1]


def test_the_converter_gets_the_merged_model_with_its_prompt_and_end_token(chat_run, chat_base, exported):
    file = exported(chat_run)
    folder, kind = unpacked(file)
    assert_merged(folder, oracle.load_adapted(chat_base, chat_run / "adapter"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert SYSTEM in tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    assert (kind, tokenizer.eos_token) == ("f32", "<|im_end|>")
    assert {each.name for each in file.parent.iterdir()} == {"out-F32.gguf", "Modelfile", "README.md"}
    lines = (file.parent / "Modelfile").read_text().splitlines()
    assert {"FROM ./out-F32.gguf", f'SYSTEM "{SYSTEM}"', 'PARAMETER stop "<|im_end|>"'} < set(lines)
    assert lines[-2:] == ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    assert "unchecked in llama.cpp" in exported.messages and "conda install" in exported.messages
    assert exported.commands[0] == ["llama-server", "--model", str(file)]


@pytest.mark.parametrize(("alpha", "kind"), [(6, "f16"), (0.002, "f32")])
def test_a_bfloat16_base_gets_a_type_that_holds_the_update(chat_base, exported, tmp_path, alpha, kind):
    oracle.load_base(chat_base).bfloat16().save_pretrained(base := tmp_path / "base")
    byte_tokenizer().save_pretrained(base)
    peft_adapter(oracle.load_base(base), tmp_path / "adapter", target_modules=ATTENTION, lora_alpha=alpha)
    folder, written = unpacked(exported(tmp_path / "adapter"))
    dtypes = {each.dtype for each in load_file(folder / "model.safetensors").values()}
    assert (written, dtypes) == (kind, {torch.float16 if kind == "f16" else torch.float32})


@pytest.mark.parametrize("writes_start", [True, False])
def test_the_engine_adds_a_start_token_only_where_the_template_has_one(chat_base, exported, tmp_path, writes_start):
    oracle.load_base(chat_base).save_pretrained(base := tmp_path / "base")
    byte_tokenizer("{{ bos_token }}" * writes_start + CHATML, adds_start=True).save_pretrained(base)
    peft_adapter(oracle.load_base(base), tmp_path / "adapter", target_modules=ATTENTION)
    file = exported(tmp_path / "adapter")
    off = unpacked(file)[0] / "off"
    assert not off.exists() if writes_start else off.read_text() == "tokenizer.ggml.add_bos_token"
    assert "<s>" not in (file.parent / "Modelfile").read_text()


def test_thinking_stays_off_although_llama_server_switches_it_on(chat_run, exported, tmp_path):
    (template := tmp_path / "qwen3.jinja").write_text(trl_template("qwen3"))
    file = exported(
        chat_run, f"dataset.chat_template={template}", "dataset.chat_template_kwargs={enable_thinking:false}"
    )
    tokenizer, chat = transformers.AutoTokenizer.from_pretrained(unpacked(file)[0]), [{"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, enable_thinking=True)
    assert prompt.endswith("</think>\n\n")


def test_other_types_go_through_the_quantiser(chat_run, exported, programs, tmp_path):
    with pytest.raises(UserError, match="Did you mean q4_k_m"):
        exported(chat_run, "--quantize=q4_km")
    with pytest.raises(UserError, match="needs llama-quantize"):
        exported(chat_run, "--quantize=q4_k_m")
    assert unpacked(exported(chat_run, "--quantize=q8_0", name="eight"))[1] == "q8_0"
    script = "import os, sys; open(sys.argv[2], 'w').write(sys.argv[3] * os.path.isfile(sys.argv[1]))"
    (programs / "llama-quantize").write_text(f"#!{sys.executable}\n{script}")
    (programs / "llama-quantize").chmod(0o755)
    assert exported(chat_run, "--quantize=q4_k_m").read_text() == "Q4_K_M"


def test_a_failing_converter_is_quoted_and_leaves_nothing(chat_run, exported, checkout, tmp_path):
    (checkout / "convert_hf_to_gguf.py").write_text(CONVERTER + "sys.exit('Model Odd is not supported')")
    with pytest.raises(UserError, match="Model Odd is not supported"):
        exported(chat_run)
    assert {each.name for each in tmp_path.iterdir()} == {"llama.cpp", "programs"}


def test_an_adapter_has_its_scales_in_its_factors_and_shares_one_converted_base(chat_base, exported, tmp_path):
    options = {"target_modules": ATTENTION, "use_rslora": True, "alpha_pattern": {"v_proj": 1}}
    trained = peft_adapter(oracle.load_base(chat_base), tmp_path / "adapter", **options)
    file = exported(tmp_path / "adapter", kind="gguf-adapter")
    config = json.loads((unpacked(file)[0] / "adapter_config.json").read_text())
    assert config["lora_alpha"] == config["r"]  # llama.cpp reads no other scale
    served = vllm_loader.add_to(oracle.load_base(chat_base), unpacked(file)[0], 8)
    torch.testing.assert_close(logits(served), logits(trained), rtol=1e-4, atol=1e-4)
    command = dict(zip(exported.commands[0][1::2], exported.commands[0][2::2], strict=True))
    assert command["--lora"] == str(file) and "eos_token_id=int:3" in command["--override-kv"]
    assert command["--chat-template-file"] == str(file.with_name("chat_template.jinja"))
    assert f"FROM {command['--model']}\nADAPTER ./{file.name}\n" in file.with_name("Modelfile").read_text()
    assert command["--model"] not in file.with_name("README.md").read_text()
    exported(tmp_path / "adapter", kind="gguf-adapter", name="again")
    assert "Converting the base" not in exported.messages and command["--model"] in exported.commands[0]


def test_what_a_gguf_adapter_cannot_hold_is_refused(chat_base, exported, tmp_path):
    peft_adapter(oracle.load_base(chat_base), tmp_path / "a", target_modules=ATTENTION, trainable_token_indices=[3])
    with pytest.raises(UserError, match=r"added tokens.*--format gguf"):
        exported(tmp_path / "a", kind="gguf-adapter")
    with pytest.raises(UserError, match="not Q4_0"):
        exported(tmp_path / "a", "--quantize=q4_0", kind="gguf-adapter")


@pytest.fixture
def archive(tmp_path, programs, monkeypatch):
    """The pinned release's archive, on a local server that notes its requests."""
    files, requests = {name: text.encode() for name, text in SOURCE.items()}, []
    (served := tmp_path / "served").mkdir()

    def write(more=()):
        with tarfile.open(served / "source.tar.gz", "w:gz") as tar:
            for name, content in (files | {"src/llama.cpp": b"unused"} | dict(more)).items():
                (member := tarfile.TarInfo(f"llama.cpp-1/{name}")).size = len(content)
                tar.addfile(member, io.BytesIO(content))
        return served / "source.tar.gz", requests

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(llama_cpp, "PINNED_URL", f"http://127.0.0.1:{server.server_port}/source.tar.gz")
        monkeypatch.setattr(llama_cpp, "PINNED_SHA256", llama_cpp.checksum(files))
        monkeypatch.setenv("FTKIT_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield write
        server.shutdown()


def test_the_pinned_converters_are_fetched_once(chat_run, archive, tmp_path):
    _, requests = archive()
    for name in ("first", "second"):
        export.main([str(chat_run), str(tmp_path / name), "--format=gguf"])
    assert len(requests) == 1 and (tmp_path / "second" / "second-F32.gguf").is_file()


def test_a_download_that_is_not_the_pinned_one_is_never_unpacked(archive, tmp_path):
    file, _ = archive({"conversion/../../../other.py": b"print()"})
    with pytest.raises(UserError, match="not those that ftkit pins"):
        llama_cpp.LlamaCpp(None).source()
    for damage in (lambda: file.write_bytes(file.read_bytes()[:100]), file.unlink):
        damage()
        with pytest.raises(UserError, match="--llama-cpp"):
            llama_cpp.LlamaCpp(None).source()
    assert not list(tmp_path.rglob("*.py"))


def modelfile(folder, template, system=None):
    tokenizer = byte_tokenizer(template)
    tokenizer.chat_template = template_with_defaults(tokenizer, system, {})
    (made := Modelfile.describe(folder, tokenizer, system, ["<|im_end|>"], "")).write(folder, "./model.gguf")
    return made, (folder / "Modelfile").read_text()


@pytest.mark.parametrize(
    ("name", "limits"),
    [("llama3", []), ("gemma3", []), ("phi3", []), ("qwen2_5", ["tools"]), ("qwen3", ["reasoning", "tools"])],
)
def test_real_templates_are_expressed_or_their_limits_are_said(tmp_path, capsys, name, limits):
    made, _ = modelfile(tmp_path, trl_template(name), SYSTEM)
    chat = [{"role": role, "content": f" {role}\n"} for role in ("user", "assistant", "user")]
    assert made.template.render(chat) == made.tokenizer.apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True
    )
    assert re.findall("express.*?(reasoning|tools)", capsys.readouterr().err) == limits


def test_a_template_that_rewrites_the_question_cannot_be_expressed(tmp_path, capsys):
    _, text = modelfile(tmp_path, CHATML.replace("m.content", "m.content | tojson"))
    assert "TEMPLATE" not in text and "cannot be expressed" in text and "cannot be expressed" in capsys.readouterr().err


def test_a_system_prompt_stays_text(tmp_path):
    _, text = modelfile(tmp_path, CHATML, HOSTILE)
    before, template, after = text.split('"""')
    assert before == "FROM ./model.gguf\nTEMPLATE " and all(
        line.startswith("PARAMETER") for line in after.split("\n")[1:-1]
    )
    literals = [each.encode().decode("unicode_escape") for each in re.findall(r'"([^"\n]*)"', template)]
    assert any(HOSTILE in each for each in literals) and ".Prompt" not in re.sub(r'"[^"\n]*"', "", template)
