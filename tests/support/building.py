"""A model built as a run builds it, for tests that look inside a step. Call it on the ranks."""

import contextlib

from ftkit.config.compose import compose
from ftkit.data.prepare import prepare_data
from ftkit.models.description import describe_model
from ftkit.objectives.sft import NextTokenLoss
from ftkit.plan.workload import measure_workload
from ftkit.train.loading import load_network
from ftkit.train.planning import checked_plan
from ftkit.train.run import start_run
from ftkit.train.step import Stepper


@contextlib.contextmanager
def stepper_for(overrides):
    """Yields the stepper, and all the examples as one step."""
    with start_run(compose(overrides)) as run:
        model, data = describe_model(run.config.model), prepare_data(run.config, None)
        plan = checked_plan(run, model, measure_workload(run.config, data, None))
        stepper = Stepper(load_network(run, model, plan).train(), NextTokenLoss(), plan, run.meshes(plan.layout))
        yield stepper, {index: data.train[index] for index in range(len(data.train))}
