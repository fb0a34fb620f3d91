"""Which layers get adapters, which are trained whole, and which are quantised to NF4."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from peft import LoraConfig as PeftConfig
from peft.tuners.tuners_utils import check_target_module_exists

from ftkit.adapters.quantisation.config import Quantisation
from ftkit.adapters.quantisation.formats import require_bitsandbytes
from ftkit.config.adapter_defaults import PROJECTOR
from ftkit.config.lora import pattern_matches
from ftkit.config.schema import LoraConfig, ModelConfig
from ftkit.errors import UserError, nearest

# The names by which users and PEFT refer to the matrices of fused experts.
EXPERT_MATRICES = ("gate_proj", "up_proj", "gate_up_proj", "down_proj")
_AUDIO = "audio"  # in the path of a tower that no data reaches. It takes an adapter only where it is named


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
    classifier: tuple[str, ...] = ()  # the modules of a classifier's head, with any pooler first
    ends: tuple[str, ...] = ()  # the token embeddings and the output layer
    tied: bool = False  # whether those two share their weight
    expert_matrices: tuple[str, str] = ("gate_up_proj", "down_proj")  # the first is `up_proj` if they have no gate
    quantisation: Quantisation | None = None  # of a checkpoint that is already quantised


@dataclass(frozen=True)
class Targets:
    """What a run trains and quantises, by the layers' paths."""

    linears: tuple[str, ...]
    experts: tuple[str, ...] = ()
    tokens: tuple[int, ...] = ()  # ids whose embeddings are trained
    tables: tuple[str, ...] = ()  # embeddings with an adapter
    saved: tuple[str, ...] = ()  # modules that are trained whole; none is inside another
    quantised: tuple[str, ...] = ()  # projections and expert banks that are quantised to NF4 as they are loaded
    dequantises: bool = False  # whether a checkpoint's quantised weights are held in the run's dtype

    def trains_whole(self, path: str) -> bool:
        return any(f"{path}.".startswith(f"{saved}.") for saved in self.saved)


def choose_targets(lora: LoraConfig, model: ModelConfig, found: Candidates, tokens: Sequence[int] = ()) -> Targets:
    """Resolve the config's `target_modules` and related keys against a model's layers, or refuse them."""
    experts = found.experts if lora.experts else ()
    projector = found.projector if model.projector == "lora" else ()
    encoders = found.vision if model.vision_encoder == "lora" else ()
    layers = found.language + tuple(path for path in encoders if _AUDIO not in path)
    if (wanted := lora.target_modules) != "all-linear":
        named = (*found.language, *encoders, *found.tables, *found.head_layers)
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
    elif _is_bitsandbytes(found):
        require_bitsandbytes(f"model.path={model.path} is stored in four bits, and training on it")
    targets = Targets(
        linears=tuple(path for path in layers if path not in found.tables) + projector,
        experts=experts,
        tokens=tuple(tokens),
        tables=tuple(path for path in layers if path in found.tables),
        saved=whole.saved,
        quantised=quantised_layers(found, whole.saved) if model.quantization else (),
    )
    _refuse_what_peft_cannot_load(lora, found, targets)
    _refuse_idle_patterns(lora, found, targets)
    return targets


def choose_saved(lora: LoraConfig, model: ModelConfig, found: Candidates) -> tuple[str, ...]:
    """Return the outermost modules that are trained whole.

    PEFT cannot wrap a list of modules, so the name of one stands for its members.
    """
    chosen = set()
    for name in lora.modules_to_save or ():
        if not (matched := {path for path in found.modules if _lies_in(path, name)}):
            advice = nearest(name, {path.rpartition(".")[2] for path in found.modules})
            raise UserError(f"lora.modules_to_save: {name} matches no module of this model that has weights. {advice}")
        chosen |= matched
    if not (lora.init_from and chosen & set(found.classifier[-1:])):  # else the adapter says whether it has a pooler
        chosen |= set(found.classifier)
    inside = tuple(f"{path}." for path in found.towers if _AUDIO not in path)
    of_towers = [path for path in found.modules if f"{path}.".startswith(inside)]
    projector = [path for path in of_towers if PROJECTOR.search(path)]
    # Qwen's encoder holds the projector, so it is trained part by part unless both are trained whole.
    around = () if model.projector == "full" else {each.rpartition(".")[0] for each in projector}
    encoder = [path for path in of_towers if path not in projector and path not in around]
    for key, paths in (("vision_encoder", encoder), ("projector", projector)):
        if getattr(model, key) == "full":
            if not paths:
                raise UserError(
                    f"model.{key}=full: this model has no separate {key.replace('_', ' ')}. Leave the key out, or name "
                    "the part in lora.modules_to_save."
                )
            chosen |= set(paths)
    if lora.ensure_weight_tying and found.tied and chosen & set(found.ends):
        chosen |= set(found.ends)
    outermost: list[str] = []
    for path in found.modules:
        if path in chosen and not (outermost and path.startswith(f"{outermost[-1]}.")):
            outermost.append(path)
    return tuple(outermost)


