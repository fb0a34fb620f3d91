"""The answer of `ftkit plan`: the run as it is configured, and the settings to recommend."""

import dataclasses
import gc
from dataclasses import dataclass
from functools import partial

from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)

from ftkit.forecast.job import Job
from ftkit.forecast.objectives import opened
from ftkit.forecast.pace import step_seconds
from ftkit.forecast.search import COMFORTABLE, Alternative, Keys, alternatives, candidates, keys_of
from ftkit.forecast.trace import Trace, trace_step
from ftkit.plan.footprint import footprint
from ftkit.plan.memory import memory_model
from ftkit.plan.plan import Plan

FITTING = 0.95  # of a rank's memory; the rest goes to the runtime and to gaps between tensors
_WORTH_A_CHANGE = 0.9  # of the configured run's time, which is known only roughly
_MOST_TRACES = 2  # of candidates; each takes as long as the first


@dataclass(frozen=True)
class Prediction:
    plan: Plan
    tokens: int  # in the largest micro-batch
    micro_batches: int
    trace: Trace | None  # None where the model's code reads the values of its activations
    capacity: int

    @property
    def peak(self) -> int:
        return self.trace.peak if self.trace else self.plan.memory

    @property
    def fits(self) -> bool:
        return self.peak <= FITTING * self.capacity

    @property
    def comfortable(self) -> bool:
        return self.peak <= COMFORTABLE * self.capacity


@dataclass(frozen=True)
class Forecast:
    job: Job
    configured: Prediction
    trainable_parameters: int
    recommended: Prediction | None  # None where nothing fits these ranks without changing the result
    overrides: Keys
    alternatives: tuple[Alternative, ...]


def forecast(job: Job) -> Forecast:
    configured = predict(job)
    plan, recommended = configured.plan, _recommend(job, configured)
    return Forecast(
        job=job,
        configured=configured,
        trainable_parameters=int(sum(footprint(job.config, job.model, plan.targets, plan.dtype, plan.fast).trained)),
        recommended=recommended,
        overrides=keys_of(job, recommended.plan) if recommended else {},
        alternatives=() if recommended and not recommended.plan.layout.cpu_offload else tuple(alternatives(job)),
    )


def predict(job: Job) -> Prediction:
    plan, teacher_plan = job.plans()
    batch, micro_batches = job.lengths.heaviest(job.config, plan, partial(opened, job.config))
    gc.freeze()  # a trace's many objects would have the collector walk through all of torch, again and again
    try:
        trace = trace_step(job, plan, teacher_plan, dataclasses.replace(batch, images=None), micro_batches)
        trace.memory["activations"] += _vision_activations(job, plan, len(batch.input_ids))
    except (DataDependentOutputException, DynamicOutputShapeException, UnsupportedOperatorException):
        trace = None
    finally:
        gc.unfreeze()
    return Prediction(plan, len(batch.input_ids), micro_batches, trace, job.world.memory)


def _vision_activations(job: Job, plan: Plan, tokens: int) -> int:
    """Vision encoders choose patches by their values, which a trace lacks. So this part is the quick estimate's."""
    run = (job.config, job.model, plan.targets, plan.layout, plan.dtype, plan.fast, job.world)
    seeing, blind = (
        memory_model(*run, share).per_token(plan.recomputation) for share in (job.lengths.work.image_share, 0)
    )
    return int(tokens * (seeing - blind))


def _recommend(job: Job, configured: Prediction) -> Prediction | None:
    """The estimate proposes, and a trace confirms."""
    to_beat = _WORTH_A_CHANGE * step_seconds(job, configured.plan) if configured.comfortable else float("inf")
    own = keys_of(job, configured.plan)
    better = [each for each in candidates(job) if each.seconds < to_beat and each.keys != own]
    # If the fastest fails, the estimate is low for this model, and the one with the most room is the safest.
    for candidate in [*better[:1], *sorted(better[1:], key=lambda each: each.plan.memory)][:_MOST_TRACES]:
        if (prediction := predict(job.changed(candidate.keys))).fits:
            return prediction
    return configured if configured.fits else None
