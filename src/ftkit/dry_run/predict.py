"""Predicting a run's memory as it is configured, and finding the settings to recommend."""

import gc
from dataclasses import dataclass

from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)

from ftkit.config.recipes import is_own_recipe
from ftkit.dry_run.job import Job
from ftkit.dry_run.lengths import Assumed
from ftkit.dry_run.search import COMFORTABLE, Alternative, Keys, alternatives, candidates, keys_of
from ftkit.dry_run.trace import Trace, trace_step
from ftkit.plan.footprint import footprint
from ftkit.plan.memory import memory_model
from ftkit.plan.plan import Plan

FITTING = 0.95  # of a rank's memory; the rest goes to the runtime and to gaps between tensors
# Of the configured run's time. The cost model knows least about the latencies that TP and CP add to every layer.
_WORTH_A_CHANGE, _WORTH_SPLITTING_LAYERS = 0.9, 0.7
_NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException, UnsupportedOperatorException)
_MOST_TRACES = 2  # of candidates; each takes as long as the first


@dataclass(frozen=True)
class Prediction:
    """The plan for one set of keys, and its trace. `capacity` is the bytes of memory that a rank has."""

    plan: Plan
    tokens: int  # in the largest micro-batch
    micro_batches: int
    trace: Trace | None  # None where the model's code reads the values of its activations
    capacity: int

    @property
    def peak(self) -> int:
        """In a step, or while the run generates."""
        return max(self.trace.peak, self.plan.generation.peak_bytes) if self.trace else self.plan.memory

    @property
    def worst_peak(self) -> int:
        """The peak on a rank whose experts get twice their share of the tokens under EP."""
        return self.peak + self.plan.routing_margin

    @property
    def fits(self) -> bool:
        return self.worst_peak <= FITTING * self.capacity

    @property
    def comfortable(self) -> bool:
        return self.worst_peak <= COMFORTABLE * self.capacity


@dataclass(frozen=True)
class DryRun:
    """All that `ftkit plan` reports. `overrides` are the keys that give the recommended plan."""

    job: Job
    configured: Prediction
    trainable_parameters: int
    recommended: Prediction | None  # None where nothing fits these ranks without changing the result
    overrides: Keys
    alternatives: tuple[Alternative, ...]


def dry_run(job: Job, configured: Prediction | None = None) -> DryRun:
    """Predict the run as it is configured, unless that prediction is given, and look for better settings."""
    configured = configured or predict(job)
    plan, recommended = configured.plan, _recommend(job, configured)
    return DryRun(
        job=job,
        configured=configured,
        trainable_parameters=int(sum(footprint(job.config, job.model, plan.targets, plan.dtype, plan.fast).trained)),
        recommended=recommended,
        overrides=keys_of(job, recommended.plan) if recommended else {},
        alternatives=() if recommended and not recommended.plan.layout.cpu_offload else tuple(alternatives(job)),
    )


def predict(job: Job) -> Prediction:
    """Plan a job, and trace its heaviest step."""
    plan, frozen_plans = job.plans()
    # Answers that the run will generate are taken to be as long as they may be.
    lengths = Assumed(job.work, job.lengths.source) if job.work.generates_examples else job.lengths
    heaviest = lengths.heaviest(job.config, plan)
    # A user's objective may do anything with a tensor's values, such as hand them to NumPy.
    untraceable = (RuntimeError, TypeError) if is_own_recipe(job.config.recipe) else _NEEDS_VALUES
    gc.freeze()  # a trace's many objects would have the collector walk through all of torch, again and again
    try:
        trace = trace_step(job, plan, frozen_plans, heaviest)
        trace.memory["activations"] += _vision_activations(job, plan, heaviest.tokens) + job.work.held_on(job.world)
    except untraceable:
        trace = None
    finally:
        gc.unfreeze()
    return Prediction(plan, heaviest.tokens, heaviest.micro_batches, trace, job.world.memory)


def _vision_activations(job: Job, plan: Plan, tokens: int) -> int:
    """Estimate the bytes of the vision encoder's activations. It reads its inputs' values, so it is not traced."""
    run = (job.config, job.model, plan.targets, plan.layout, plan.dtype, plan.fast, job.world)
    seeing, blind = (
        memory_model(*run, share).per_token(plan.recomputation) for share in (job.lengths.work.image_share, 0)
    )
    return int(tokens * (seeing - blind))


def _recommend(job: Job, configured: Prediction) -> Prediction | None:
    """Return the fastest settings that a trace confirms to fit, or None. The quick estimate proposes them."""
    own, plan = keys_of(job, configured.plan), configured.plan

    def is_worth_it(other: Plan) -> bool:
        splits_more = other.layout.tp > plan.layout.tp or other.layout.cp > plan.layout.cp
        share = _WORTH_SPLITTING_LAYERS if splits_more else _WORTH_A_CHANGE
        return not configured.comfortable or other.step_seconds < share * plan.step_seconds

    better = [each for each in candidates(job) if is_worth_it(each.plan) and each.keys != own]
    # If the fastest fails, the estimate is low for this model, and the one with the most room is the safest.
    for candidate in [*better[:1], *sorted(better[1:], key=lambda each: each.plan.memory)][:_MOST_TRACES]:
        if (prediction := predict(job.changed(candidate.keys))).fits:
            return prediction
    return configured if configured.fits else None