def tower_surprises(model: ModelConfig, typed: Collection[str], found: Candidates, targets: Targets) -> Iterator[str]:
    """Yield a warning wherever other keys override `model.vision_encoder` or `model.projector`."""
    for key, layers in (("vision_encoder", found.vision), ("projector", found.projector)):
        mode, part = getattr(model, key), key.replace("_", " ")
        whole = any(map(targets.trains_whole, layers))
        if mode == "lora" and not whole and not set(layers) & set(targets.linears):
            absent = f"this model has no {part}" + (
                " with a linear layer, though full may train one" if found.towers else ""
            )
            cause = f"lora.target_modules names no layer of the {part}" if layers else absent
            yield f"model.{key}=lora has no effect: {cause}."
        if mode == "frozen" and whole and f"model.{key}" in typed:
            yield f"model.{key}=frozen has no effect: lora.modules_to_save has the {part} trained whole."


def quantised_layers(found: Candidates, modules_to_save: Sequence[str] = ()) -> tuple[str, ...]:
    """Return the layers that `model.quantization=nf4` quantises: the language model's projections and expert banks.

    A checkpoint from bitsandbytes already has that size, and stays as it is, with the layers that its author spared.
    """
    layers = () if _is_bitsandbytes(found) else (*found.language, *found.experts)
    return tuple(path for path in layers if not any(_lies_in(path, name) for name in modules_to_save))


def _is_bitsandbytes(found: Candidates) -> bool:
    return found.quantisation is not None and found.quantisation.format.is_bitsandbytes


def _lies_in(path: str, name: str) -> bool:
    return f".{name}." in f".{path}."


def _matrices(experts: Sequence[str], names: Sequence[str] = EXPERT_MATRICES) -> list[str]:
    return [f"{path}.{name}" for path in experts for name in names]


def _refuse_what_peft_cannot_load(lora: LoraConfig, found: Candidates, targets: Targets) -> None:
    """Raise `UserError` for a choice of targets whose adapter PEFT could not load."""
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


def _refuse_idle_patterns(lora: LoraConfig, found: Candidates, targets: Targets) -> None:
    """Raise `UserError` for a rank or alpha pattern that matches no adapted layer."""
    if lora.init_from:  # the patterns are the adapter's, and PEFT saves idle ones
        return
    adapted = [*targets.linears, *targets.tables, *_matrices(targets.experts, found.expert_matrices)]
    for key in ("rank_pattern", "alpha_pattern"):
        for pattern in getattr(lora, key):
            if not any(pattern_matches(pattern, path) for path in adapted):
                advice = nearest(pattern, {path.rpartition(".")[2] for path in adapted})
                raise UserError(f"lora.{key}: {pattern} matches the end of no adapted layer's path. {advice}")


def matching(pattern: str | list[str], names: Collection[str]) -> list[str]:
    """Return the names that match, as in PEFT: a string is a regular expression, and a list holds endings."""
    config = PeftConfig(target_modules=pattern)
    return [name for name in names if check_target_module_exists(config, name)]


def _match(pattern: str | list[str], adaptable: list[str], found: Candidates) -> list[str]:
    """Return the adaptable layers that one pattern matches, or raise `UserError` that says why none does."""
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
