"""What is being forecast: a config, its models and its data, on ranks that need not exist."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ftkit.config.schema import Config
from ftkit.data.prepare import recipe_options
from ftkit.errors import UserError
from ftkit.forecast.lengths import Lengths, find_lengths
from ftkit.forecast.model_files import at_hand
from ftkit.models.description import ModelDescription, describe_model
from ftkit.plan.fitting import WeightsTooLarge
from ftkit.plan.plan import Plan
from ftkit.plan.planner import make_plan
from ftkit.plan.workload import Workload
from ftkit.runtime import device
from ftkit.runtime.world import World
from ftkit.train.teacher import describe_teacher, plan_both, teacher_config

DISTILLATION = "lora_kd_distributed"


@dataclass(frozen=True)
class Job:
    config: Config
    model: ModelDescription
    model_source: str  # where its sizes come from, in words
    lengths: Lengths
    world: World
    teacher: ModelDescription | None = None

    @property
    def on_accelerator(self) -> bool:
        return self.world.device.type != "cpu"

    def changed(self, keys: Mapping[str, Any]) -> "Job":
        """With other values for some keys of the form `section.name`."""
        config = self.config
        for key, value in keys.items():
            section, name = key.split(".")
            changed = dataclasses.replace(getattr(config, section), **{name: value})
            config = dataclasses.replace(config, **{section: changed})
        return dataclasses.replace(self, config=config)

    def plans(self) -> tuple[Plan, Plan | None]:
        """The run's and its teacher's. Where a real run is refused for its weights, the most frugal ones."""
        world = self.world

        def plan_one(config: Config, model: ModelDescription, work: Workload) -> Plan:
            try:
                return make_plan(config, model, work, world)
            except WeightsTooLarge as error:
                return make_plan(config, model, work, dataclasses.replace(world, memory=world.memory + error.lacking))

        if self.teacher is None:
            return plan_one(self.config, self.model, self.lengths.work), None
        return plan_both(self.config, self.model, self.teacher, self.lengths.work, plan_one)


def describe_job(config: Config, world: World) -> Job:
    """The models and the data as the recipe would take them. A user's own recipe is taken for supervised training."""
    options, teacher = recipe_options(config), None
    with contextlib.ExitStack() as folders:
        model_keys, source = folders.enter_context(at_hand(config.model))
        local = dataclasses.replace(config, model=model_keys)
        model = describe_model(model_keys, masked=options["masked"], dropout=not options["pairs"])
        if config.recipe == DISTILLATION:
            teacher = describe_teacher(folders.enter_context(_teacher_at_hand(local)), model, None)
        return Job(config, model, source, find_lengths(local), world, teacher)


@contextlib.contextmanager
def _teacher_at_hand(config: Config) -> Iterator[Config]:
    if config.kd.teacher is None:
        yield config
        return
    with at_hand(teacher_config(config).model) as (keys, _):
        yield dataclasses.replace(config, kd=dataclasses.replace(config.kd, teacher=keys.path))


def imagined_world(wanted_device: str, size: int | None, memory_gib: float | None) -> World:
    """GPUs with bfloat16, or with `device=cpu` this machine. What is not given is taken from this machine."""
    memory = None if memory_gib is None else max(1, int(memory_gib * device.GIB))
    if wanted_device == "cpu":
        cpu, size = torch.device("cpu"), size or 1
        memory = memory or device.memory_size(cpu, size)
        return World(size, cpu, memory, device.has_fast_bfloat16(cpu), device.compiler_lacks(cpu), local_size=size)
    try:
        kind = torch.device("cuda" if wanted_device == "auto" else wanted_device)
    except RuntimeError as error:
        raise UserError(f"device={wanted_device} is no kind of device. Use auto, cpu, or one such as cuda.") from error
    if memory is None and not device.accelerator_count():
        raise UserError(
            "This machine has no GPU to take the size from. Give --device-memory in GiB, such as --device-memory 80, "
            "or plan for this CPU with device=cpu."
        )
    memory = memory or device.memory_size(device.choose_device(wanted_device, 0, 1), 1)
    size = size or max(1, device.accelerator_count())
    return World(size, torch.device(kind.type), memory, fast_bfloat16=True, elsewhere=True)
