"""`ftkit doctor` through its real entry point."""

import os
import subprocess
import sys

import pytest

# Rank 0 alone gets a kernel that ignores its mask.
BROKEN = """
import torch
from ftkit.cli.main import main
from ftkit.kernels.attention import sdpa
sdpa.hidden_keys = lambda queries, keys, *_: torch.zeros(queries, keys, dtype=torch.bool)
main()
"""


def doctor(launcher, *flags):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *launcher, "doctor", *flags]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    rows = [(line[:26].strip(), line[26:41].strip(), line[41:]) for line in done.stdout.splitlines()[3:]]
    assert len(rows) == len({row[0] for row in rows}) > 0, done.stderr
    return done, {check: (result, detail) for check, result, detail in rows}


@pytest.mark.full
def test_a_broken_kernel_fails_and_nothing_else_does():
    done, rows = doctor(["-c", BROKEN], "--quick")
    assert done.returncode == 1 and "Failed: attention sdpa." in done.stderr and "Traceback" not in done.stderr
    assert "torch 2." in done.stdout and "2 × CPU" in done.stdout
    assert rows["attention sdpa"][0] == "failed" and "its output is off by" in rows["attention sdpa"][1]
    assert rows["attention flash"] == ("not available", "it trains only on cuda")
    assert rows["collectives"] == ("ok", "gloo, world size 2")
    assert rows["compile true"][0] == "skipped"
    assert {rows[check][0] for check in ("attention eager", "layout FSDP", "layout TP", "layout EP")} == {"ok"}


@pytest.mark.full
def test_under_torchrun_with_every_compile_mode():
    done, rows = doctor(["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=1", "-m", "ftkit.cli.main"])
    assert done.returncode == 0, done.stdout + done.stderr
    assert rows["layout TP"] == ("not available", "it needs an even number of ranks")
    assert {rows[f"compile {mode}"][0] for mode in ("true", "reduce-overhead", "max-autotune")} == {"ok"}
