"""Composing one `Config` from presets, files, the command line, and the checkpoint or adapter to start from."""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ftkit.config.adapter_defaults import adapter_defaults
from ftkit.config.dataset import SOURCE_KEYS
from ftkit.config.hydra_section import hydra_section, with_output_dir
from ftkit.config.interpolation import escape
from ftkit.config.layers import COMMAND_LINE, AdapterOrigin, Composed, FileOrigin, Layer, flatten, merge
from ftkit.config.manifest import Damaged, checkpoints_in, named_checkpoints, read_manifest
from ftkit.config.presets import preset_names
from ftkit.config.recipes import bundled_recipe_with, is_own_recipe, recipe_named
from ftkit.config.resume_defaults import kept_on_resuming, resume_defaults, stand_in_for
from ftkit.config.schema import RECIPE_SECTIONS, Config
from ftkit.config.sources import Sources, read_sources
from ftkit.config.trust import foreign_settings
from ftkit.config.yaml_files import no_break_space_hint
from ftkit.errors import UserError

_DATA_SOURCE = tuple(f"dataset.{name}" for name in SOURCE_KEYS)
# What else a preset or a torchtune config has chosen for the data set that it names.
_WITH_PRESET_DATA = (*_DATA_SOURCE, "lr_scheduler.warmup_steps", "lr_scheduler.warmup_ratio")
_WITH_TORCHTUNE_DATA = (*_DATA_SOURCE, "dataset.train_on", "dataset.system_prompt")
_WEAK_GROUPS = ("model", "recipe")  # a checkpoint, an adapter or other data win over what their presets bring

Paths = str | Path | Sequence[str] | None


@dataclasses.dataclass(frozen=True)
class Request:
    """What a command says about its config."""

    overrides: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # of `--config` and `--config-name`, merged in this order
    folders: tuple[str, ...] = ()  # of `--config-path` and `--config-dir`, where config groups are looked for
    world_size: int | None = None  # for `${per_device:N}`; None is the launcher's
    trusts_files: bool = True  # whether a recipe that only a file names may be run to learn its keys
    job_number: int | None = None  # the run's place in a sweep
    clock: dict[str, Any] | None = None  # OmegaConf's cache from an earlier config, so that `${now:...}` stays the same

    def adding(self, *overrides: str) -> "Request":
        """Return this request with more overrides at its end."""
        return dataclasses.replace(self, overrides=(*self.overrides, *overrides))


@dataclasses.dataclass(frozen=True)
class Stated:
    """The layers that a command names, before a checkpoint or an adapter adds its own."""

    request: Request
    sources: Sources
    layers: list[Layer]
    notes: tuple[str, ...]
    left_behind: tuple[str, ...]  # keys that went with a data set which another one replaces
    runs_recipe: bool  # whether a user's recipe may be run to learn its keys
    hydra: DictConfig | None

    def merge(self, layers: Sequence[Layer] | None = None) -> Composed:
        """Merge `layers`, or else the stated ones."""
        try:
            layers = self.layers if layers is None else layers
            return merge(layers, self.request.world_size, self.runs_recipe, self.hydra, self.request.clock)
        except UserError as error:
            hints = (no_break_space_hint(file) for layer in self.layers for file in layer.files if file)
            raise UserError(f"{error}{next(filter(None, hints), '')}") from error

    def preview(self, layers: Sequence[Layer] | None = None) -> Composed:
        """Merge all but the keys that reach into a list, which a checkpoint may be yet to supply."""
        layers = self.layers if layers is None else layers
        return self.merge([layer._replace(keys=_outside_lists(layer.keys)) for layer in layers])


def compose(
    overrides: Sequence[str] = (),
    config_file: Paths = None,
    config_dir: Paths = None,
    world_size: int | None = None,
    trusts_file: bool = True,
) -> Composed:
    """Compose a run's config. The arguments are those of a `Request`."""
    return compose_request(
        Request(tuple(overrides), _listed(config_file), _listed(config_dir), world_size, trusts_file)
    )


def compose_request(request: Request) -> Composed:
    """Compose a config. Later wins: defaults, model, recipe, adapter or checkpoint, other presets, files, overrides."""
    stated = state(request)
    names_recipe = any(layer.group != "recipe" and "recipe" in layer.keys for layer in stated.layers)
    names_recipe |= bool(stated.sources.choices.options.get("recipe"))
    if not names_recipe and (recipe := _recipe_to_resume(stated)):
        stated, names_recipe = state(request.adding(f"recipe={recipe}")), True
    composed = _inherit(stated)
    if stated.runs_recipe:
        _refuse_other_recipes_keys(composed)
    origins = {name: origin for name, origin in composed.origins.items() if name != "recipe" or names_recipe}
    notes = stated.notes + _named_by_files(composed, stated)
    return dataclasses.replace(composed, origins=origins, notes=notes, in_sweep=request.job_number is not None)


