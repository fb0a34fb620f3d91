"""The servers that an export is checked in: llama-server, Ollama and vLLM. Each gets the requests of a plain client."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ftkit.evaluate.server import as_sent
from ftkit.export.check.engine import CONTEXT, LIKELIEST, Ask, Engine, EngineFailed, Probe, Reply
from ftkit.export.check.local_server import HOST, LocalServer, free_port, run_server
from ftkit.export.gguf.llama_cpp import INSTALL
from ftkit.export.gguf.modelfile import MODELFILE, Modelfile

_OLLAMA_MODEL = "ftkit-check"


def llama_server_engine(program: str | None, words: Sequence[str], folder: Path) -> Engine:
    """`words` are the options that the user is given, with paths from `folder`."""

    @contextlib.contextmanager
    def start(_tokenizer: Any) -> Iterator[Ask]:
        port, environment = free_port(), _without("LLAMA_ARG_", "LLAMA_API_KEY")
        own = ["--host", HOST, "--port", str(port), "--ctx-size", str(CONTEXT), "--parallel", "1", "--jinja"]
        own += ["--threads", str(torch.get_num_threads())]
        with run_server([str(program), *words, *own], port, "/health", environment, folder) as server:
            yield lambda probe: _ask_llama_server(server, probe)

    return Engine("llama.cpp", start if program else None, INSTALL)


def _ask_llama_server(server: LocalServer, probe: Probe) -> Reply:
    """The answer is asked for with the server's own rendering of the chat, so that no parser takes it apart."""
    text = probe.prompt if isinstance(probe.prompt, str) else server.post("/apply-template", _chat(probe))["prompt"]
    tokens = server.post("/tokenize", {"content": text, "add_special": True, "parse_special": True})["tokens"]
    body = {"prompt": text, "n_predict": probe.max_new_tokens, "temperature": 0, "repeat_penalty": 1}
    found = server.post("/completion", body | {"return_tokens": True, "n_probs": LIKELIEST} | _bias(probe))
    places = found.get("completion_probabilities", ())
    likeliest = [{each["id"]: each["logprob"] for each in place["top_logprobs"]} for place in places]
    if [place["id"] for place in places] != found["tokens"]:  # it leaves out the first bytes of a character
        likeliest = []
    return Reply(tokens, found["tokens"], found["stop_type"] != "limit", found["tokens_evaluated"], likeliest)


def ollama_engine(folder: Path, modelfile: Modelfile) -> Engine:
    """It runs a server of its own on an empty store, so that the user's models and server are left alone."""
    program = shutil.which("ollama")

    @contextlib.contextmanager
    def start(tokenizer: Any) -> Iterator[Ask]:
        with run_ollama(str(program), folder, _OLLAMA_MODEL) as server:
            yield lambda probe: _ask_ollama(server, probe, modelfile, tokenizer)

    return Engine("Ollama", start if program else None, "Install it from https://ollama.com/download")


@contextlib.contextmanager
def run_ollama(program: str, folder: Path, name: str) -> Iterator[LocalServer]:
    """Run an Ollama whose only model is that of the Modelfile in `folder`. Its store lies beside that folder."""
    port = free_port()
    with tempfile.TemporaryDirectory(prefix=f".{folder.name[:100]}.partial-", dir=folder.parent) as home:
        own = {"HOME": home, "OLLAMA_MODELS": f"{home}/models", "OLLAMA_HOST": f"{HOST}:{port}", "OLLAMA_NO_CLOUD": "1"}
        environment = _without("OLLAMA_") | own
        with run_server([program, "serve"], port, "/api/version", environment) as server:
            create = [program, "create", name, "--file", str(folder / MODELFILE)]
            done = subprocess.run(create, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
            if done.returncode:
                raise EngineFailed(f"`ollama create` failed: {done.stderr.decode(errors='replace').strip()[-300:]}")
            yield server


def _ask_ollama(server: LocalServer, probe: Probe, modelfile: Modelfile, tokenizer: Any) -> Reply | None:
    """Ollama shows no token ids. It shows the prompt's text, and how many tokens it makes of that."""
    if probe.forced is not None or probe.tools or probe.switches:
        return None
    if not isinstance(probe.prompt, str) and not modelfile.expresses(probe.prompt):
        return None
    # The penalty is left to the Modelfile, unless the model itself asks for one.
    options = {"temperature": 0, "num_predict": probe.max_new_tokens, "num_ctx": CONTEXT}
    options["num_thread"] = torch.get_num_threads()
    options |= {"repeat_penalty": 1} if modelfile.sampling["repeat_penalty"] != 1 else {}
    request, text = {"model": _OLLAMA_MODEL, "stream": False, "options": options}, probe.prompt
    if not isinstance(probe.prompt, str):
        shown = server.post("/api/chat", request | {"messages": probe.prompt, "_debug_render_only": True})
        text = shown["_debug_info"]["rendered_template"]
    found = server.post("/api/generate", request | {"prompt": text, "raw": True})
    tokens = tokenizer.encode(modelfile.added_start + str(text), add_special_tokens=False)
    return Reply(tokens, found["response"], found["done_reason"] == "stop", found["prompt_eval_count"])


def vllm_engine(command: Sequence[str], name: str) -> Engine:
    """`command` is the one that the user is given, and `name` the adapter's in it."""
    program = shutil.which(command[0])

    @contextlib.contextmanager
    def start(_tokenizer: Any) -> Iterator[Ask]:
        port, environment = free_port(), _without("VLLM_API_KEY") | {"VLLM_NO_USAGE_STATS": "1"}
        own = ["--host", HOST, "--port", str(port), "--enforce-eager"]
        with run_server([str(program), *command[1:], *own], port, "/health", environment) as server:
            yield lambda probe: _ask_vllm(server, probe, name)

    return Engine("vLLM", start if program else None, "Install it with `pip install vllm`, where the model fits")


def _ask_vllm(server: LocalServer, probe: Probe, name: str) -> Reply:
    asked = {"prompt": probe.prompt} if isinstance(probe.prompt, str) else _chat(probe)
    tokens = server.post("/tokenize", asked | {"model": name})["tokens"]
    body = {"model": name, "prompt": tokens, "max_tokens": probe.max_new_tokens, "temperature": 0}
    body |= {"repetition_penalty": 1, "return_token_ids": True} | _bias(probe)
    choice = server.post("/v1/completions", body)["choices"][0]
    return Reply(tokens, choice["token_ids"], choice["finish_reason"] == "stop")


def _chat(probe: Probe) -> dict[str, Any]:
    assert not isinstance(probe.prompt, str)
    optional = {"tools": probe.tools, "chat_template_kwargs": probe.switches}
    return {"messages": list(map(as_sent, probe.prompt))} | {name: own for name, own in optional.items() if own}


def _bias(probe: Probe) -> dict[str, Any]:
    return {} if probe.forced is None else {"logit_bias": {str(probe.forced): 100}}


def _without(*prefixes: str) -> dict[str, str]:
    """Return the environment without the variables that would change the server's behaviour."""
    return {key: value for key, value in os.environ.items() if not key.startswith(prefixes)}
