"""Which layers get adapters, which are trained whole, and which are held in four bits."""

import importlib.util
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from peft import LoraConfig as PeftConfig
from peft.tuners.tuners_utils import check_target_module_exists

from ftkit.config.adapter_defaults import PROJECTOR
from ftkit.config.lora import pattern_matches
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
    # These take an adapter only where they are named.
    tables: tuple[str, ...] = ()  # embeddings
    head_layers: tuple[str, ...] = ()  # the output layer, and any between it and the base model
    modules: tuple[str, ...] = ()  # all that can be trained whole, parents first
    towers: tuple[str, ...] = ()
    ends: tuple[str, ...] = ()  # the token embeddings and the output layer
    tied: bool = False  # whether those two share their weight


@dataclass(frozen=True)
class Targets:
    linears: tuple[str, ...]
    experts: tuple[str, ...] = ()
    tokens: tuple[int, ...] = ()  # ids whose embeddings are trained
    tables: tuple[str, ...] = ()  # embeddings with an adapter
    saved: tuple[str, ...] = ()  # modules that are trained whole; none is inside another
    quantised: tuple[str, ...] = ()  # projections and expert banks

    def trains_whole(self, path: str) -> bool:
        return any(f"{path}.".startswith(f"{saved}.") for saved in self.saved)


def choose_targets(lora: LoraConfig, model: ModelConfig, found: Candidates, tokens: Sequence[int] = ()) -> Targets:
    experts = found.experts if lora.experts else ()
    projector = found.projector if model.projector == "lora" else ()
    layers = found.language + (found.vision if model.vision_encoder == "lora" else ())
    if (wanted := lora.target_modules) != "all-linear":
        named = (*layers, *found.tables, *found.head_layers)
        # The experts' matrices are no modules, and `lora.experts` decides on them. Naming them is no mistake.
        adaptable = [*named, *projector, *_matrices(experts)]
        patterns = [wanted] if isinstance(wanted, str) else [[name] for name in wanted if name != "all-linear"]
        matched = {name for pattern in patterns for name in _match(pattern, adaptable, found)}
        matched |= set(layers) if isinstance(wanted, tuple) and "all-linear" in wanted else set()
        layers = tuple(name for name in named if name in matched)
    whole = Targets((), saved=choose_saved(lora, model, found))
    layers, experts, projector = (
        tuple(path for path in paths if not whole.trains_whole(path)) for paths in (layers, experts, projector)
    )
    if not set(layers) - set(found.vision) and not experts:
        raise UserError("lora.target_modules leaves nothing in the language model to train with an adapter.")
    if model.quantization:
        require_bitsandbytes()
    targets = Targets(
        linears=tuple(path for path in layers if path not in found.tables) + projector,
        experts=experts,
        tokens=tuple(tokens),
        tables=tuple(path for path in layers if path in found.tables),
        saved=whole.saved,
        quantised=quantised_layers(found, whole.saved) if model.quantization else (),
    )
    _refuse_what_peft_cannot_load(lora, found, targets)
    _refuse_idle_patterns(lora, targets)
    return targets


def choose_saved(lora: LoraConfig, model: ModelConfig, found: Candidates) -> tuple[str, ...]:
    """PEFT cannot wrap a list of modules, so the name of one stands for its members."""
    chosen = set()
    for name in lora.modules_to_save or ():
        if not (matched := {path for path in found.modules if _lies_in(path, name)}):
            advice = nearest(name, {path.rpartition(".")[2] for path in found.modules})
            raise UserError(f"lora.modules_to_save: {name} matches no module of this model that has weights. {advice}")
        chosen |= matched
    for key, is_projector in (("vision_encoder", False), ("projector", True)):
        if getattr(model, key) == "full":
            towers = tuple(f"{path}." for path in found.towers if bool(PROJECTOR.search(path)) == is_projector)
            if not towers:
                raise UserError(
                    f"model.{key}=full: this model has no separate {key.replace('_', ' ')}. Leave the key out, or name "
                    "the part in lora.modules_to_save."
                )
            chosen |= {path for path in found.modules if f"{path}.".startswith(towers)}
    if lora.ensure_weight_tying and found.tied and chosen & set(found.ends):
        chosen |= set(found.ends)
    outermost: list[str] = []
    for path in found.modules:
        if path in chosen and not (outermost and path.startswith(f"{outermost[-1]}.")):
            outermost.append(path)
    return tuple(outermost)