def state(request: Request) -> Stated:
    """Read the layers that a command names."""
    sources = read_sources(request.overrides, request.files, request.folders)
    hydra = hydra_section(sources, request.overrides, request.job_number)
    layers = with_output_dir(sources.layers, in_sweep=request.job_number is not None)
    layers, notes, left_behind = _with_one_data_set(layers)
    notes = sources.notes + notes + _shadowed_presets(layers, sources.typed_presets)
    recipe = [layer for layer in layers if "recipe" in layer.keys][-1]
    is_harmless = recipe.keys["recipe"] in preset_names("recipe") or recipe.origin in sources.typed_presets
    runs_recipe = request.trusts_files or not request.files or is_harmless
    return Stated(request, sources, layers, notes, left_behind, runs_recipe, hydra)


def to_yaml(config: Config, unchecked: Mapping[str, Any] | None = None) -> str:
    """Return the text that `--config` reads back to an equal `Config`."""
    return OmegaConf.to_yaml(escape({**dataclasses.asdict(config), **(unchecked or {})}))


def _listed(paths: Paths) -> tuple[str, ...]:
    if isinstance(paths, str | Path):
        return (str(paths),)
    return tuple(map(str, paths or ()))


def _outside_lists(keys: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keys.items() if not any(map(str.isdecimal, name.split(".")))}


def _names_data(layer: Layer) -> bool:
    return "dataset.path" in layer.keys or bool(layer.keys.get("dataset.mix"))


def _with_one_data_set(layers: list[Layer]) -> tuple[list[Layer], tuple[str, ...], tuple[str, ...]]:
    """Drop the data set that a model, a recipe or a torchtune config brings, where the user names another.

    Its split and columns would not fit the other one. Returns the layers, notes for the user, and the keys that went.
    """
    kept, notes, left_behind = [], [], []
    for place, layer in enumerate(layers):
        chosen = [other for other in layers[:place] if other.group not in _WEAK_GROUPS and not layer.from_torchtune]
        others = [other for other in (*chosen, *layers[place + 1 :]) if _names_data(other)]
        is_replaced = bool(others) and others[-1].keys.get("dataset.path") != layer.keys.get("dataset.path", "")
        dropped: tuple[str, ...] = ()
        if layer.from_torchtune and is_replaced:
            dropped = _WITH_TORCHTUNE_DATA
        elif layer.group in _WEAK_GROUPS and others:
            dropped = _WITH_PRESET_DATA if is_replaced and _names_data(layer) else _DATA_SOURCE
        kept.append(layer.without(dropped))
        gone = [name for name in layer.keys if name not in (*kept[-1].keys, "dataset.path", "dataset.mix")]
        left_behind += gone
        if layer.from_torchtune and (unused := [name for name in gone if name not in layers[-1].keys]):
            notes.append(
                f"Other data is named, so what {layer.files[0]} says of its own does not apply: {', '.join(unused)}."
            )
    return kept, tuple(notes), tuple(left_behind)


def _shadowed_presets(layers: list[Layer], typed_presets: Sequence[str]) -> tuple[str, ...]:
    """Return a note for each typed preset that a file overrules. A run's config.yaml, for one, sets every key."""
    notes = []
    for place, preset in enumerate(layers):
        later = [layer for layer in layers[place + 1 :] if isinstance(layer.origin, FileOrigin)]
        in_files = {name: value for layer in later for name, value in layer.keys.items() if name not in layers[-1].keys}
        lost = [name for name, value in preset.keys.items() if in_files.get(name, value) != value]
        if lost and preset.origin in typed_presets:
            notes.append(
                f"--config wins over {preset.origin} in: {', '.join(lost)}. To change such a key, type it as KEY=VALUE."
            )
    return tuple(notes)


def _named_by_files(composed: Composed, stated: Stated) -> tuple[str, ...]:
    """Return a note that shows the code and the tracker's account that files name, which may be someone else's."""
    untyped = {layer.origin for layer in stated.layers} - {COMMAND_LINE, *stated.sources.typed_presets}
    named = [
        f"{name}={value}"
        for name, value in foreign_settings(composed.config).items()
        if composed.origins.get(name, composed.origins.get("dataset.mix")) in untyped
    ]
    files = " ".join(f"--config {path}" for path in stated.request.files)
    return (f"{files} names code to run or an account to log to: {', '.join(named)}",) if named and files else ()


