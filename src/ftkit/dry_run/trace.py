"""Tracing one step of the real sharded model, on fake tensors and a fake process group."""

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

from ftkit.build import build
from ftkit.config.schema import LoraConfig
from ftkit.dry_run.allocations import AllocationLog, Kind
from ftkit.dry_run.context import traced_context
from ftkit.dry_run.job import Job
from ftkit.dry_run.lengths import Heaviest
from ftkit.dry_run.shapes_only import ShapesOnly
from ftkit.dry_run.traffic import PAYLOADS, Payload
from ftkit.models.anatomy import shardable_blocks
from ftkit.models.description import ModelDescription
from ftkit.models.experts import Experts
from ftkit.objectives.context import LoadedModel
from ftkit.objectives.objective import build_objective
from ftkit.parallel.mesh import Meshes, build_meshes
from ftkit.parallel.network import ParallelNetwork
from ftkit.plan.plan import Layout, Plan
from ftkit.runtime.device import cpu_as_accelerator
from ftkit.runtime.shards import local
from ftkit.train.step import PackedStep
from ftkit.train.trainer import Trainer

_CPU = torch.device("cpu")
# FlexAttention exists only compiled. It keeps what these keep, and needs none of their scratch.
_LIKE_FLEX = ("ftkit::eager_attention", "ftkit::eager_attention_backward")
_DEQUANTISE = "ftkit::dequantise"  # one kernel of bitsandbytes


@dataclass(frozen=True)
class Trace:
    """What a traced step needs of one rank."""

    memory: dict[Kind, int]  # bytes on a rank's device, at its peak
    on_host: int  # bytes that offloading keeps in host memory
    sent: dict[Payload, int]  # bytes that a rank sends in a step
    trainable_parameters: int

    @property
    def peak(self) -> int:
        return sum(self.memory.values())


def trace_step(job: Job, plan: Plan, frozen_plans: list[Plan], heaviest: Heaviest) -> Trace:
    """Trace a step in which each of a rank's micro-batches is the heaviest. One is run, since all are alike."""
    mode = ShapesOnly(opaque=(_DEQUANTISE, *(_LIKE_FLEX if plan.attention == "flex" else ())))
    allocations, offloaded = mode.allocations, job.on_accelerator and plan.layout.cpu_offload
    stand_in = cpu_as_accelerator() if job.on_accelerator else contextlib.nullcontext()
    with warnings.catch_warnings(action="ignore"), _fake_ranks(plan.layout) as meshes_of, stand_in, mode:
        network = _build_without_weights(job.model, job.config.lora, plan, meshes_of(plan.layout)).train()
        others = [
            _build_without_weights(each.description, LoraConfig(), own, meshes_of(own.layout))
            for each, own in zip(job.frozen, frozen_plans, strict=True)
        ]
        frozen = {
            each.declared.name: LoadedModel(other.eval(), each.shared_vocabulary)
            for each, other in zip(job.frozen, others, strict=True)
        }
        if job.on_accelerator and plan.recomputation == "offload":
            _offload_block_inputs(network, allocations)
        before = allocations.alive()
        context = traced_context(job, network, frozen, heaviest.packing)
        objective = job.recipe.objective.traced_as or job.recipe.objective
        trainer = Trainer(network, build_objective(objective, context), job.config.optimizer)
        for entry in allocations.alive() - before:  # DPO's reference, and the optimizer's gradients
            entry.kind, entry.on_host = "adapters", offloaded
        for model in (network, *others):
            _label_weights(model, allocations, offloaded)
        trainable = network.trainable
        allocations.label(trainable.device_tensors(), "adapters")
        allocations.label(trainable.parameters.values(), "adapters", offloaded)
        optimizers = set(map(trainable.optimizer_of, trainable.parameters))
        allocations.label([flat for each in optimizers for flat in each.moments.values()], "optimizer", offloaded)
        allocations.reset_peak()

        mode.sent.clear()
        epoch = None if job.work.generates_examples else 0  # as in validation, it then takes the examples as they are
        batches = context.pack(trainer.objective.open_step(heaviest.examples, epoch))
        trainer.backward(PackedStep(batches, count=1, tokens=heaviest.tokens))
        sent = Counter({payload: size * heaviest.micro_batches for payload, size in mode.sent.items()})
        mode.sent.clear()
        trainable.reduce_gradients()
        trainable.step(rate=0.0)
        trainable.refresh()
    # An offloaded optimizer reads a copy of the gradients, which a trace on one device does not make.
    gradients_on_host = offloaded * sum(local(each.detach()).nbytes for each in trainable.parameters.values())
    memory = allocations.peak()
    if job.on_accelerator and plan.recomputation == "offload":  # one block's input is in use, and one on its way
        share = heaviest.tokens // (plan.layout.tp * plan.layout.cp)
        memory["activations"] += 2 * share * job.model.sizes.hidden * plan.dtype.itemsize
    return Trace(
        memory=memory,
        on_host=sum(allocations.peak(on_host=True).values()) + gradients_on_host,
        sent={payload: sent[payload] + mode.sent[payload] for payload in PAYLOADS},
        trainable_parameters=sum(each.numel() for each in trainable.parameters.values()),
    )


