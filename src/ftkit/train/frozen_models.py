"""Frozen models beside the one that is trained, such as a teacher: their checks, their plans and their weights."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ftkit.adapters.targets import Targets
from ftkit.config.schema import Config, LoraConfig, ModelConfig
from ftkit.data.model_limits import read_limits
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from ftkit.models.description import ModelDescription, describe_model, with_vocabulary
from ftkit.objectives.context import FrozenModel, LoadedModel, Setup
from ftkit.plan.plan import Choice, Plan
from ftkit.plan.workload import Workload
from ftkit.runtime import log
from ftkit.train.loading import load_frozen_network
from ftkit.train.run import Run

Planner = Callable[[Config, ModelDescription, Workload], Plan]


@dataclass(frozen=True)
class DescribedModel:
    """A frozen model whose config has been read, and whose weights have not."""

    declared: FrozenModel
    description: ModelDescription
    positions: int | None  # the longest sequence that it was made for

    @property
    def shared_vocabulary(self) -> int:
        """The number of rows that its files and the trained model have in common."""
        rows = self.description.sizes.vocabulary
        return min(rows, self.description.stored_vocabulary or rows)


def describe_frozen(declared: FrozenModel, setup: Setup, planning_only: bool = False) -> DescribedModel:
    """Read a frozen model's config, and refuse it if its tokens are not the trained model's.

    With `planning_only`, a tokenizer may be missing because nothing was downloaded, and is taken to be the same.
    """
    name, trained, config = declared.name, setup.description, frozen_config(setup.config, declared)
    if config.dataset.added_tokens:
        raise UserError(f"dataset.added_tokens cannot be used with a {name}, whose vocabulary lacks them.")
    with blamed_on(declared):
        description = describe_model(config.model, masked=trained.bidirectional, dropout=False)
        tokenizer = load_tokenizer(config)
        positions = read_limits(config, setup.tokenizer).positions
    is_unknown = planning_only and (setup.tokenizer is None or tokenizer is None)
    if not is_unknown and (difference := _vocabulary_difference(trained, setup.tokenizer, description, tokenizer)):
        raise UserError(
            f"{_key(declared)}={declared.path} has another vocabulary than the student: {difference}. "
            f"Choose a {name} with the same tokenizer."
        )
    # With tables of one size, the two models' logits are split alike between TP ranks.
    return DescribedModel(declared, with_vocabulary(description, trained.sizes.vocabulary), positions)


def check_length(frozen: DescribedModel, config: Config, longest: int) -> None:
    """Refuse sequences that are longer than a frozen model was made for."""
    if frozen.positions is None or longest <= frozen.positions:
        return
    fault = f"An example has {longest:,} tokens, and {_key(frozen.declared)} was made for {frozen.positions:,}"
    # Past its limit a teacher with rotary positions still runs, but teaches noise. That must be asked for.
    if _has_position_table(frozen.description) or config.dataset.max_seq_len is None:
        raise UserError(f"{fault}. Set dataset.max_seq_len to that or less.")
    log.warn(f"{fault}. Consider a lower dataset.max_seq_len.")


def plan_models(
    config: Config, trained: ModelDescription, frozen: Sequence[DescribedModel], work: Workload, plan_one: Planner
) -> tuple[Plan, list[Plan]]:
    """Return the trained model's plan, and one for each frozen model. All take the same micro-batches."""
    own_plans = [_plan_alone(config, each, work, plan_one) for each in frozen]
    for each, own in zip(frozen, own_plans, strict=True):
        why = next(reason for key, _, reason in own.choices if key == "dataset.packing")
        work = dataclasses.replace(
            work,
            held_bytes=work.held_bytes + own.resting_memory,
            apart_because=work.apart_because if own.packing.together else f"in the {each.declared.name}, {why}",
            fixed_sizes=work.fixed_sizes or bool(own.packing.fixed_sizes),
        )
    plan = plan_one(config, trained, work)
    for each, own in zip(frozen, own_plans, strict=True):
        how = f"{'fast' if own.fast else 'plain'} path, {own.attention} attention, {str(own.dtype)[6:]}"
        plan = plan.with_choice(Choice(each.declared.name, how, "frozen, and sharded like the student"))
    return plan, [_following(own, plan) for own in own_plans]


def _plan_alone(config: Config, frozen: DescribedModel, work: Workload, plan_one: Planner) -> Plan:
    """Plan a frozen model as if it were the only one."""
    keys = frozen_config(config, frozen.declared)
    if not frozen.description.sizes.experts:
        keys = dataclasses.replace(keys, parallel=dataclasses.replace(keys.parallel, ep=1))
    with blamed_on(frozen.declared):
        return plan_one(keys, frozen.description, work)


def _following(own: Plan, trained: Plan) -> Plan:
    """Change a frozen model's plan so that it has no adapters, and takes the trained model's micro-batches."""
    return dataclasses.replace(
        own,
        targets=Targets(()),
        packing=trained.packing,
        recomputation=False,
        compile=bool(trained.compile) and own.fast and own.attention == trained.attention,
        most_spans=trained.most_spans,  # a graph of a fixed size needs metadata of one too
    )


def load_frozen(run: Run, frozen: DescribedModel, plan: Plan) -> LoadedModel:
    """Read a frozen model's weights onto the ranks."""
    declared = frozen.declared
    with blamed_on(declared):
        source = frozen_config(run.config, declared).model
        network = load_frozen_network(run, declared.name, source, frozen.description, plan)
    return LoadedModel(network.eval(), frozen.shared_vocabulary)


def frozen_config(config: Config, declared: FrozenModel) -> Config:
    """Return the keys as they apply to a frozen model. Recomputation stands for a pass that keeps no activations."""
    return dataclasses.replace(
        config,
        model=ModelConfig(declared.path, declared.revision, config.model.dtype, config.model.attention),
        lora=LoraConfig(rank=1),
        dataset=dataclasses.replace(config.dataset, chat_template=None, packing="auto", share_prefixes="auto"),
        train=dataclasses.replace(config.train, compile=False, activation_checkpointing=True),
        parallel=dataclasses.replace(config.parallel, keep_gathered=config.parallel.keep_gathered is True),
    )


@contextlib.contextmanager
def blamed_on(declared: FrozenModel) -> Iterator[None]:
    """Reword an error about `model.path`, from code that serves any model, to name the frozen model's own key."""
    try:
        yield
    except UserError as error:
        key = _key(declared)
        message = str(error).replace("model.path", key).replace("model.revision", f"{key}_revision")
        raise UserError(f"In {key}: {message}") from error


def _key(declared: FrozenModel) -> str:
    return declared.key or declared.name


def _has_position_table(model: ModelDescription) -> bool:
    embeddings = (*model.candidates.tables, *dict(model.candidates.refused))
    return any(path.endswith(("wpe", "embed_positions", "position_embeddings")) for path in embeddings)


def _vocabulary_difference(student: ModelDescription, ours: Any, frozen: ModelDescription, theirs: Any) -> str | None:
    """Say how two vocabularies differ, if they do. Tokenizers decide, since a table's other rows are only padding."""
    if ours is None or theirs is None:
        sizes = (frozen.sizes.vocabulary, student.sizes.vocabulary)
        return None if sizes[0] == sizes[1] else f"it has {sizes[0]:,} tokens, and the student {sizes[1]:,}"
    differing = ours.get_vocab().items() ^ theirs.get_vocab().items()
    if not differing:
        return None
    first = min(number for _, number in differing)
    shown = [each.convert_ids_to_tokens(first) for each in (theirs, ours)]
    return f"its token {first} is {shown[0]!r}, and the student's is {shown[1]!r}"
