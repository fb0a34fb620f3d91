"""Which values may come from a checkpoint, go to a tracker, or differ between nodes, by what each key `Holds`."""

import dataclasses
import operator
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ftkit.config.dataset import MixEntry
from ftkit.config.decode import walk_keys
from ftkit.config.fields import Holds
from ftkit.config.presets import preset_names
from ftkit.config.schema import Config

_BUNDLED_TRANSFORMS = ("ftkit.data.torchtune_rows:alpaca", "ftkit.data.torchtune_rows:cauldron")
_BUNDLED_TEMPLATES = ("builtin:bare", "builtin:tools")
_MIX = "dataset.mix"


def takes_text(kind: Any) -> bool:
    """Return whether a value of this type can hold any text, as against numbers and fixed choices."""
    if typing.get_origin(kind) is typing.Literal:
        return False
    return kind in (str, Any) or dataclasses.is_dataclass(kind) or any(map(takes_text, typing.get_args(kind)))


def holds_by_key(section: type) -> dict[str, Holds | None]:
    """Return what each key of a config class holds. One that takes text and does not say is taken for code."""
    return {
        name: field.metadata.get("holds") or (Holds.CODE if takes_text(kind) else None)
        for name, kind, field in walk_keys(section)
    }


# A key of a `dataset.mix` entry holds what the `dataset` key of that name does.
_HOLDS_IN_MIX = {name: holds_by_key(Config).get(f"dataset.{name}", own) for name, own in holds_by_key(MixEntry).items()}


def may_inherit(holds: Holds | None, value: Any) -> bool:
    """Return whether a value is safe to take from a stranger. Code and files are if they come with ftkit."""
    if holds is Holds.FILE:
        return value in (None, *_BUNDLED_TEMPLATES)
    if holds is Holds.CODE and isinstance(value, list | tuple):  # of scorers, among which a bare name is a built-in one
        return all(isinstance(each, str) and each.isidentifier() for each in value)
    if holds is Holds.CODE:
        return value in (None, *_BUNDLED_TRANSFORMS) or value in preset_names("recipe")
    return holds is not Holds.DESTINATION


def inheritable(saved: Mapping[str, Any], kind: type[Config]) -> dict[str, Any]:
    """Return those of a checkpoint's dotted keys that are safe to take from a stranger."""
    holds = holds_by_key(kind)
    values = {name: value for name, value in saved.items() if name in holds and may_inherit(holds[name], value)}
    if isinstance(mix := values.pop(_MIX, None), list):
        values[_MIX] = [
            {name: value for name, value in entry.items() if may_inherit(_HOLDS_IN_MIX.get(name), value)}
            for entry in mix
            if isinstance(entry, dict)
        ]
    return values


def marked_values(config: Config) -> Iterator[tuple[str, Holds | None, Any]]:
    """Yield each key's dotted name, what it holds and its value. The entries of `dataset.mix` come key by key."""
    for name, holds in holds_by_key(type(config)).items():
        if name != _MIX:
            yield name, holds, operator.attrgetter(name)(config)
    for index, entry in enumerate(config.dataset.mix):
        for name, holds in _HOLDS_IN_MIX.items():
            yield f"{_MIX}.{index}.{name}", holds, operator.attrgetter(name)(entry)


def public_settings(config: Config) -> dict[str, Any]:
    """Return the dotted keys that anyone may see: numbers, fixed choices, layers' names, and the model's hub id."""
    public = {name: value for name, holds, value in marked_values(config) if holds in (None, Holds.NAME)}
    if config.recipe in preset_names("recipe"):
        public["recipe"] = config.recipe
    if not Path(config.model.path).expanduser().exists():
        public["model.path"] = config.model.path
    return public


def foreign_settings(config: Config) -> dict[str, Any]:
    """Return the keys that run code which is not ftkit's, or that send the run's figures to a tracker's account."""
    return {
        name: value
        for name, holds, value in marked_values(config)
        if holds in (Holds.CODE, Holds.DESTINATION) and not may_inherit(holds, value) and value and name != "output_dir"
    }
