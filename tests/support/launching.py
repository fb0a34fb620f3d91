"""Running the launch files in processes and network namespaces of the tests' own."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.processes import FAULTY_RECIPE
from tests.support.resuming import SCHEDULE

ROOT = Path(__file__).parents[2]
SETTINGS = (*SCHEDULE, "lora.dropout=0.2")


def activated(**more):
    """The variables of a shell in which the tests' Python environment is active."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"} | more


@contextlib.contextmanager
def launched(command, log, environment=()):
    """Yield the command's process, and kill it with its children afterwards."""
    with log.open("w") as file:
        options = {"env": activated(**dict(environment)), "stdout": file, "stderr": subprocess.STDOUT}
        process = psutil.Popen(list(map(str, command)), **options)
    try:
        yield process
    finally:
        kill_tree(process)
        process.wait()


def kill_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()


def faulty(cases, run, *words):
    """The keys of a run of `FAULTY_RECIPE` into `run`'s folder."""
    return cases.overrides("llama", *SETTINGS, f"recipe={FAULTY_RECIPE}", f"output_dir={run.folder}", *words)


def ip(command):
    """Run iproute2's `ip`, and return whether it worked. Network namespaces need root."""
    return bool(shutil.which("ip")) and not subprocess.run(["ip", *command.split()], capture_output=True).returncode
