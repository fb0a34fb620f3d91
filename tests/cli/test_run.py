"""The real entry points, as a user starts them."""

import http.server
import json
import os
import pty
import re
import socket
import subprocess
import sys
import threading

import pytest

from tests.support.cases import Result, assert_same

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]


def start(*command, **environment):
    return subprocess.run(command, capture_output=True, text=True, timeout=400, env=os.environ | environment)


def one_error(done):
    (message,) = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
    assert done.returncode != 0 and "src/ftkit" not in done.stderr
    return message


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        (["--help"], 0, "lora.rank=16"),
        (["--help"], 0, "train[:95%]"),
        (["--cfg", "job", "lora.rank=3"], 0, "rank: 3"),
        (["lora.rnak=3"], 2, "lora.rank?"),
    ],
)
def test_help_and_mistakes_come_without_torch(words, status, text):
    done = start(sys.executable, "-X", "importtime", "-m", "ftkit.run", *words)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status and text in done.stdout + done.stderr
    assert "hydra" in imported and "torch" not in imported and "Traceback" not in done.stderr


def test_torchrun_trains_and_the_saved_config_repeats_the_run(cases, tmp_path):
    words = cases.overrides(
        "llama", f"output_dir={tmp_path / 'first'}", "train.self_check=fallback", "profiler.enabled=true"
    )
    done = start(*TORCHRUN, "--nproc_per_node=2", "-m", "ftkit.run", *words)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("step 3/3  loss") == done.stderr.count("self-check") == 1 and "\x1b" not in done.stderr
    assert re.search(r"step 3/3  loss \S+  lr 1.00e-02  epoch 1.00  ", done.stderr)
    first = Result(tmp_path / "first")
    assert_same(first.outcome, cases.expected("llama"))
    assert "_LoraMatmul" in (first.folder / "profile" / "rank1.json").read_text()
    assert "micro_batch_tokens: auto" in (first.folder / "config.yaml").read_text()

    # This time on a terminal, which gets a bar.
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "ftkit.cli.main", "run", "--config", first.folder / "config.yaml"]
    process = subprocess.Popen(command, cwd=tmp_path, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    screen = b""
    with pytest.raises(OSError):  # reading ends so when the terminal closes
        while True:
            screen += os.read(ours, 4096)
    assert process.wait(60) == 0 and b"tokens/s" in screen and b"step 3/3  loss" not in screen
    (folder,) = (tmp_path / "runs").iterdir()
    assert_same(Result(folder).outcome, first.outcome)


OUT_OF_MEMORY = """
import ftkit, torch
class Greedy(ftkit.NextTokenLoss):
    @classmethod
    def check(cls, setup):
        if torch.distributed.get_rank() == 1:
            torch.empty(2**50)
        torch.distributed.barrier()
recipe = ftkit.Recipe(objective=Greedy)
"""


@pytest.mark.parametrize(
    "fault",
    ["a typo", *(pytest.param(each, marks=pytest.mark.full) for each in ("a broken line", "memory on one rank"))],
)
def test_ranks_end_with_one_message(cases, tmp_path, fault):
    (tmp_path / "rows.jsonl").write_text(cases.data.read_text() + '{"input_ids": [1,\n')
    (tmp_path / "greedy.py").write_text(OUT_OF_MEMORY)
    word, message = {
        "a typo": ("lora.rnak=1", "Did you mean lora.rank?"),
        "a broken line": (f"dataset.path={tmp_path / 'rows.jsonl'}", "rows.jsonl:14"),
        "memory on one rank": (f"recipe={tmp_path / 'greedy.py'}", "Out of memory. Try a smaller"),
    }[fault]
    assert message in one_error(
        start(*TORCHRUN, "--nproc_per_node=2", "-m", "ftkit.run", *cases.overrides("llama", word))
    )


@pytest.mark.full
def test_a_missing_file_is_a_users_mistake(cases):
    done = start(sys.executable, "-m", "ftkit.run", *cases.overrides("llama", "dataset.path=./nowhere.jsonl"))
    assert "nowhere.jsonl" in one_error(done) and done.returncode == 2 and "Traceback" not in done.stderr


class Hub(http.server.BaseHTTPRequestHandler):
    """Knows one model, and that one is gated: its listing is public and its files are not."""

    def do_GET(self):
        gated, commit = "/gated" in self.path, "a" * 40
        status, body = 401, {}
        if gated and self.path.startswith("/api/"):
            listing = [{"type": "file", "path": "config.json", "size": 2, "oid": commit}]
            status, body = (
                200,
                listing
                if "/tree/" in self.path
                else {"id": "org/gated", "sha": commit, "siblings": [{"rfilename": "config.json"}]},
            )
        self.send_response(status)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("model", "reachable", "message"),
    [
        ("org/missing", True, "no such model"),
        ("org/gated", True, "is gated"),
        ("org/any", False, "cannot be reached"),
        ("./my/local/model", True, "neither a folder nor a hub id"),
    ],
)
def test_a_model_that_cannot_be_had(model, reachable, message, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub, socket.socket() as deaf:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        deaf.bind(("127.0.0.1", 0))
        port = (hub.socket if reachable else deaf).getsockname()[1]
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        done = start(sys.executable, "-m", "ftkit.cli.main", "data", f"model.path={model}", **environment)
        hub.shutdown()
    assert message in one_error(done) and done.returncode == 2


@pytest.mark.full
def test_the_headline_command_on_eight_ranks(cases, tmp_path):
    words = ("recipe=lora_distributed", "model=llama4_scout", f"model.path={cases.model('llama4')}")
    done = start(
        *TORCHRUN,
        "--nproc_per_node=8",
        "-m",
        "ftkit.run",
        *words,
        f"dataset.path={cases.data}",
        f"output_dir={tmp_path}",
        "train.epochs=3",
        "device=cpu",
    )
    assert done.returncode == 0, done.stderr
    adapter = Result(tmp_path).outcome.adapter
    assert Result(tmp_path).column("lr") == pytest.approx([2e-5, 1.5e-5, 5e-6])  # the warm-up went with the data set
    assert all(any(part in key for key in adapter) for part in ("q_proj", "experts.lora_B", "multi_modal_projector"))
    assert not any(part in key for key in adapter for part in ("k_proj", "vision_model", "router"))