def _recipe_to_resume(stated: Stated) -> str | None:
    """Return the recipe of the checkpoint in `resume`, if it is a bundled one: a checkpoint never chooses code."""
    if not any(layer.keys.get("resume") for layer in stated.layers):
        return None
    resume = dataclasses.replace(stated, runs_recipe=False).preview().config.resume
    for folder in named_checkpoints(resume) if resume is not None and resume != "auto" else []:
        with contextlib.suppress(Damaged):  # the start of the run reports it
            recipe = read_manifest(folder).config.get("recipe")
            return recipe if recipe in preset_names("recipe") else None
    return None


def _inherit(stated: Stated) -> Composed:
    """Merge the layers, with the keys of the checkpoint or the adapter that the run starts from after the weak ones."""
    weak = list(itertools.takewhile(lambda layer: layer.group in _WEAK_GROUPS, stated.layers))
    own = stated.layers[len(weak) :]
    composed = stated.preview()
    resume, output_dir = composed.config.resume, composed.config.output_dir
    replaced: tuple[str, ...] = ("model.path", "model.revision") if "model.path" in composed.origins else ()
    if resume == "auto" and output_dir is None:
        raise UserError("resume=auto looks for checkpoints in output_dir, which is not set. Name the run's folder.")

    checkpoints = []
    if resume == "auto":
        checkpoints = list(checkpoints_in(Path(str(output_dir)).expanduser()).values())
    elif resume is not None and not (checkpoints := named_checkpoints(resume)):
        own = [*own, Layer(f"resume={resume}", {"lora.init_from": escape(resume)})]
        composed = stated.preview([*weak, *own])

    if kept := escape(kept_on_resuming(checkpoints, stated.left_behind)):
        # A stored config.yaml lists every key, so its length of null is no choice of the user's.
        unset = ("dataset.max_seq_len",) if composed.config.dataset.max_seq_len is None else ()
        own = [layer.without(unset if isinstance(layer.origin, FileOrigin) else ()) for layer in own]
        own = [Layer(f"the checkpoint in {checkpoints[0]}", kept), *own]
        composed = stated.preview([*weak, *own])

    adapter = composed.config.lora.init_from
    if stand_in := stand_in_for(adapter, checkpoints):
        own = [*own, Layer(f"the checkpoint in {stand_in.folder}", {"lora.init_from": escape(str(stand_in.folder))})]
    if checkpoints and resume != "auto":
        replaced += _DATA_SOURCE if any(map(_names_data, stated.layers[len(weak) :])) else ()
        replaced += ("train.max_steps",) if any("train.epochs" in layer.keys for layer in own) else ()
        origin, inherited = f"the checkpoint in {resume}", resume_defaults(checkpoints, type(composed.config))
    elif stand_in:
        origin, inherited = f"the checkpoint in {stand_in.folder}", stand_in.keys
    elif adapter:
        origin, inherited = AdapterOrigin(f"the adapter in {adapter}"), dict(flatten(adapter_defaults(adapter)))
    else:
        is_whole = all(layer.keys == _outside_lists(layer.keys) for layer in stated.layers)
        return composed if is_whole else stated.merge([*weak, *own])
    if inherited.get("model.path") == composed.config.model.path and composed.config.model.revision is None:
        replaced = tuple(name for name in replaced if name != "model.revision")  # the same model, at its commit
    return stated.merge([*weak, Layer(origin, escape(inherited)).without(replaced), *own])


def _refuse_other_recipes_keys(composed: Composed) -> None:
    """Refuse a key such as `dpo.beta` under a recipe that does not read it.

    A run's own config.yaml lists every key, so only a value that is not the default counts. In ftkit 0.1 a user's
    recipe had only these keys to use as its own, so what such a run has stored is accepted.
    """
    config, defaults = composed.config, type(composed.config)()
    for section in RECIPE_SECTIONS:
        for name, value in vars(getattr(config, section)).items():
            key, default = f"{section}.{name}", getattr(getattr(defaults, section), name)
            origin = composed.origins.get(key, "a preset")
            is_stored = is_own_recipe(config.recipe) and (config.resume or isinstance(origin, FileOrigin))
            if value != default and not is_stored and section not in recipe_named(config.recipe).section_names:
                raise UserError(
                    f"{key}={value} (from {origin}) would have no effect under recipe={config.recipe}. "
                    f"Add recipe={bundled_recipe_with(section)}, or leave the key out."
                )
