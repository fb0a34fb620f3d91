"""A whole torchtune config as ftkit's keys, with what the user should know about it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ftkit.config.interpolation import check_cost, escape
from ftkit.config.torchtune.data import read_data
from ftkit.config.torchtune.machine import read_machine
from ftkit.config.torchtune.model import read_checkpointer, read_model, read_tokenizer
from ftkit.config.torchtune.reading import COMPONENT, Findings, Section
from ftkit.config.torchtune.training import read_objective, read_optimizer, read_schedule, read_steps
from ftkit.errors import UserError


@dataclass(frozen=True)
class Converted:
    """A torchtune config as ftkit's keys."""

    keys: dict[str, Any]  # by dotted name
    notes: tuple[str, ...]
    counterparts: Mapping[str, str]  # from torchtune's key to ftkit's


def is_torchtune(content: Mapping[str, Any]) -> bool:
    """Return whether a config file is torchtune's: one of its sections names a `_component_`."""
    return any(isinstance(section, Mapping) and COMPONENT in section for section in content.values())


def convert(content: dict[str, Any], file: str) -> Converted:
    """Convert a torchtune config, or refuse it with every reason at once."""
    findings = Findings()
    try:
        _read(Section(_resolved(content), findings), variables=re.findall(r"\$\{(\w+)", str(content)))
    except UserError as error:
        # After a refusal, what is missing is most often its consequence: the file is for another kind of recipe.
        findings.refusals = findings.refusals or [str(error)]
    if findings.refusals:
        raise UserError("\n  ".join([f"The torchtune config {file} does not carry over:", *findings.refusals]))
    notes = [f"Differs from torchtune: {difference}" for difference in findings.differences]
    if findings.without_effect:
        notes.append(f"These keys of {file} have no effect here: {', '.join(findings.without_effect)}.")
    size = "train.global_batch_size"  # the one interpolation that is meant
    return Converted(escape(findings.keys) | {size: findings.keys[size]}, tuple(notes), findings.counterparts)


def _resolved(content: dict[str, Any]) -> Any:
    """Resolve the file's interpolations, which refer to torchtune's keys."""
    check_cost(content)
    try:
        return OmegaConf.to_container(OmegaConf.create(content), resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}.") from error


def _read(top: Section, variables: list[str]) -> None:
    """Account for every key of the config. `variables` are the names that its interpolations refer to."""
    read_model(top.section("model", required=True))
    read_checkpointer(top.section("checkpointer", required=True), "model.path")
    read_tokenizer(top.section("tokenizer", required=True))
    read_objective(top)
    read_data(top)
    read_steps(top)
    read_optimizer(top)
    read_schedule(top)
    read_machine(top)
    top.ignore(*variables)  # a key of the user's own, which other keys refer to
    top.finish()
