"""A second, frozen model beside the one that is trained: its plan, what that asks of the run, and its weights."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from ftkit.adapters.targets import Targets
from ftkit.config.schema import Config, LoraConfig, ModelConfig
from ftkit.data.model_limits import read_limits
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from ftkit.models.description import ModelDescription, describe_model
from ftkit.models.network import Network
from ftkit.plan.plan import Choice, Plan
from ftkit.plan.workload import Workload
from ftkit.runtime import log
from ftkit.train.loading import load_frozen_network
from ftkit.train.planning import checked_plan
from ftkit.train.run import Run


class Teacher:
    """Creating it reads no weight, and refuses a teacher whose tokens are not the student's."""

    def __init__(self, run: Run, student: ModelDescription, tokenizer: Any) -> None:
        self.run = run
        self.model = describe_teacher(run.config, student, tokenizer)
        self.config = teacher_config(run.config)
        with _blamed_on_the_teacher():
            self._positions = read_limits(self.config, tokenizer).positions

    def plans(self, student: ModelDescription, work: Workload) -> tuple[Plan, Plan]:
        def checked(config: Config, model: ModelDescription, work: Workload) -> Plan:
            return checked_plan(dataclasses.replace(self.run, config=config), model, work)

        if (positions := self._positions) is not None and work.longest_sequence > positions:
            fault = f"An example has {work.longest_sequence:,} tokens, and kd.teacher was made for {positions:,}"
            if _has_position_table(self.model):
                raise UserError(f"{fault}. Set dataset.max_seq_len to that or less.")
            log.warn(f"{fault}. Consider a lower dataset.max_seq_len.")
        return plan_both(self.run.config, student, self.model, work, checked)

    def load(self, plan: Plan) -> Network:
        with _blamed_on_the_teacher():
            return load_frozen_network(self.run, "teacher", self.config.model, self.model, plan)


def describe_teacher(config: Config, student: ModelDescription, tokenizer: Any) -> ModelDescription:
    if config.kd.teacher is None:
        raise UserError("kd.teacher is not set. Name the folder or hub id of the model to learn from.")
    if config.dataset.added_tokens:
        raise UserError("dataset.added_tokens cannot be distilled: the teacher's vocabulary lacks them.")
    with _blamed_on_the_teacher():
        teacher = describe_model(teacher_config(config).model, dropout=False)
        own_tokenizer = load_tokenizer(teacher_config(config))
    if difference := _vocabulary_difference(student, tokenizer, teacher, own_tokenizer):
        raise UserError(
            f"kd.teacher={config.kd.teacher} has another vocabulary than the student: {difference}. "
            "Choose a teacher with the same tokenizer."
        )
    return teacher


def plan_both(
    config: Config,
    student: ModelDescription,
    teacher: ModelDescription,
    work: Workload,
    plan_one: Callable[[Config, ModelDescription, Workload], Plan],
) -> tuple[Plan, Plan]:
    """The student's and the teacher's. Both take the same micro-batches."""
    keys = teacher_config(config)
    if not teacher.sizes.experts:
        keys = dataclasses.replace(keys, parallel=dataclasses.replace(keys.parallel, ep=1))
    with _blamed_on_the_teacher():
        own = plan_one(keys, teacher, work)
    apart = next(reason for key, _, reason in own.choices if key == "dataset.packing")
    work = dataclasses.replace(
        work,
        held_bytes=own.resting_memory,
        apart_because=None if own.packing.together else f"in the teacher, {apart}",
        fixed_sizes=bool(own.packing.fixed_sizes),
    )
    plan = plan_one(config, student, work)
    compiles = bool(plan.compile) and own.fast and own.attention == plan.attention
    own = dataclasses.replace(own, targets=Targets(()), packing=plan.packing, recomputation=False, compile=compiles)
    own = dataclasses.replace(own, most_spans=plan.most_spans)  # a graph of a fixed size needs metadata of one too
    how = f"{'fast' if own.fast else 'plain'} path, {own.attention} attention, {str(own.dtype)[6:]}"
    return plan.noting(Choice("teacher", how, "frozen, and sharded like the student")), own


def teacher_config(config: Config) -> Config:
    """The keys as they apply to the teacher. Recomputation stands for a pass that keeps no activations."""
    assert config.kd.teacher is not None
    model = ModelConfig(config.kd.teacher, config.kd.teacher_revision, config.model.dtype, config.model.attention)
    return dataclasses.replace(
        config,
        model=model,
        lora=LoraConfig(rank=1),
        dataset=dataclasses.replace(config.dataset, chat_template=None, packing="auto", share_prefixes="auto"),
        train=dataclasses.replace(config.train, compile=False, activation_checkpointing=True),
        parallel=dataclasses.replace(config.parallel, keep_gathered=config.parallel.keep_gathered is True),
    )


def _has_position_table(model: ModelDescription) -> bool:
    embeddings = (*model.candidates.tables, *dict(model.candidates.refused))
    return any(path.endswith(("wpe", "embed_positions", "position_embeddings")) for path in embeddings)


def _vocabulary_difference(student: ModelDescription, ours: Any, teacher: ModelDescription, theirs: Any) -> str | None:
    if teacher.sizes.vocabulary != student.sizes.vocabulary:
        return f"it has {teacher.sizes.vocabulary:,} tokens, and the student {student.sizes.vocabulary:,}"
    if ours is None or theirs is None:
        return None
    differing = ours.get_vocab().items() ^ theirs.get_vocab().items()
    if not differing:
        return None
    first = min(number for _, number in differing)
    shown = [each.convert_ids_to_tokens(first) for each in (theirs, ours)]
    return f"its token {first} is {shown[0]!r}, and the student's is {shown[1]!r}"


@contextlib.contextmanager
def _blamed_on_the_teacher() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        message = str(error).replace("model.path", "kd.teacher").replace("model.revision", "kd.teacher_revision")
        raise UserError(message if "kd.teacher" in message else f"In kd.teacher: {message}") from error
