"""Planning a run under the self-check. What fails the check is ruled out on all ranks, and the plan is made again."""

import contextlib
import dataclasses
import traceback
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
import transformers

from ftkit.adapters.quantisation.layers import held_formats
from ftkit.adapters.targets import choose_targets, tower_surprises
from ftkit.config.adapter_defaults import find_adapter, read_peft_config
from ftkit.errors import UserError
from ftkit.kernels import fla
from ftkit.kernels.grouped_matmul import has_kernel
from ftkit.models.description import ModelDescription
from ftkit.models.recurrent.kinds import GatedDeltaNet
from ftkit.plan.kernels import fused_head_size
from ftkit.plan.plan import Choice, Plan
from ftkit.plan.planner import FAST_PATH, GROUPED_KERNEL, STORED_FORMAT, make_plan
from ftkit.plan.workload import Workload
from ftkit.runtime import log
from ftkit.runtime.failure import is_out_of_memory
from ftkit.runtime.world import World
from ftkit.train.run import Run
from ftkit.train.selfcheck.attention import kernel_mismatch
from ftkit.train.selfcheck.dequantising import dequantising_mismatch
from ftkit.train.selfcheck.grouped_matmul import grouped_mismatch
from ftkit.train.selfcheck.recurrence import scan_mismatch
from ftkit.train.selfcheck.twin import describe_twin
from ftkit.train.selfcheck.twin_step import twin_mismatch

SELF_CHECK_FILE = "self_check.log"
_SLOW_PATH = (
    "The plain path runs one example at a time with the full logits, and without packing, shared prefixes or compile: "
    "on short examples it is several times slower, and it needs more memory."
)
# How long a rank that raised waits for the others, who may be stuck in a collective that it never joined.
_AGREEMENT = timedelta(minutes=2)


class Fault(NamedTuple):
    """What a check found."""

    summary: str
    traceback: str = ""  # if the check raised

    def within(self, place: str) -> "Fault":
        return self._replace(summary=f"{place}, {self.summary}")


def checked_plan(run: Run, model: ModelDescription, work: Workload) -> Plan:
    """Return a plan whose kernels and whose step on a twin agree with plain transformers and PEFT.

    Every rank must call it. `train.self_check` says whether a mismatch falls back or is an error.
    """
    if run.checkpoint is not None:
        work = dataclasses.replace(work, done=run.checkpoint.manifest.progress)
        # It trains the tensors that it holds, also where ftkit has since learned to adapt the model's experts.
        if not read_peft_config(find_adapter(str(run.checkpoint.folder))).get("target_parameters"):
            lora = dataclasses.replace(run.config.lora, experts=False)
            run = dataclasses.replace(run, config=dataclasses.replace(run.config, lora=lora))
    ruled_out: dict[str, str] = {}
    targets = choose_targets(run.config.lora, run.config.model, model.candidates, work.added_tokens)
    typed = [name for name, origin in run.origins.items() if origin == "command line"]
    for warning in tower_surprises(run.config.model, typed, model.candidates, targets):
        log.warn(warning)
    while True:
        plan = make_plan(run.config, model, work, run.world, ruled_out)
        if run.config.train.self_check == "off":
            return plan
        suspect, fault = _find_fault(run, model, plan)
        if fault is None:
            return plan.with_choice(Choice("self-check", "passed", "a shrunken twin agrees with transformers and PEFT"))
        if run.config.train.self_check == "error" or (suspect == FAST_PATH and not plan.fast):
            raise UserError(f"The self-check failed: {fault.summary}. train.self_check=off would train without it.")
        run.self_check_failures.append(f"{fault.summary}\n{fault.traceback}")
        if suspect is None and not plan.fast:
            log.warn(f"The self-check could not run: {fault.summary}.")
            return plan.with_choice(Choice("self-check", "not run", fault.summary))
        log.warn(f"The self-check failed: {fault.summary}. Falling back. {_consequences(run, model, suspect)}".strip())
        ruled_out[suspect or FAST_PATH] = fault.summary


