"""What the function of a check is given, how it runs commands, and how it fails or skips."""

import json
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

MACHINE_FILE, TESTS_FILE = "machine.json", "gpu_tests.json"  # what the first two checks leave in the shared folder


class Failed(Exception):
    """The check found something wrong. The message is its detail."""


class Skipped(Exception):
    """The check cannot run on this machine. The message says why."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failed(otherwise)


@dataclass(frozen=True)
class Machine:
    """What the first check found."""

    gpus: int
    gpu_name: str
    gpu_gib: float


@dataclass(frozen=True)
class Context:
    folder: Path  # the check's own, which is deleted when it ends
    shared: Path  # for what later checks use too
    deadline: float  # in `time.monotonic()`'s seconds

    @property
    def machine(self) -> Machine:
        return Machine(**json.loads((self.shared / MACHINE_FILE).read_text()))

    @property
    def device(self) -> str:
        return "cuda" if self.machine.gpus else "cpu"


def run_python(*words: object) -> str:
    """Run this interpreter with `words`, and return what it wrote to stdout. Its stderr goes to the check's log."""
    print("$ python", shlex.join(map(str, words)), flush=True)
    done = subprocess.run([sys.executable, *map(str, words)], stdout=subprocess.PIPE, text=True, errors="replace")
    print(done.stdout, flush=True)
    done.check_returncode()
    return done.stdout


def ftkit(*words: object, ranks: int = 1) -> str:
    """Run `ftkit WORDS...` as a user would, under torchrun if there are several ranks."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return run_python(*(torchrun if ranks > 1 else []), "-m", "ftkit.cli.main", *words)
