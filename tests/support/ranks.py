"""Runs any function on several real gloo ranks. A group of each size is started once and serves many tests."""

import functools
import gc
import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from ftkit.errors import UserError
from ftkit.train import run

TIMEOUT = 240

# Ranks are forked from one process that has already paid for the imports.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preloaded"])


def _serve(rank, size, store, environment, pipe):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=TIMEOUT), size, rank)
    # Each gloo group has a thread that wakes a hundred times a second, so runs on one layout share theirs.
    run.build_meshes = functools.cache(run.build_meshes)
    while True:
        function, args = pipe.recv()
        try:
            pipe.send(("result", function(*args)))
        except UserError as error:
            pipe.send(("refused", str(error)))
        except BaseException:
            pipe.send(("crashed", f"rank {rank}:\n{traceback.format_exc()}"))
        gc.collect(1)


class _Group:
    def __init__(self, size):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes, self.calls = [], [], 0
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            arguments = (rank, size, f"{self.folder.name}/store", dict(os.environ), theirs)
            self.processes.append(_CONTEXT.Process(target=_serve, args=arguments))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def send(self, number):
        for process in self.processes:
            os.kill(process.pid, number)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


class Ranks:
    def __init__(self):
        self.groups = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for group in self.groups.values():
            group.close()

    def run(self, size, function, *args):
        """Each rank's result. `function` must be importable, and a `UserError` on any rank is raised here."""
        group = self.groups.pop(size, None) or _Group(size)
        try:
            group.send(signal.SIGCONT)
            results = self._collect(group, function, args)
        except BaseException:
            group.close()  # the other ranks may be waiting in a collective
            raise
        group.calls += 1
        if group.calls < 30:  # each run leaves some memory behind
            group.send(signal.SIGSTOP)  # gloo's idle threads would take a tenth of a core for each rank
            self.groups[size] = group
        else:
            group.close()
        return results

    @staticmethod
    def _collect(group, function, args):
        for pipe in group.pipes:
            pipe.send((function, args))
        results, deadline = {}, time.monotonic() + TIMEOUT
        while waiting := [pipe for pipe in group.pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            assert ready, f"{len(waiting)} ranks gave no answer in {TIMEOUT} s"
            for pipe in ready:
                try:
                    outcome, results[pipe] = pipe.recv()
                except EOFError:
                    (process := group.processes[group.pipes.index(pipe)]).join(5)
                    raise AssertionError(f"rank {group.pipes.index(pipe)} ended with {process.exitcode}") from None
                if outcome == "refused":
                    raise UserError(results[pipe])
                assert outcome == "result", results[pipe]
        return [results[pipe] for pipe in group.pipes]
