"""What `ftkit plan` plans: a config, its recipe, its models and its data, on ranks that need not exist."""

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ftkit.config.recipes import recipe_named
from ftkit.config.schema import Config
from ftkit.data.tokenizer import load_tokenizer
from ftkit.dry_run.lengths import Lengths, Measured, find_lengths
from ftkit.dry_run.model_files import without_download
from ftkit.errors import MissingTokenizer, UserError
from ftkit.models.description import ModelDescription
from ftkit.objectives.context import FrozenModel, Setup
from ftkit.plan.fitting import WeightsTooLarge
from ftkit.plan.plan import Plan
from ftkit.plan.planner import make_plan
from ftkit.plan.workload import Workload
from ftkit.recipe import Recipe
from ftkit.runtime import device
from ftkit.runtime.world import World
from ftkit.train.assembly import checked_setup, describe_trained_model
from ftkit.train.frozen_models import DescribedModel, describe_frozen, frozen_config, plan_models


@dataclass(frozen=True)
class Job:
    """A run as far as it can be known without its weights."""

    config: Config
    recipe: Recipe
    model: ModelDescription
    model_source: str  # where its sizes come from, in words
    tokenizer: Any  # None if it is not on this machine
    frozen: list[DescribedModel]
    lengths: Lengths
    world: World

    @property
    def setup(self) -> Setup:
        return checked_setup(self.recipe, self.config, self.model, self.tokenizer)

    @property
    def work(self) -> Workload:
        """The data's lengths, and what the objective adds to them."""
        return self.recipe.objective.workload(self.setup, self.lengths.work)

    @property
    def on_accelerator(self) -> bool:
        return self.world.device.type != "cpu"

    def changed(self, keys: Mapping[str, Any]) -> "Job":
        """Return the job with other values for some keys of the form `section.name`."""
        config = self.config
        for key, value in keys.items():
            section, name = key.split(".")
            changed = dataclasses.replace(getattr(config, section), **{name: value})
            config = dataclasses.replace(config, **{section: changed})
        return dataclasses.replace(self, config=config)

    def plans(self) -> tuple[Plan, list[Plan]]:
        """Return the trained and the frozen models' plans: the most frugal ones, if a real run would be refused."""

        def plan_one(config: Config, model: ModelDescription, work: Workload) -> Plan:
            world = self.world
            while True:
                try:
                    return make_plan(config, model, work, world)
                except WeightsTooLarge as error:
                    world = dataclasses.replace(world, memory=world.memory + error.lacking)

        return plan_models(self.config, self.model, self.frozen, self.work, plan_one)


def describe_job(config: Config, world: World) -> Job:
    """Read the models' configs and the data as the recipe would, with what is on this machine."""
    recipe, tokenizer = recipe_named(config.recipe), None
    with without_download(config.model) as (model_keys, source):
        local = dataclasses.replace(config, model=model_keys)
        model = describe_trained_model(recipe, local)
        with contextlib.suppress(MissingTokenizer):
            tokenizer = load_tokenizer(local)
        setup = checked_setup(recipe, local, model, tokenizer)
        frozen = [_describe_frozen(each, setup) for each in recipe.objective.frozen_models(setup)]
        lengths = find_lengths(recipe, local, tokenizer)
        if isinstance(lengths, Measured) and lengths.data.head is not None:
            model = describe_trained_model(recipe, local, lengths.data.head)
        if isinstance(lengths, Measured) and tokenizer is not None:
            recipe.objective.check_data(setup, lengths.data)
        return Job(config, recipe, model, source, tokenizer, frozen, lengths, world)


def _describe_frozen(declared: FrozenModel, setup: Setup) -> DescribedModel:
    with without_download(frozen_config(setup.config, declared).model) as (keys, _):
        described = describe_frozen(dataclasses.replace(declared, path=keys.path), setup, planning_only=True)
    return dataclasses.replace(described, declared=declared)


def planned_world(wanted_device: str, size: int | None, memory_gib: float | None) -> World:
    """Return GPUs with bfloat16, or with `device=cpu` this machine. What is not given is taken from this machine."""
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
