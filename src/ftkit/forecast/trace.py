"""One step of the real sharded model, on fake tensors and a fake process group."""

import contextlib
import dataclasses
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.testing._internal.distributed.fake_pg import FakeStore

from ftkit.batch import Batch
from ftkit.build import build
from ftkit.config.schema import LoraConfig
from ftkit.forecast.job import Job
from ftkit.forecast.ledger import Entry, Kind, Ledger
from ftkit.forecast.objectives import objective_for, reference_pass
from ftkit.forecast.shapes_only import ShapesOnly
from ftkit.forecast.traffic import CARGOES, Cargo
from ftkit.models.description import ModelDescription
from ftkit.models.experts import Experts
from ftkit.models.network import Network
from ftkit.objectives.objective import Objective
from ftkit.parallel.mesh import Meshes, build_meshes
from ftkit.plan.plan import Layout, Plan
from ftkit.runtime.device import cpu_as_accelerator
from ftkit.train.optimizer import build_optimizer
from ftkit.train.step import Stepper

_CPU = torch.device("cpu")
# FlexAttention exists only compiled. It keeps what these keep, and needs none of their scratch.
_LIKE_FLEX = ("ftkit::eager_attention", "ftkit::eager_attention_backward")
_UNPACK = "ftkit::unpack"  # one kernel of bitsandbytes


@dataclass(frozen=True)
class Trace:
    memory: dict[Kind, int]  # bytes on a rank's device, at its peak
    on_host: int  # bytes that offloading keeps in host memory
    sent: dict[Cargo, int]  # bytes that a rank sends in a step
    trainable_parameters: int

    @property
    def peak(self) -> int:
        return sum(self.memory.values())


def trace_step(job: Job, plan: Plan, teacher_plan: Plan | None, batch: Batch, micro_batches: int) -> Trace:
    """A step in which a rank takes `batch` so many times. Two are run: every later one is like the second."""
    mode = ShapesOnly(opaque=(_UNPACK, *(_LIKE_FLEX if plan.attention == "flex" else ())))
    ledger, offloaded = mode.ledger, job.on_accelerator and plan.layout.cpu_offload
    stand_in = cpu_as_accelerator() if job.on_accelerator else contextlib.nullcontext()
    with warnings.catch_warnings(action="ignore"), _fake_ranks(plan.layout) as meshes_of, stand_in, mode:
        meshes, teacher = meshes_of(plan.layout), None
        network = _hollow(job.model, job.config.lora, plan, meshes).train()
        if job.teacher and teacher_plan:
            teacher = _hollow(job.teacher, LoraConfig(), teacher_plan, meshes_of(teacher_plan.layout))
        if job.on_accelerator and plan.recomputation == "offload":
            _offload_block_inputs(network, ledger)
        before = ledger.alive()
        objective = _Marked(objective_for(job, batch, network, teacher, plan, meshes), mode)
        for entry in ledger.alive() - before:
            entry.kind, entry.on_host = "adapters", offloaded
        stepper = Stepper(network, objective, plan, meshes)
        optimizer = build_optimizer(stepper.parameters, job.config.optimizer, plan.optimizer, network)
        for model in filter(None, (network, teacher)):
            ledger.label(model.parameters(), "weights", offloaded)
            ledger.label(model.buffers(), "weights")
        ledger.label(stepper.parameters, "adapters", offloaded)
        ledger.forget_the_past()

        mode.sent.clear()
        if batch.sides > 1:
            reference_pass(network, batch)
        once = ["weights"] if plan.keep_gathered else []
        mode.sent = Counter(
            {cargo: size * (1 if cargo in once else micro_batches) for cargo, size in mode.sent.items()}
        )
        stepper.backward([dataclasses.replace(batch) for _ in range(min(2, micro_batches))], count=1)
        ledger.label([each.grad for each in stepper.parameters if each.grad is not None], "adapters", offloaded)
        optimizer.step(rate=0.0)
        states = [value for each in stepper.parameters for value in optimizer.state_of(each).values()]
        ledger.label(states, "optimizer", offloaded, resident=True)
    last, between = mode.sent - objective.sent_before, max(0, micro_batches - 2)
    return Trace(
        memory=ledger.peak(),
        on_host=sum(ledger.peak(on_host=True).values()),
        sent={cargo: mode.sent[cargo] + between * last[cargo] * (cargo != "gradients") for cargo in CARGOES},
        trainable_parameters=sum(each.numel() for each in stepper.parameters),
    )


def _hollow(model: ModelDescription, lora: LoraConfig, plan: Plan, meshes: Meshes) -> Network:
    plan = dataclasses.replace(plan, attention="eager" if plan.attention == "flex" else plan.attention, compile=False)
    network = build(model, None, lora, plan, meshes, _CPU, 0)
    for experts in network.modules():
        if isinstance(experts, Experts):
            experts.register_forward_pre_hook(_route_in_turn, with_kwargs=True)
    return network


@contextlib.contextmanager
def _fake_ranks(layout: Layout) -> Iterator[Callable[[Layout], Meshes]]:
    """As the last rank of a CP group, which reads the most keys."""
    rank, size = (layout.cp - 1) * layout.tp, layout.dp_replicate * layout.shards
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        yield functools.cache(lambda layout: build_meshes(layout, "cpu", timedelta(minutes=1)))
    finally:
        dist.destroy_process_group()


class _Marked:
    """An objective that marks the boundary between micro-batches. Only summed gradients live across it."""

    def __init__(self, objective: Objective, mode: ShapesOnly) -> None:
        self.count, self.loss = objective.count, objective.loss
        self._prepare, self._mode = objective.prepare, mode
        self._before: set[Entry] | None = None
        self.sent_before: Counter[Cargo] = Counter()

    def prepare(self, batch: Batch, network: Network) -> Batch:
        alive = self._mode.ledger.alive()
        for entry in alive - (self._before or alive):
            entry.kind = "adapters" if entry.kind == "activations" else entry.kind
        self._before, self.sent_before = alive, self._mode.sent.copy()
        return self._prepare(batch, network)


def _route_in_turn(experts: Experts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """A fake router chooses nothing, so each expert gets the same number of tokens."""
    given = dict(zip(("hidden_states", "top_k_index", "top_k_weights"), args, strict=False)) | kwargs
    chosen = given["top_k_index"]
    return (), given | {"top_k_index": (torch.arange(chosen.numel()) % experts.count).view(chosen.shape)}


def _offload_block_inputs(network: Network, ledger: Ledger) -> None:
    """Here the device is the host, so the copy that would move them does nothing."""
    for block in network.model.modules():
        if isinstance(block, FSDPModule) and not isinstance(block, Experts):
            cast(nn.Module, block).register_forward_pre_hook(functools.partial(_mark_on_host, ledger))


def _mark_on_host(ledger: Ledger, _: nn.Module, args: tuple[Any, ...]) -> None:
    ledger.label([each for each in args if isinstance(each, torch.Tensor)][:1], "activations", on_host=True)
