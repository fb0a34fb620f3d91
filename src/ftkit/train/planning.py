"""A plan that has passed its self-check. What fails the check is ruled out, on all ranks, and the plan made again."""

import dataclasses
import warnings
from collections.abc import Callable
from functools import partial

from ftkit.adapters.targets import choose_targets, tower_surprises
from ftkit.errors import UserError
from ftkit.models.attention.kernel_check import kernel_mismatch
from ftkit.models.description import ModelDescription
from ftkit.models.grouped_check import grouped_mismatch
from ftkit.models.grouped_matmul import has_kernel
from ftkit.models.twin import describe_twin
from ftkit.plan.plan import Choice, Plan
from ftkit.plan.planner import FAST_PATH, GROUPED_KERNEL, make_plan
from ftkit.plan.workload import Workload
from ftkit.runtime import log
from ftkit.runtime.failure import is_out_of_memory
from ftkit.runtime.world import World
from ftkit.train.run import Run
from ftkit.train.self_check import twin_mismatch


def checked_plan(run: Run, model: ModelDescription, work: Workload) -> Plan:
    if run.checkpoint is not None:
        work = dataclasses.replace(work, done=run.checkpoint.manifest.progress)
    distrusted: dict[str, str] = {}
    targets = choose_targets(run.config.lora, run.config.model, model.candidates, work.added_tokens)
    typed = [name for name, origin in run.origins.items() if origin == "command line"]
    for warning in tower_surprises(run.config.model, typed, model.candidates, targets):
        log.warn(warning)
    while True:
        plan = make_plan(run.config, model, work, run.world, distrusted)
        if run.config.train.self_check == "off":
            return plan
        suspect, fault = _find_fault(run, model, plan)
        if fault is None:
            return plan.noting(Choice("self-check", "passed", "a shrunken twin agrees with transformers and PEFT"))
        if run.config.train.self_check == "error" or (suspect == FAST_PATH and not plan.fast):
            raise UserError(f"The self-check failed: {fault}. train.self_check=off would train without it.")
        if suspect is None and not plan.fast:
            log.warn(f"The self-check could not run: {fault}.")
            return plan.noting(Choice("self-check", "not run", fault))
        log.warn(f"The self-check failed: {fault}. Falling back.")
        distrusted[suspect or FAST_PATH] = fault


def _find_fault(run: Run, model: ModelDescription, plan: Plan) -> tuple[str | None, str | None]:
    """What is to blame, and what happened. Nothing is to blame where there is no twin to judge by."""
    device = run.world.device
    if plan.fast:
        job = (plan.attention, device, plan.dtype, model.sizes.head_size, model.attention_features, model.bidirectional)
        if fault := fault_on_any_rank(run.world, partial(kernel_mismatch, *job)):
            return plan.attention, f"in the {plan.attention} kernel, {fault}"
    if model.sizes.experts and plan.grouped_kernel:
        usable = has_kernel(device, plan.dtype)  # ranks may differ in this, and all must join the verdict
        if fault := fault_on_any_rank(run.world, lambda: grouped_mismatch(device, plan.dtype) if usable else None):
            return GROUPED_KERNEL, f"in the experts' grouped kernel, {fault}"
    twins = []
    if fault := fault_on_any_rank(
        run.world, lambda: twins.append(describe_twin(model, plan.layout.tp, plan.layout.ep))
    ):
        return None, f"the model cannot be shrunk into a twin ({fault})"
    if fault := fault_on_any_rank(run.world, partial(twin_mismatch, twins[0], plan, run.meshes(plan.layout), device)):
        ran = not fault.startswith("it raised")
        # On the plain path, the likeliest cause is that transformers' own kernels disagree on this model.
        suspect = FAST_PATH if plan.fast or plan.attention == "eager" else plan.attention
        return suspect if ran else None, f"on a shrunken twin of the model, {fault}"
    return None, None


def fault_on_any_rank(world: World, check: Callable[[], str | None]) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # they would be about the twin, and mislead
            fault = check()
    except Exception as error:  # an unknown model or device can raise anything, and that is a finding too
        if is_out_of_memory(error):
            raise
        fault = f"it raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return next(filter(None, world.gather(fault)), None)