def _label_weights(network: ParallelNetwork, allocations: AllocationLog, offloaded: bool) -> None:
    """Label a model's parameters and buffers as weights, and FSDP's as pinned on the host if they are offloaded."""
    allocations.label((*network.parameters(), *network.buffers()), "weights")
    units = [each for each in network.model.modules() if isinstance(each, FSDPModule)] if offloaded else []
    frozen = [each for unit in units for each in cast(nn.Module, unit).parameters() if not each.requires_grad]
    allocations.label(frozen, "weights", on_host=True, pinned=True)


def _build_without_weights(model: ModelDescription, lora: LoraConfig, plan: Plan, meshes: Meshes) -> ParallelNetwork:
    """Build the model as training does, uncompiled, with fake weights and even routing."""
    plan = dataclasses.replace(plan, attention="eager" if plan.attention == "flex" else plan.attention, compile=False)
    network = build(model, None, lora, plan, meshes, _CPU, 0)
    for experts in network.modules():
        if isinstance(experts, Experts):
            experts.register_forward_pre_hook(_route_round_robin, with_kwargs=True)
    return network


@contextlib.contextmanager
def _fake_ranks(layout: Layout) -> Iterator[Callable[[Layout], Meshes]]:
    """Join a fake process group as the last rank of a CP group, which reads the most keys.

    Yields a function that returns the meshes of a layout.
    """
    rank, size = (layout.cp - 1) * layout.tp, layout.dp_replicate * layout.shards
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        yield functools.cache(lambda layout: build_meshes(layout, "cpu", timedelta(minutes=1)))
    finally:
        dist.destroy_process_group()


def _route_round_robin(experts: Experts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """A forward pre-hook that gives each expert the same number of tokens, since a fake router has no scores."""
    given = dict(zip(("hidden_states", "top_k_index", "top_k_weights"), args, strict=False)) | kwargs
    chosen = given["top_k_index"]
    return (), given | {"top_k_index": (torch.arange(chosen.numel()) % experts.count).view(chosen.shape)}


def _offload_block_inputs(network: ParallelNetwork, allocations: AllocationLog) -> None:
    """Count each block's input as host memory. In a trace the device is the host, so nothing is copied."""
    for block in map(network.model.get_submodule, shardable_blocks(network.model)):
        block.register_forward_pre_hook(functools.partial(_mark_on_host, allocations))


def _mark_on_host(allocations: AllocationLog, _: nn.Module, args: tuple[Any, ...]) -> None:
    inputs = [each for each in args if isinstance(each, torch.Tensor)][:1]
    allocations.label(inputs, "activations", on_host=True, pinned=True)
