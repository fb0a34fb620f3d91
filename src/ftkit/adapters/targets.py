"""Which layers get adapters."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from peft import LoraConfig as PeftConfig
from peft.tuners.tuners_utils import check_target_module_exists

from ftkit.config.schema import LoraConfig, ModelConfig
from ftkit.errors import UserError, nearest

# The names by which users and PEFT refer to the matrices of fused experts.
EXPERT_MATRICES = ("gate_proj", "up_proj", "gate_up_proj", "down_proj")


@dataclass(frozen=True)
class Candidates:
    """The paths of a model's layers, by the part that they play."""

    language: tuple[str, ...]
    projector: tuple[str, ...]
    vision: tuple[str, ...]
    experts: tuple[str, ...]
    refused: tuple[tuple[str, str], ...]  # with the reason


@dataclass(frozen=True)
class Targets:
    linears: tuple[str, ...]
    experts: tuple[str, ...] = ()
    tokens: tuple[int, ...] = ()  # ids whose embeddings are trained


def choose_targets(lora: LoraConfig, model: ModelConfig, found: Candidates, tokens: Sequence[int] = ()) -> Targets:
    experts = found.experts if lora.experts else ()
    projector = found.projector if model.projector == "lora" else ()
    linears = found.language + (found.vision if model.vision_encoder == "lora" else ())
    if (wanted := lora.target_modules) != "all-linear":
        # The experts' matrices are no modules, and `lora.experts` decides on them. Naming them is no mistake.
        adaptable = [*linears, *projector, *(f"{path}.{name}" for path in experts for name in EXPERT_MATRICES)]
        patterns = [wanted] if isinstance(wanted, str) else [[name] for name in wanted]
        matched = {name for pattern in patterns for name in _match(pattern, adaptable, found)}
        linears = tuple(name for name in linears if name in matched)
    if not set(linears) & set(found.language) and not experts:
        raise UserError("lora.target_modules leaves nothing in the language model to train.")
    return Targets(linears + projector, experts, tuple(tokens))


def quantised_layers(found: Candidates, modules_to_save: Sequence[str] = ()) -> tuple[str, ...]:
    """The language model's projections and expert banks, but for those that are trained whole."""
    layers = (*found.language, *found.experts)
    return tuple(path for path in layers if not any(f".{name}." in f".{path}." for name in modules_to_save))


def matching(pattern: str | list[str], names: Collection[str]) -> list[str]:
    """PEFT's rule: a string is a regular expression for the whole path, and a list holds endings."""
    config = PeftConfig(target_modules=pattern)
    return [name for name in names if check_target_module_exists(config, name)]


def _match(pattern: str | list[str], adaptable: list[str], found: Candidates) -> list[str]:
    shown = pattern if isinstance(pattern, str) else pattern[0]
    if isinstance(pattern, str) and pattern.isidentifier():
        pattern = [pattern]  # `target_modules=q_proj` can only mean the name
    try:
        refused = dict(found.refused)
        for name in matching(pattern, refused):
            raise UserError(f"lora.target_modules: {shown} matches {name}, which takes no adapter: {refused[name]}.")
    except re.error as error:
        raise UserError(f"lora.target_modules={shown} is not a regular expression: {error}.") from error
    if matched := matching(pattern, adaptable):
        return matched
    for key, frozen in (("vision_encoder", found.vision), ("projector", found.projector)):
        if matching(pattern, frozen):
            raise UserError(f"lora.target_modules: {shown} matches only frozen layers. Set model.{key}=lora.")
    advice = nearest(shown, {name.rpartition(".")[2] for name in adaptable})
    listed = f" For a list, write [{shown}]." if "," in shown else ""
    raise UserError(f"lora.target_modules: {shown} matches no linear layer of this model. {advice}{listed}")
