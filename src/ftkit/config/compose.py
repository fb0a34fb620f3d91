"""Presets, a file, the command line and what a run starts from, composed into one `Config`."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from ftkit.config.adapter_defaults import adapter_defaults
from ftkit.config.dataset import SOURCE_KEYS
from ftkit.config.layers import FIELDS, Composed, Layer, escape, flatten, merge, without
from ftkit.config.manifest import Damaged, checkpoints_in, named_checkpoints, read_manifest
from ftkit.config.overrides import GROUPS, parse_overrides
from ftkit.config.presets import own_recipe_file, preset_files, preset_names, read_config_file, read_preset
from ftkit.config.resume_defaults import resume_defaults
from ftkit.config.schema import Config
from ftkit.config.stand_in import stand_in_for
from ftkit.config.torchtune.convert import convert, is_torchtune
from ftkit.errors import UserError

_DATA_SOURCE = tuple(f"dataset.{name}" for name in SOURCE_KEYS)
_RECIPE_OF_SECTION = {"dpo": "lora_dpo_distributed", "mlm": "lora_mlm_distributed", "kd": "lora_kd_distributed"}


@dataclasses.dataclass(frozen=True)
class Stated:
    """The layers that the arguments name."""

    brought: list[Layer]  # by the model and the recipe
    own: list[Layer]  # the user's choices, which also win over a checkpoint or an adapter
    names_data: bool
    names_recipe: bool
    notes: tuple[str, ...]


def compose(
    overrides: Sequence[str] = (),
    config_file: str | None = None,
    config_dir: str | None = None,
    world_size: int | None = None,
) -> Composed:
    """Later wins: defaults, model preset, recipe, an adapter or checkpoint, other presets, file, command line."""
    stated = stated_layers(overrides, config_file, config_dir)
    if not stated.names_recipe and (recipe := _recipe_to_resume(stated)):
        stated = stated_layers([f"recipe={recipe}", *overrides], config_file, config_dir)
    composed = _inherit(stated, world_size)
    _refuse_other_recipes_keys(composed)
    return dataclasses.replace(composed, notes=stated.notes)


def stated_layers(overrides: Sequence[str], config_file: str | None, config_dir: str | None) -> Stated:
    chosen, typed = parse_overrides(list(overrides))
    from_file, notes = ({}, ()) if config_file is None else _read_file(config_file, [name for name, _ in typed])
    typed_presets = [f"{group}={name}" for group, name in chosen.items()]
    in_file = {group: from_file.pop(group) for group in GROUPS if isinstance(from_file.get(group), str)}
    names_recipe = "recipe" in in_file | chosen
    chosen = {"recipe": Config.recipe} | in_file | chosen

    def presets(*groups: str) -> list[Layer]:
        return [_preset_layer(group, chosen[group], config_dir) for group in groups if group in chosen]

    brought = presets("model", "recipe")
    file_keys, typed_keys = dict(flatten(from_file)), dict(pair for key, own in typed for pair in flatten({key: own}))
    own = [*presets("dataset", "parallel"), (f"--config {config_file}", file_keys), ("command line", typed_keys)]
    for origin, keys in (layer for layer in (*brought, *own) if layer[0] in typed_presets):
        notes += _shadowed(origin, {name: keys[name] for name in keys if name not in typed_keys}, file_keys)
    names_data = any("dataset.path" in keys or keys.get("dataset.mix") for _, keys in own)
    if names_data:
        brought = [(origin, without(keys, _DATA_SOURCE)) for origin, keys in brought]
    return Stated(brought, own, names_data, names_recipe, notes)


def to_yaml(config: Config) -> str:
    """The text that `--config` reads back to an equal `Config`."""
    return OmegaConf.to_yaml(escape(dataclasses.asdict(config)))


def _read_file(path: str, typed: list[str]) -> tuple[dict[str, Any], tuple[str, ...]]:
    if not path:
        raise UserError("--config is empty. Name a YAML file, or leave it out.")
    content = read_config_file(path)
    if not is_torchtune(content):
        return content, ()
    converted = convert(content, path)
    for name in typed:
        if name not in FIELDS and name in converted.counterparts:
            raise UserError(
                f"{name} is torchtune's key, and overrides are ftkit's. Use {converted.counterparts[name]}."
            )
    return converted.keys, converted.notes


def _shadowed(preset: str, keys: dict[str, Any], file_keys: dict[str, Any]) -> tuple[str, ...]:
    """A run's config.yaml and a torchtune file set nearly every key, which leaves a typed preset little to do."""
    if not (lost := [name for name, value in keys.items() if file_keys.get(name, value) != value]):
        return ()
    return (f"--config wins over {preset} in: {', '.join(lost)}. To change such a key, type it as KEY=VALUE.",)


def _recipe_to_resume(stated: Stated) -> str | None:
    """A bundled one only: a checkpoint must not be able to name the code that runs."""
    if not any(keys.get("resume") for _, keys in stated.own):
        return None
    resume = merge([*stated.brought, *stated.own]).config.resume
    for folder in named_checkpoints(resume) if resume is not None and resume != "auto" else []:
        with contextlib.suppress(Damaged):  # the start of the run reports it
            recipe = read_manifest(folder).config.get("recipe")
            return recipe if recipe in preset_names("recipe") else None
    return None


def _preset_layer(group: str, name: str, config_dir: str | None) -> Layer:
    if group != "recipe":
        return f"{group}={name}", dict(flatten(read_preset(group, name, config_dir)))
    file = own_recipe_file(name, config_dir)
    bare = name.endswith(".py") or (file and preset_files(group, config_dir)[name] == file)
    keys = {"recipe": name} | ({} if bare else dict(flatten(read_preset(group, name, config_dir))))
    return f"recipe={name}", keys | ({"recipe": escape(str(file))} if file else {})


def _inherit(stated: Stated, world_size: int | None) -> Composed:
    """Between the two lists of layers comes what a checkpoint or an adapter to start from supplies."""
    brought, own = stated.brought, stated.own
    composed = merge([*brought, *own], world_size)
    resume, output_dir = composed.config.resume, composed.config.output_dir
    replaced: tuple[str, ...] = ("model.path", "model.revision") if "model.path" in composed.origins else ()
    if resume == "auto" and output_dir is None:
        raise UserError("resume=auto looks for checkpoints in output_dir, which is not set. Name the run's folder.")

    checkpoints = []
    if resume == "auto":
        checkpoints = list(checkpoints_in(Path(str(output_dir)).expanduser()).values())
    elif resume is not None and not (checkpoints := named_checkpoints(resume)):
        own = [*own, (f"resume={resume}", {"lora.init_from": escape(resume)})]
        composed = merge([*brought, *own], world_size)

    adapter = composed.config.lora.init_from
    if stand_in := stand_in_for(adapter, checkpoints):
        own = [*own, (f"the checkpoint in {stand_in.folder}", {"lora.init_from": escape(str(stand_in.folder))})]
    if checkpoints and resume != "auto":
        replaced += _DATA_SOURCE if stated.names_data else ()
        replaced += ("train.max_steps",) if any("train.epochs" in keys for _, keys in own) else ()
        origin, inherited = f"the checkpoint in {resume}", resume_defaults(checkpoints)
    elif stand_in:
        origin, inherited = f"the checkpoint in {stand_in.folder}", stand_in.keys
    elif adapter:
        origin, inherited = f"the adapter in {adapter}", dict(flatten(adapter_defaults(adapter)))
    else:
        return composed
    return merge([*brought, (origin, without(escape(inherited), replaced)), *own], world_size)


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
