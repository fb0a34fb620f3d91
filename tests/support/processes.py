"""Whole runs in processes of their own, for tests that signal them or read how they end."""

import json
import multiprocessing
import os
import socket
import time
from pathlib import Path

import torch

from ftkit.cli.run import main
from ftkit.runtime.failure import run_and_exit
from tests.support.ranks import TIMEOUT

FAULTY_RECIPE = Path(__file__).with_name("faulty_recipe.py")

_CONTEXT = multiprocessing.get_context("forkserver")  # the server of the pool of ranks


def faults(*entries):
    """The environment for `FAULTY_RECIPE`."""
    return {"TEST_FAULTS": json.dumps(entries)}


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _rank(words, environment, log, folder):
    os.environ.update(environment)
    os.chdir(folder)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    torch.set_num_threads(1)
    run_and_exit(lambda: main(words))


class Nodes:
    """One rank on each, with no launcher: nothing but ftkit itself ends them."""

    def __init__(self, folder, size, words, environment=(), own_folders=False):
        folder.mkdir()
        self.logs, self.processes = [folder / f"rank{rank}.log" for rank in range(size)], []
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
        shared |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", **dict(environment)}
        for rank, log in enumerate(self.logs):
            (cwd := folder / str(rank if own_folders else 0)).mkdir(exist_ok=True)
            own = words[rank] if isinstance(words, dict) else words
            arguments = (own, {**os.environ, **shared, "RANK": str(rank)}, log, cwd)
            self.processes.append(_CONTEXT.Process(target=_rank, args=arguments))
            self.processes[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()

    def wait(self):
        """Each rank's exit status."""
        wait_until(lambda: not any(process.is_alive() for process in self.processes))
        return [process.exitcode for process in self.processes]

    def said(self, rank=0):
        return self.logs[rank].read_text()
