"""From the key `recipe` to the recipe's file, its `Recipe`, and the config class that has its keys."""

import dataclasses
import functools
from pathlib import Path

import yaml

from ftkit.config.presets import BUNDLED, preset_files, preset_names
from ftkit.config.schema import RECIPE_SECTIONS, Config
from ftkit.errors import UserError, nearest
from ftkit.recipe import Recipe, load_recipe


def is_own_recipe(name: str) -> bool:
    """Return whether a value of the key `recipe` is the path of a user's file, as against a bundled recipe's name."""
    return name.endswith(".py")


def recipe_file(name: str) -> Path:
    """Return the file that declares a recipe. A preset such as QLoRA's takes that of the first of its defaults."""
    if is_own_recipe(name):
        if not (file := Path(name).expanduser()).is_file():
            raise UserError(f"recipe={name} does not exist. Check the path.")
        return file
    if name not in (presets := preset_files("recipe")):
        raise UserError(f"recipe={name} does not exist. {nearest(name, presets)}")
    if (file := BUNDLED / "recipes" / f"{name}.py").is_file():
        return file
    return recipe_file(yaml.safe_load(presets[name].read_bytes())["defaults"][0])


def recipe_named(name: str) -> Recipe:
    """Load a recipe. That runs its file, which imports torch."""
    return load_recipe(recipe_file(name), is_bundled=not is_own_recipe(name))


def config_class(name: str) -> type[Config]:
    """Return `Config`, or a subclass that also has the section of a user's recipe.

    A bundled recipe's section is part of `Config`, so its keys are checked before torch is imported.
    """
    section = recipe_named(name).section if is_own_recipe(name) else None
    return Config if section is None else _with_section(*section)


@functools.cache
def _with_section(name: str, keys: type) -> type[Config]:
    """Return a subclass of `Config` that has the dataclass `keys` as its section `name`."""
    existing = getattr(Config(), name, dataclasses.MISSING)
    extends_bundled = name in RECIPE_SECTIONS and issubclass(keys, type(existing))
    if name == "hydra" or (existing is not dataclasses.MISSING and not extends_bundled):
        subclass = f", or make it a subclass of ftkit.{type(existing).__name__}" if name in RECIPE_SECTIONS else ""
        raise UserError(f"The recipe's section is named {name}, like one of ftkit's own. Rename it{subclass}.")
    field = (name, keys, dataclasses.field(default_factory=keys))
    return dataclasses.make_dataclass("Config", [field], bases=(Config,), frozen=True)


def recipe_sections(kind: type[Config]) -> tuple[str, ...]:
    """Return the names of the sections that belong to some recipe: the bundled ones', and that of a user's."""
    common = {field.name for field in dataclasses.fields(Config)}
    return (*RECIPE_SECTIONS, *(field.name for field in dataclasses.fields(kind) if field.name not in common))


def bundled_recipe_with(section: str) -> str:
    """Return the name of a bundled recipe that reads a section."""
    return next(name for name in preset_names("recipe") if section in recipe_named(name).section_names)
