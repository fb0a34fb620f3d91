"""The default recipe, with the faults that TEST_FAULTS lists as [rank, step, kind]. Each happens once in a folder.

A step is counted from the start of the process. Step 0 is before the data is read, and "eval" the first validation
after a step.
"""

import json
import os
import resource
import signal
import time
from pathlib import Path

import torch.distributed as dist

import ftkit
from ftkit.checkpoint.folders import aside
from ftkit.config.manifest import checkpoint_name


def strike(config, moment):
    folder = Path(config.output_dir)
    for rank, step, kind in json.loads(os.environ["TEST_FAULTS"]):
        mark = folder.with_suffix(f".{kind}")
        if (rank, step) != (dist.get_rank(), moment) or mark.exists():
            continue
        if moment not in (0, 1, "eval") and config.checkpoint.every_steps == 1:
            while not (folder / "checkpoints" / checkpoint_name(moment - 1)).exists():
                time.sleep(0.01)
        mark.touch()
        if kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif kind == "raise":
            raise ZeroDivisionError("the first cause")
        elif kind == "full":  # a write past this size fails, as on a full disk
            resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
        elif kind == "blocked":
            aside(folder / "checkpoints" / checkpoint_name(moment)).touch()
        else:
            time.sleep({"slow": 2 * 60 * config.parallel.timeout_minutes, "hang": 3600}[kind])


class Faulty(ftkit.NextTokenLoss):
    @classmethod
    def check(cls, setup):
        strike(setup.config, 0)

    def __init__(self, context):
        self.config, self.steps = context.config, 0

    def open_step(self, examples, epoch):
        self.steps += epoch is not None
        if self.steps:
            strike(self.config, "eval" if epoch is None else self.steps)
        return examples


recipe = ftkit.Recipe(objective=Faulty)