def tower_surprises(model: ModelConfig, typed: Collection[str], found: Candidates, targets: Targets) -> Iterator[str]:
    """Where other keys decide against `model.vision_encoder` or `model.projector`."""
    for key, layers in (("vision_encoder", found.vision), ("projector", found.projector)):
        mode, part = getattr(model, key), key.replace("_", " ")
        whole = any(map(targets.trains_whole, layers))
        if mode == "lora" and not whole and not set(layers) & set(targets.linears):
            cause = f"lora.target_modules names no layer of the {part}" if layers else f"this model has no {part}"
            yield f"model.{key}=lora has no effect: {cause}."
        if mode == "frozen" and whole and f"model.{key}" in typed:
            yield f"model.{key}=frozen has no effect: lora.modules_to_save has the {part} trained whole."


def quantised_layers(found: Candidates, modules_to_save: Sequence[str] = ()) -> tuple[str, ...]:
    """The language model's projections and expert banks, but for those that are trained whole."""
    layers = (*found.language, *found.experts)
    return tuple(path for path in layers if not any(_lies_in(path, name) for name in modules_to_save))


def require_bitsandbytes() -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise UserError("model.quantization=nf4 needs bitsandbytes. Run: pip install 'ftkit[qlora]'")


def _lies_in(path: str, name: str) -> bool:
    return f".{name}." in f".{path}."


def _matrices(experts: Sequence[str], names: Sequence[str] = EXPERT_MATRICES) -> list[str]:
    return [f"{path}.{name}" for path in experts for name in names]


def _refuse_what_peft_cannot_load(lora: LoraConfig, found: Candidates, targets: Targets) -> None:
    if lora.use_dora and targets.experts:
        raise UserError(
            "lora.use_dora cannot adapt routed experts: PEFT has no DoRA for fused weights, and could not load the "
            "adapter. Set lora.experts=false."
        )
    adapted = [path for path in found.ends if path in (*targets.tables, *targets.linears)]
    if adapted and found.tied and lora.ensure_weight_tying:
        raise UserError(
            f"lora.ensure_weight_tying cannot tie the adapter on {adapted[0]}. Set it to false, or move that layer "
            "from lora.target_modules to lora.modules_to_save."
        )
    half_tied = found.tied and sum(map(targets.trains_whole, found.ends)) == 1
    if targets.tokens and (adapted or half_tied):
        both = ",".join(path.rpartition(".")[2] for path in found.ends)
        clash = f"an adapter on {adapted[0]}" if adapted else "one of two tied matrices in lora.modules_to_save"
        raise UserError(
            f"dataset.added_tokens cannot be trained beside {clash}: PEFT could not load both. "
            f"Leave those layers frozen, or set lora.modules_to_save=[{both}]."
        )


def _refuse_idle_patterns(lora: LoraConfig, targets: Targets) -> None:
    if lora.init_from:  # the patterns are the adapter's, and PEFT saves idle ones
        return
    adapted = [*targets.linears, *targets.tables, *_matrices(targets.experts, ("gate_up_proj", "down_proj"))]
    for key in ("rank_pattern", "alpha_pattern"):
        for pattern in getattr(lora, key):
            if not any(pattern_matches(pattern, path) for path in adapted):
                advice = nearest(pattern, {path.rpartition(".")[2] for path in adapted})
                raise UserError(f"lora.{key}: {pattern} matches the end of no adapted layer's path. {advice}")


def matching(pattern: str | list[str], names: Collection[str]) -> list[str]:
    """PEFT's rule: a string is a regular expression for the whole path, and a list holds endings."""
    config = PeftConfig(target_modules=pattern)
    return [name for name in names if check_target_module_exists(config, name)]


def _match(pattern: str | list[str], adaptable: list[str], found: Candidates) -> list[str]:
    shown = pattern if isinstance(pattern, str) else pattern[0]
    if isinstance(pattern, str) and pattern.isidentifier():
        pattern = [pattern]  # `target_modules=q_proj` can only mean the name
    try:
        matched = matching(pattern, adaptable)
    except re.error as error:
        raise UserError(f"lora.target_modules={shown} is not a regular expression: {error}.") from error
    refused = dict(found.refused)
    for name in matching(pattern, refused):
        raise UserError(f"lora.target_modules: {shown} matches {name}, which takes no adapter: {refused[name]}.")
    if matched:
        return matched
    for key, frozen in (("vision_encoder", found.vision), ("projector", found.projector)):
        if matching(pattern, frozen):
            raise UserError(f"lora.target_modules: {shown} matches only frozen layers. Set model.{key}=lora.")
    advice = nearest(shown, {name.rpartition(".")[2] for name in adaptable})
    listed = f" For a list, write [{shown}]." if "," in shown else ""
    raise UserError(f"lora.target_modules: {shown} matches no linear layer of this model. {advice}{listed}")