def _consequences(run: Run, model: ModelDescription, suspect: str | None) -> str:
    """Return the sentences that tell the user what a fallback costs, and whether to report it."""
    sentences = [_SLOW_PATH] if suspect in (None, FAST_PATH) else []
    if model.listed:
        details = f", with {SELF_CHECK_FILE} from the run's folder" if run.output.writes else ""
        sentences.append(f"ftkit supports this family, so this is a bug in ftkit. Please report it{details}.")
    return " ".join(sentences)


def _find_fault(run: Run, model: ModelDescription, plan: Plan) -> tuple[str | None, Fault | None]:
    """Run the checks in turn, and return what to rule out and what went wrong. Both are None if all pass.

    Nothing is ruled out where the model has no twin, or the twin's step raised.
    """
    world, device, sizes = run.world, run.world.device, model.sizes
    if plan.fast:
        features = model.features_needed(plan.has_images)
        heads = (fused_head_size(model), features, model.bidirectional, sizes.heads // sizes.kv_heads)
        if fault := fault_on_any_rank(world, partial(kernel_mismatch, plan.attention, device, plan.dtype, *heads)):
            return plan.attention, fault.within(f"in the {plan.attention} kernel")
    if plan.scan == "fla":
        layer, shape = next((each, each.state_shape) for each in model.recurrent if each.state_shape)
        check = partial(scan_mismatch, fla, device, plan.dtype, *shape[1:], isinstance(layer, GatedDeltaNet))
        if fault := fault_on_any_rank(world, check):
            return "fla", fault.within("in flash-linear-attention's kernel")
    if sizes.experts and plan.grouped_kernel:
        usable = has_kernel(device, plan.dtype)  # ranks may differ in this, and all must join the verdict
        if fault := fault_on_any_rank(world, lambda: grouped_mismatch(device, plan.dtype) if usable else None):
            return GROUPED_KERNEL, fault.within("in the experts' grouped kernel")
    stored = held_formats(model.candidates, dataclasses.replace(plan.targets, quantised=()))  # the twin covers QLoRA
    for kind in sorted({each.kind for each in stored.values()}):
        if fault := fault_on_any_rank(world, partial(dequantising_mismatch, kind, device, plan.dtype)):
            return STORED_FORMAT, fault.within(f"in the kernel that dequantises {kind}")
    twins = []
    if fault := fault_on_any_rank(world, lambda: twins.append(describe_twin(model, plan.layout.tp, plan.layout.ep))):
        return None, fault._replace(summary=f"the model cannot be shrunk into a twin ({fault.summary})")
    job = (twins[0], plan, run.meshes(plan.layout), device, run.config.lora.use_dora and bool(plan.targets.linears))
    if fault := fault_on_any_rank(world, partial(twin_mismatch, *job)):
        # On the plain path, the likeliest cause is that transformers' own kernels disagree on this model.
        suspect = FAST_PATH if plan.fast or plan.attention == "eager" else plan.attention
        return None if fault.traceback else suspect, fault.within("on a shrunken twin of the model")
    return None, None


def fault_on_any_rank(world: World, check: Callable[[], str | None]) -> Fault | None:
    """Run `check` on every rank, and give all of them the first fault: what it returned, or what it raised.

    An error of the device or of a collective is raised as it is, since no slower path would escape it.
    """
    try:
        with _without_warnings():
            summary = check()
    except Exception as error:  # an unknown model can raise anything, and that is a finding too
        if is_out_of_memory(error) or isinstance(error, dist.DistError | torch.AcceleratorError):
            raise
        if not _others_arrive(world, _AGREEMENT):
            raise
        first_line = str(error).strip().partition("\n")[0]
        fault: Fault | None = Fault(f"it raised {type(error).__name__}: {first_line}", traceback.format_exc())
    else:
        _others_arrive(world, None)
        fault = None if summary is None else Fault(summary)
    return next((Fault(*each) for each in world.all_gather(fault) if each), None)


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Silence warnings inside the block. They would be about the twin or its reference, and mislead."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _others_arrive(world: World, within: timedelta | None) -> bool:
    """Wait at a barrier on the host. Return False if some rank has not come `within` the time limit."""
    if world.size == 1:
        return True
    barrier = dist.all_reduce(torch.zeros(1), group=world.no_timeout_group, async_op=True)
    if within is None:
        return bool(barrier.wait())
    try:
        return bool(barrier.wait(within))
    except RuntimeError:
        return False
