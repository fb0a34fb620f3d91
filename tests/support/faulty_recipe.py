"""The default recipe, with the faults that TEST_FAULTS lists as [rank, step, kind]. Each happens once in a folder.

A step is counted from the start of the process. Step 0 is before the data is read, and "eval" the first validation.
"""

import json
import os
import resource
import signal
import time

from ftkit.checkpoint.folders import aside
from ftkit.config.manifest import checkpoint_name
from ftkit.data.prepare import prepare_data
from ftkit.models.description import describe_model
from ftkit.objectives.sft import NextTokenLoss
from ftkit.plan.workload import measure_workload
from ftkit.train.loading import check_data, load_network
from ftkit.train.loop import train
from ftkit.train.planning import checked_plan


def strike(run, moment):
    for rank, step, kind in json.loads(os.environ["TEST_FAULTS"]):
        mark = run.output.folder.with_suffix(f".{kind}")
        if (rank, step) != (run.world.rank, moment) or mark.exists():
            continue
        if moment not in (0, 1, "eval") and run.config.checkpoint.every_steps == 1:
            while not (run.output.folder / "checkpoints" / checkpoint_name(moment - 1)).exists():
                time.sleep(0.01)
        mark.touch()
        if kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif kind == "raise":
            raise ZeroDivisionError("the first cause")
        elif kind == "full":  # a write past this size fails, as on a full disk
            resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
        elif kind == "blocked":
            aside(run.output.folder / "checkpoints" / checkpoint_name(moment)).touch()
        else:
            time.sleep({"slow": 2 * 60 * run.config.parallel.timeout_minutes, "hang": 3600}[kind])


def main(run):
    class Faulty(NextTokenLoss):
        steps = 0

        def count(self, examples):
            self.steps += network.training
            strike(run, self.steps if network.training else "eval")
            return super().count(examples)

    strike(run, 0)
    model, data = describe_model(run.config.model), prepare_data(run.config, None)
    check_data(run, data)
    plan = checked_plan(run, model, measure_workload(run.config, data, None))
    network = load_network(run, model, plan)
    train(run, plan, network, Faulty(), data, None)
