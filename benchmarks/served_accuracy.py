"""The tutorial's accuracy in `ftkit eval`, and as llama.cpp and Ollama serve its GGUF export.

python benchmarks/served_accuracy.py DATA RUN [--steps N] [--rows N] [--quantize TYPE]

DATA holds banking77_train.csv and banking77_test.csv. The tutorial is trained into the folder RUN, unless that has an
adapter already. It ends with status 1 if a server is more than one point away.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ftkit.cli.merge import tidy_up_on_sigterm
from ftkit.export.check.local_server import HOST, free_port, run_server
from ftkit.export.check.servers import run_ollama
from ftkit.export.gguf.llama_cpp import LlamaCpp


def ftkit(*words: object) -> str:
    command = [sys.executable, "-m", "ftkit.cli.main", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--steps", type=int, help="train for fewer steps than the tutorial")
    parser.add_argument("--rows", type=int, help="score only the first test rows")
    parser.add_argument("--quantize", default="Q8_0")
    given = parser.parse_args()
    if not (given.run / "adapter").is_dir():
        keys = ["dataset=banking77", f"dataset.path={given.data / 'banking77_train.csv'}", f"output_dir={given.run}"]
        ftkit("run", *keys, "resume=auto", *([f"train.max_steps={given.steps}"] if given.steps else []))

    def accuracy(*words: str) -> float:
        rows = [f"dataset.split='[:{given.rows}]'"] if given.rows else []
        data = f"dataset.path={given.data / 'banking77_test.csv'}"
        return 100 * json.loads(ftkit("eval", given.run, data, *rows, "--generate", "--json", *words))["exact_match"]

    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "banking")
        printed = ftkit("export", given.run, out, "--format=gguf", f"--quantize={given.quantize}")
        found, port = {"ftkit eval": accuracy()}, free_port()
        program = str(LlamaCpp.named(None).program("llama-server"))
        command = [program, *shlex.split(printed.splitlines()[0])[1:], "--host", HOST, "--port", str(port)]
        with run_server(command, port, "/health", os.environ):
            found["llama.cpp"] = accuracy(f"--server=http://{HOST}:{port}")
        with run_ollama(str(shutil.which("ollama")), out, "banking") as server:
            found["Ollama"] = accuracy(f"--server=http://{HOST}:{server.port}")
    for name, value in found.items():
        print(f"{name:<12}{value:6.2f}%")
    sys.exit(any(abs(value - found["ftkit eval"]) > 1 for value in found.values()))


if __name__ == "__main__":
    with tidy_up_on_sigterm():
        main()
