"""The one assembly of a run: from a config and its recipe to a `Trainer`, and on into the loop."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ftkit.config.adapter_defaults import find_adapter
from ftkit.config.head import REWARD_HEAD, Head, read_head
from ftkit.config.layers import Composed
from ftkit.config.manifest import Progress
from ftkit.config.recipes import recipe_named
from ftkit.config.schema import Config
from ftkit.data.kinds import READINGS, read_data
from ftkit.data.pairs import paired
from ftkit.data.prepare import Data
from ftkit.data.summary import report
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from ftkit.models.description import ModelDescription, describe_model
from ftkit.objectives.context import RunContext, Setup
from ftkit.objectives.objective import build_objective
from ftkit.plan.plan import Plan
from ftkit.plan.workload import Workload, measure_workload
from ftkit.recipe import Recipe
from ftkit.train.frozen_models import DescribedModel, check_length, describe_frozen, load_frozen, plan_models
from ftkit.train.loading import check_data, load_network
from ftkit.train.loop import train
from ftkit.train.metrics import Metrics
from ftkit.train.objective_check import refuse_own_parameters
from ftkit.train.reporting import show_plan, show_settings
from ftkit.train.resume.restore import restore
from ftkit.train.run import Run, start_run
from ftkit.train.selfcheck.checked_plan import checked_plan
from ftkit.train.trainer import Trainer
from ftkit.train.workload_checks import checked_workload


@dataclass(frozen=True)
class Inputs:
    """All that a run reads before its weights. `ftkit prepare` reads the same."""

    recipe: Recipe
    setup: Setup
    frozen: list[DescribedModel]
    data: Data
    metrics: Metrics


def run_recipe(composed: Composed) -> Run:
    """Train a whole run, as its recipe declares. Every rank must call it."""
    recipe = recipe_named(composed.config.recipe)
    show_settings(composed.config, composed.origins)
    with start_run(composed) as run:
        inputs = read_inputs(recipe, run.config)
        trainer = build_trainer(run, inputs)
        if run.checkpoint is not None:
            restore(run, run.checkpoint, trainer)
        train(run, trainer, inputs.data, inputs.setup.tokenizer, inputs.metrics)
    return run


def read_inputs(recipe: Recipe, config: Config) -> Inputs:
    """Read the models' configs, the tokenizer and the data, and let the objective refuse them."""
    description = describe_trained_model(recipe, config)
    setup = checked_setup(recipe, config, description, load_tokenizer(config))
    frozen = [describe_frozen(each, setup) for each in recipe.objective.frozen_models(setup)]
    data = read_data(recipe, config, setup.tokenizer)
    report(data)
    data = paired(data) if READINGS[recipe.data].pairs else data
    if description.classifies:  # only now are its labels known
        data = dataclasses.replace(data, head=data.head or REWARD_HEAD)
        setup = dataclasses.replace(setup, description=describe_trained_model(recipe, config, data.head))
    recipe.objective.check_data(setup, data)
    return Inputs(recipe, setup, frozen, data, Metrics(setup, data, recipe.objective))


def describe_trained_model(recipe: Recipe, config: Config, head: Head | None = None) -> ModelDescription:
    """Read the config of `model.path`, as the class of model that the recipe asks for.

    `head` has a classifier's labels. Until the data has given them, two stand in.
    """
    reading = READINGS[recipe.data]
    if reading.labelled or recipe.objective.trains_head:
        head = head or (Head("single_label", ("0", "1")) if reading.labelled else REWARD_HEAD)
    elif config.lora.init_from and (held := read_head(find_adapter(config.lora.init_from))):
        name = "reward" if held.problem_type == "reward" else "classifier"
        raise UserError(
            f"The adapter in {config.lora.init_from} holds a classifier's head, and recipe={config.recipe} trains a "
            f"language model. Use recipe=lora_{name}_distributed."
        )
    return describe_model(config.model, masked=reading.masked, dropout=recipe.objective.model_dropout, head=head)


def checked_setup(recipe: Recipe, config: Config, description: ModelDescription, tokenizer: Any) -> Setup:
    """Gather what an objective sees before the weights are read, and let it refuse the run."""
    section = None if recipe.section is None else getattr(config, recipe.section[0])
    setup = Setup(config, section, tokenizer, description)
    recipe.objective.check(setup)
    return setup


def build_trainer(run: Run, inputs: Inputs) -> Trainer:
    """Plan the run, load its models, and build its objective and optimizer."""
    check_data(run, inputs.data)
    plan, frozen_plans = _plan(run, inputs)  # every refusal comes here, before a weight is fetched or read
    show_plan(plan, run.world)

    network = load_network(run, inputs.setup.description, plan).train()
    frozen = {
        each.declared.name: load_frozen(run, each, own) for each, own in zip(inputs.frozen, frozen_plans, strict=True)
    }
    progress = Progress() if run.checkpoint is None else dataclasses.replace(run.checkpoint.manifest.progress)
    context = RunContext(**vars(inputs.setup), network=network, frozen=frozen, world=run.world, progress=progress)
    objective = build_objective(inputs.recipe.objective, context)
    refuse_own_parameters(objective, network)
    return Trainer(network, objective, run.config.optimizer, progress)


def _plan(run: Run, inputs: Inputs) -> tuple[Plan, list[Plan]]:
    """Return the plans of the trained and the frozen models, each of which has passed its self-check."""

    def checked(config: Config, model: ModelDescription, work: Workload) -> Plan:
        return checked_plan(dataclasses.replace(run, config=config), model, work)

    setup = inputs.setup
    work = inputs.recipe.objective.workload(setup, measure_workload(run.config, inputs.data, setup.tokenizer))
    work = checked_workload(run, setup.description, inputs.metrics.workload(work))
    for each in inputs.frozen:
        check_length(each, run.config, work.longest_sequence)
    return plan_models(run.config, setup.description, inputs.frozen, work, checked)
