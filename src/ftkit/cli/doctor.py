"""`ftkit doctor`: whether this machine's kernels, compiler and collectives give the plain path's results."""

import argparse
import contextlib
import importlib.metadata
import os
import platform
import socket
import subprocess
import sys
from collections.abc import Iterator
from datetime import timedelta

from ftkit.runtime import log
from ftkit.runtime.failure import CRASH, Ending

_PACKAGES = ("ftkit", "torch", "transformers", "peft", "triton", "flash-attn")
_TIMEOUT = timedelta(minutes=5)  # a rank may wait for another one's compiler
_CPU_RANKS = 2


def main(argv: list[str]) -> None:
    """Run the checks, and print their results."""
    description = "Check each attention backend, layout and compile mode on this machine. It downloads nothing."
    parser = argparse.ArgumentParser("ftkit doctor", description=description)
    parser.add_argument("--quick", action="store_true", help="skip the checks that compile")
    quick = parser.parse_args(argv).quick
    # torch comes in only now, so that help answers at once.
    from ftkit.runtime.device import accelerator_count, device_name
    from ftkit.runtime.world import join_world
    from ftkit.train.selfcheck.doctor import Diagnosis

    with _ranks(accelerator_count() or _CPU_RANKS, argv), join_world("auto", _TIMEOUT) as world:
        devices = sorted(set(world.all_gather(device_name(world.device))))
        if log.is_rank_zero():
            print(f"{_versions()}\n{world.size} × {' or '.join(devices)}\n")
        findings = []
        for finding in Diagnosis(world, _TIMEOUT, compiles=not quick).findings():
            findings.append(finding)
            if log.is_rank_zero():  # row by row, so that a check that hangs or crashes can be told
                print(f"{finding.check:<26}{finding.result:<15}{log.printable(finding.detail)}", flush=True)
    if log.is_rank_zero() and (failed := [each.check for each in findings if each.result == "failed"]):
        raise Ending(f"\nFailed: {', '.join(failed)}.", CRASH)


@contextlib.contextmanager
def _ranks(size: int, argv: list[str]) -> Iterator[None]:
    """Become rank 0 and start the others, unless torchrun has started them all."""
    if "RANK" in os.environ or size == 1:
        yield
        return
    with socket.create_server(("127.0.0.1", 0)) as free:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]))
    os.environ.update(RANK="0", WORLD_SIZE=str(size))
    command = [sys.executable, "-m", "ftkit.cli.main", "doctor", *argv]
    others = [subprocess.Popen(command, env=os.environ | {"RANK": str(rank)}) for rank in range(1, size)]
    try:
        yield
        for process in others:
            process.wait()
    finally:
        for process in others:
            process.kill()


def _versions() -> str:
    """Return the versions of Python and of the libraries that are installed."""
    found = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{package} {importlib.metadata.version(package)}")
    return ", ".join(found)
