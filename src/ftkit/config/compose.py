"""Layers of keys into one `Config`, remembering which layer set each key."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ftkit.config.adapter_defaults import adapter_defaults
from ftkit.config.dataset import SOURCE_KEYS
from ftkit.config.decode import decode, unknown_key, walk_keys
from ftkit.config.manifest import checkpoints_in, named_checkpoints
from ftkit.config.overrides import GROUPS, parse_overrides
from ftkit.config.presets import read_config_file, read_preset
from ftkit.config.resume_defaults import resume_defaults
from ftkit.config.schema import Config
from ftkit.config.stand_in import stand_in_for
from ftkit.errors import UserError

_FIELDS = {name: field for name, _, field in walk_keys(Config)}
_MAPPINGS = [name for name, field in _FIELDS.items() if field.default_factory is dict]
_DATA_SOURCE = tuple(f"dataset.{name}" for name in SOURCE_KEYS)
_RECIPE_OF_SECTION = {"dpo": "lora_dpo_distributed", "mlm": "lora_mlm_distributed", "kd": "lora_kd_distributed"}

Layer = tuple[str, dict[str, Any]]  # where it came from, and its dotted keys


@dataclass(frozen=True)
class Composed:
    config: Config
    origins: Mapping[str, str]  # a key that is absent has its default


def compose(overrides: Sequence[str] = (), config_file: str | None = None, config_dir: str | None = None) -> Composed:
    """Later wins: defaults, model preset, recipe, an adapter or checkpoint, other presets, file, command line."""
    chosen, typed = parse_overrides(list(overrides))
    from_file = read_config_file(config_file) if config_file else {}
    in_file = {group: from_file.pop(group) for group in GROUPS if isinstance(from_file.get(group), str)}
    chosen = {"recipe": Config.recipe} | in_file | chosen

    def presets(*groups: str) -> list[Layer]:
        return [_preset_layer(group, chosen[group], config_dir) for group in groups if group in chosen]

    brought = presets("model", "recipe")
    own = [
        *presets("dataset", "parallel"),
        (f"--config {config_file}", dict(_flatten(from_file))),
        ("command line", dict(pair for name, value in typed for pair in _flatten({name: value}))),
    ]
    typed_keys = {name for _, keys in own for name in keys}
    names_data = any("dataset.path" in keys or keys.get("dataset.mix") for _, keys in own)
    if names_data:
        brought = [(origin, _without(keys, _DATA_SOURCE)) for origin, keys in brought]
    composed = _inherit(brought, own, names_data, typed_keys)
    _refuse_other_recipes_keys(composed)
    return composed


def _inherit(brought: list[Layer], own: list[Layer], names_data: bool, typed_keys: set[str]) -> Composed:
    """Between the two lists of layers comes what a checkpoint or an adapter to start from supplies."""
    composed = _merge([*brought, *own])
    resume, output_dir = composed.config.resume, composed.config.output_dir
    replaced: tuple[str, ...] = ("model.path", "model.revision") if "model.path" in composed.origins else ()
    if resume == "auto" and output_dir is None:
        raise UserError("resume=auto looks for checkpoints in output_dir, which is not set. Name the run's folder.")

    checkpoints = []
    if resume == "auto":
        checkpoints = list(checkpoints_in(Path(str(output_dir)).expanduser()).values())
    elif resume is not None and not (checkpoints := named_checkpoints(resume)):
        own = [*own, (f"resume={resume}", {"lora.init_from": _escape(resume)})]
        composed = _merge([*brought, *own])

    adapter = composed.config.lora.init_from
    if stand_in := stand_in_for(adapter, checkpoints):
        own = [*own, (f"the checkpoint in {stand_in.folder}", {"lora.init_from": _escape(str(stand_in.folder))})]
    if checkpoints and resume != "auto":
        replaced += _DATA_SOURCE if names_data else ()
        replaced += ("train.max_steps",) if "train.epochs" in typed_keys else ()
        origin, inherited = f"the checkpoint in {resume}", resume_defaults(checkpoints)
    elif stand_in:
        origin, inherited = f"the checkpoint in {stand_in.folder}", stand_in.keys
    elif adapter:
        origin, inherited = f"the adapter in {adapter}", dict(_flatten(adapter_defaults(adapter)))
    else:
        return composed
    return _merge([*brought, (origin, _without(_escape(inherited), replaced)), *own])


def _refuse_other_recipes_keys(composed: Composed) -> None:
    """A run's own config.yaml lists every key, so only a value that is not the default counts."""
    config = composed.config
    if config.recipe.endswith(".py"):
        return
    for section, recipe in _RECIPE_OF_SECTION.items():
        defaults = dataclasses.asdict(getattr(Config(), section))
        for name, value in dataclasses.asdict(getattr(config, section)).items():
            if config.recipe != recipe and value != defaults[name]:
                key = f"{section}.{name}"
                raise UserError(
                    f"{key}={value} (from {composed.origins.get(key, 'a preset')}) would have no effect under "
                    f"recipe={config.recipe}. Add recipe={recipe}, or leave the key out."
                )


def to_yaml(config: Config) -> str:
    """The text that `--config` reads back to an equal `Config`."""
    return OmegaConf.to_yaml(_escape(dataclasses.asdict(config)))


def _preset_layer(group: str, name: str, config_dir: str | None) -> Layer:
    own_recipe = group == "recipe" and name.endswith(".py")
    keys = {} if own_recipe else dict(_flatten(read_preset(group, name, config_dir)))
    return f"{group}={name}", ({"recipe": name} | keys if group == "recipe" else keys)


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for part, value in values.items():
        name = f"{prefix}{part}"
        if name in _FIELDS or any(name.startswith(f"{mapping}.") for mapping in _MAPPINGS):
            yield name, value
        elif isinstance(value, Mapping):
            yield from _flatten(value, f"{name}.")
        elif inside := [known for known in _FIELDS if known.startswith(f"{name}.")]:
            raise UserError(f"{name} is a section, not a value. Set one of its keys, such as {inside[0]}.")
        else:
            raise unknown_key(name, list(_FIELDS))


def _without(keys: dict[str, Any], dropped: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in keys.items() if ".".join(name.split(".")[:2]) not in dropped}


def _merge(layers: list[Layer]) -> Composed:
    tree = OmegaConf.create(dataclasses.asdict(Config()))
    origins = {}
    try:
        for origin, keys in layers:
            for name, value in keys.items():
                OmegaConf.update(tree, name, value, merge=False)
                origins[name] = origin
        values = OmegaConf.to_container(tree, resolve=True)
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"Cannot resolve {error.full_key}: {cause}. For a literal ${{, write \\${{.") from error
    return Composed(decode(Config, values), origins)


def _escape(value: Any) -> Any:
    """Keep OmegaConf from reading `${` in finished text as an interpolation."""
    if isinstance(value, dict):
        return {name: _escape(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escape(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
