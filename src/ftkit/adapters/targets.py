"""Which layers get adapters."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from peft import LoraConfig as PeftConfig
from peft.tuners.tuners_utils import check_target_module_exists

from ftkit.config.schema import LoraConfig, ModelConfig
from ftkit.errors import UserError, nearest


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
    vision = found.vision if model.vision_encoder == "lora" else ()
    projector = found.projector if model.projector == "lora" else ()
    if lora.target_modules == "all-linear":
        linears = found.language + vision
    else:
        patterns = [lora.target_modules] if isinstance(lora.target_modules, str) else [[n] for n in lora.target_modules]
        matched = {name for pattern in patterns for name in _match(pattern, found, found.language + vision, experts)}
        linears = tuple(name for name in found.language + vision if name in matched)
    if not set(linears) & set(found.language) and not experts:
        raise UserError("lora.target_modules leaves nothing in the language model to train.")
    return Targets(linears + tuple(name for name in projector), experts, tuple(tokens))


def matching(pattern: str | list[str], names: Collection[str]) -> list[str]:
    """PEFT's rule: a string is a regular expression for the whole path, and a list holds endings."""
    config = PeftConfig(target_modules=pattern)
    return [name for name in names if check_target_module_exists(config, name)]


def _match(
    pattern: str | list[str], found: Candidates, open_layers: tuple[str, ...], experts: Sequence[str]
) -> list[str]:
    shown = pattern if isinstance(pattern, str) else pattern[0]
    if isinstance(pattern, str) and pattern.isidentifier():
        pattern = [pattern]  # `target_modules=q_proj` can only mean the name
    try:
        refused = dict(found.refused)
        for name in matching(pattern, refused):
            raise UserError(f"lora.target_modules: {shown} matches {name}, which takes no adapter: {refused[name]}.")
        matched = matching(pattern, open_layers)
    except re.error as error:
        raise UserError(f"lora.target_modules={shown} is not a regular expression: {error}.") from error
    # The experts' matrices are no modules, and `lora.experts` decides on them. Naming them is no mistake.
    in_experts = [
        f"{path}.{name}" for path in experts for name in ("gate_proj", "up_proj", "down_proj", "gate_up_proj")
    ]
    if matched or matching(pattern, in_experts + list(found.projector)):
        return matched
    if matching(pattern, found.vision):
        raise UserError(f"lora.target_modules: {shown} matches only the vision encoder. Set model.vision_encoder=lora.")
    advice = nearest(shown, {name.rpartition(".")[2] for name in open_layers})
    listed = f" For a list, write [{shown}]." if "," in shown else ""
    raise UserError(f"lora.target_modules: {shown} matches no linear layer of this model. {advice}{listed}")
