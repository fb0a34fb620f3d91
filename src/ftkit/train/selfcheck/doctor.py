"""The checks of `ftkit doctor`. Every rank runs every check, on tiny random models."""

import dataclasses
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
import transformers

from ftkit.config.compose import compose
from ftkit.errors import UserError
from ftkit.kernels.attention.backends import BACKENDS
from ftkit.kernels.grouped_matmul import has_kernel
from ftkit.models.description import ModelDescription, describe
from ftkit.parallel.mesh import Meshes, build_meshes
from ftkit.plan.plan import Layout
from ftkit.plan.planner import make_plan
from ftkit.plan.workload import Workload
from ftkit.runtime.collectives import Group
from ftkit.runtime.world import World
from ftkit.train.selfcheck.attention import kernel_mismatch
from ftkit.train.selfcheck.checked_plan import fault_on_any_rank
from ftkit.train.selfcheck.grouped_matmul import grouped_mismatch
from ftkit.train.selfcheck.twin import VOCABULARY
from ftkit.train.selfcheck.twin_step import EXAMPLE_LENGTHS, step_mismatch, twin_mismatch

_HEAD_SIZE = 64
_WORK = Workload(len(EXAMPLE_LENGTHS), sum(EXAMPLE_LENGTHS) / len(EXAMPLE_LENGTHS), max(EXAMPLE_LENGTHS))
_RUNS_TO_REPLAY = 3  # a CUDA graph runs once as it is, is then recorded, and only then replayed


class Finding(NamedTuple):
    """One row of the doctor's table."""

    check: str
    result: Literal["ok", "not available", "skipped", "failed"]
    detail: str


@dataclasses.dataclass
class Diagnosis:
    """Runs the checks on these ranks. Without `compiles`, those that compile anything are skipped."""

    world: World
    timeout: timedelta
    compiles: bool
    _meshes: dict[Layout, Meshes] = dataclasses.field(default_factory=dict)

    def findings(self) -> Iterator[Finding]:
        """Run each check in turn, and yield its result."""
        world = self.world
        backend = dist.get_default_backend_for_device(world.device)
        yield self._run_check(
            "collectives", f"{backend}, world size {world.size}", partial(_collective_mismatch, world)
        )
        yield from map(self._attention, BACKENDS)
        yield self._grouped_matmul()
        yield self._layout("FSDP", "llama", "parallel.keep_gathered=false", splits=False)
        for name, family in (("tp", "llama"), ("cp", "llama"), ("ep", "mixtral")):
            yield self._layout(name.upper(), family, f"parallel.{name}=2")
        yield self._layout("CPU offload", "llama", "parallel.cpu_offload=true", splits=False)
        yield from map(self._compile_mode, ("true", "reduce-overhead", "max-autotune"))

    @property
    def _dtype(self) -> str:
        return "bfloat16" if self.world.fast_bfloat16 else "float32"

    def _attention(self, name: str) -> Finding:
        """Check one attention backend's kernel against dense attention."""
        check, backend, device = f"attention {name}", BACKENDS[name], self.world.device
        if obstacle := backend.obstacle(device, self._dtype, frozenset(), _HEAD_SIZE):
            return Finding(check, "not available", obstacle)
        if backend.needs_triton and not self.compiles:
            return Finding(check, "skipped", "--quick compiles nothing")
        if backend.needs_triton and self.world.compiler_lacks:
            return Finding(check, "not available", f"it needs {self.world.compiler_lacks}")
        job = (name, device, getattr(torch, self._dtype), _HEAD_SIZE, backend.features)
        return self._run_check(check, self._dtype, partial(kernel_mismatch, *job))

    def _grouped_matmul(self) -> Finding:
        """Check the experts' grouped kernel, if every rank has one."""
        check, job = "experts' grouped matmul", (self.world.device, getattr(torch, self._dtype))
        if not all(self.world.all_gather(has_kernel(*job))):
            return Finding(
                check, "not available", f"no kernel for {self._dtype} here; experts use a padded batched matmul"
            )
        return self._run_check(check, self._dtype, partial(grouped_mismatch, *job))

    def _layout(self, name: str, family: str, *overrides: str, splits: bool = True) -> Finding:
        """Check a float32 step on one layout. With `splits`, it needs an even number of ranks."""
        if splits and overrides and self.world.size % 2:
            return Finding(f"layout {name}", "not available", "it needs an even number of ranks")
        return self._step(f"layout {name}", family, twin_mismatch, "model.dtype=float32", *overrides)

    def _compile_mode(self, mode: str) -> Finding:
        """Check a compiled step, after enough calls for a CUDA graph to be replayed."""
        if not self.compiles:
            return Finding(f"compile {mode}", "skipped", "--quick compiles nothing")
        torch._dynamo.reset()
        compare = partial(step_mismatch, runs=_RUNS_TO_REPLAY)
        return self._step(f"compile {mode}", "llama", compare, f"model.dtype={self._dtype}", f"train.compile={mode}")

    def _step(self, check: str, family: str, compare: Callable[..., str | None], *overrides: str) -> Finding:
        """Plan a training step of a tiny model, and compare it with plain transformers and PEFT."""
        model = _tiny_model(family)
        config = compose([f"train.global_batch_size={_WORK.examples}", *overrides]).config
        try:
            plan = make_plan(config, model, _WORK, self.world)
        except UserError as refusal:
            return Finding(check, "not available", str(refusal))
        if plan.layout not in self._meshes:
            self._meshes[plan.layout] = build_meshes(plan.layout, self.world.device.type, self.timeout)
        detail = str(plan.dtype).removeprefix("torch.") + (f", {plan.attention} attention" if plan.compile else "")
        return self._run_check(
            check, detail, partial(compare, model, plan, self._meshes[plan.layout], self.world.device)
        )

    def _run_check(self, check: str, detail: str, mismatch: Callable[[], str | None]) -> Finding:
        fault = fault_on_any_rank(self.world, mismatch)
        return Finding(check, "ok", detail) if fault is None else Finding(check, "failed", fault.summary)


def _tiny_model(family: str) -> ModelDescription:
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": _HEAD_SIZE}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads)
    return describe(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config)


def _collective_mismatch(world: World) -> str | None:
    """Run each kind of collective on known values, and describe the first wrong result, if any."""
    assert dist.group.WORLD is not None
    everyone, ones = Group(dist.group.WORLD.group_name, world.size, world.rank), [1] * world.size
    table = torch.arange(world.size**2, dtype=torch.float32).view(world.size, -1)  # a row for each rank
    own = table[world.rank].to(world.device)
    results = {
        "all-gather": (everyone.all_gather(own), table.flatten()),
        "all-reduce": (everyone.all_reduce(own), table.sum(0)),
        "reduce-scatter": (everyone.reduce_scatter(own), table.sum(0)[world.rank, None]),
        "all-to-all": (everyone.all_to_all(own, ones, ones), table[:, world.rank]),
    }
    for name, (result, expected) in results.items():
        if not result.cpu().equal(expected):
            return f"{name} gave rank {world.rank} {result.tolist()} and not {expected.tolist()}"
    return None
