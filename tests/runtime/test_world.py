"""Joining and leaving the world: what the ranks send each other, where they listen, and how they exit."""

import contextlib
import math
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from ftkit.runtime.world import join_world
from tests.support.processes import free_port, wait_until
from tests.support.ranks import TIMEOUT

_VALUES = [None, {3: (1.5, [True, math.inf]), "dict": {"tuple": "é\ud800"}, (1, 2): 2**64}]


def _gather_without_pickles():
    with join_world("cpu", timedelta(seconds=TIMEOUT)) as world:
        with mock.patch.object(dist, "all_gather_object", side_effect=AssertionError):
            gathered = world.all_gather(_VALUES[world.rank])
        with pytest.raises(TypeError):
            world.all_gather(Path())
    return gathered


def test_plain_values_arrive_as_they_were_sent_and_nothing_else_is_sent(ranks):
    assert ranks.run(2, _gather_without_pickles) == [_VALUES, _VALUES]


def _join_with_a_broken_backend():
    broken = mock.patch.object(dist, "all_reduce", side_effect=dist.DistBackendError("NCCL error: unhandled"))
    with pytest.raises(dist.DistBackendError, match="NCCL error"), broken, join_world("cpu", timedelta(seconds=9)):
        raise AssertionError("the run began")


def test_a_broken_backend_fails_on_joining_with_its_own_error(ranks):
    ranks.run(1, _join_with_a_broken_backend)


_API = """
import sys, ftkit
with ftkit.lora_model(sys.argv[1], "train.self_check=off", "device=cpu") as model:
    model.step([{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 2)
"""


def _starve_gloo(process):
    """gloo's workers get the one core only when nothing else wants it, so they lag behind the main thread."""
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{process.pid}/task").iterdir():
            os.sched_setaffinity(int(thread.name), {min(os.sched_getaffinity(0))})
            if (thread / "comm").read_text().strip() == "pt_gloo_runloop":
                os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
    return process.poll()


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
@pytest.mark.parametrize("entry", ["command", "api"])
def test_ranks_exit_with_status_0_when_gloos_threads_lag(cases, entry):
    words = ["-c", _API, f"model.path={cases.model('llama')}"]
    if entry == "command":
        words = ["-m", "ftkit.run", *cases.overrides("llama")]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in "01":
            processes.append(subprocess.Popen([sys.executable, *words], env=os.environ | shared | {"RANK": rank}))
            stack.callback(processes[-1].kill)
        wait_until(lambda: None not in list(map(_starve_gloo, processes)))
        assert [process.returncode for process in processes] == [0, 0]
