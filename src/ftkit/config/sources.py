"""From a command's files, presets and `KEY=VALUE` words to the layers of keys that they stand for."""

import copy
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.errors import HydraException

from ftkit.config.fields import type_of
from ftkit.config.layers import COMMAND_LINE, FIELDS, REMOVED, FileOrigin, Layer, TypedText, flatten
from ftkit.config.overrides import GROUPS, Word, parse_override, parse_value, split_word
from ftkit.config.presets import config_folder
from ftkit.config.schema import Config
from ftkit.config.search_path import Choices, Included, Option, SearchPath
from ftkit.config.torchtune.convert import convert, is_torchtune
from ftkit.config.yaml_files import read_config_file
from ftkit.errors import UserError


@dataclass(frozen=True)
class Sources:
    """What a command names. Later layers win."""

    layers: list[Layer]  # the last is the command line's
    typed_presets: tuple[str, ...]  # the origins of the layers that the command line chose, such as `model=qwen3_8b`
    choices: Choices
    search_path: SearchPath
    notes: tuple[str, ...]


@dataclass(frozen=True)
class _File:
    """A file of `--config`. With no path, it is the empty config that groups are appended to."""

    path: str | None
    keys: dict[str, Any]
    from_torchtune: bool = False
    notes: tuple[str, ...] = ()


def read_sources(overrides: Sequence[str], paths: Sequence[str], folders: Sequence[str]) -> Sources:
    """Read the `--config` files and all that they and the overrides include, from `folders` or the bundled presets."""
    words = [split_word(word) for word in overrides]
    files = [_read_file(path, words) for path in paths] or [_File(None, {})]
    search_path = _search_path(files, folders, words)
    group_words = [word for word in words if _names_a_group(word, search_path)]
    typed = {word.name: _option(word) for word in group_words}
    # ftkit's groups and Hydra's always have a place, so a + before one changes nothing.
    appended = {word.name for word in group_words if "+" in word.prefix and not _has_a_place(word.name)}
    choices = Choices({group: option for group, option in typed.items() if group not in appended})

    layers: list[Layer] = []
    for file in reversed(files):  # so that what a later file chooses replaces an earlier one's choice
        own = [(group, typed[group]) for group in typed if group in appended] if file is files[-1] else []
        layers[:0] = _file_layers(file, search_path, choices, own)
    _refuse_unused(choices)
    for group in GROUPS:
        option = choices.options.get(group) or (Config.recipe if group == "recipe" else None)
        if choices.options.get(group) == "":  # as from a shell variable that is not set
            raise UserError(f"{group}= names no preset. Choose from: {', '.join(search_path.options(group))}.")
        if option and not any(layer.group == group for layer in layers):
            _insert_presets(layers, group, _preset_layers(group, option, search_path))
    layers.append(Layer(COMMAND_LINE, _typed_keys([word for word in words if word not in group_words])))
    typed_presets = tuple(f"{word.name}={word.text}" for word in group_words)
    return Sources(layers, typed_presets, choices, search_path, tuple(note for file in files for note in file.notes))


def _read_file(path: str, words: list[Word]) -> _File:
    """Read a `--config` file. One of torchtune's is converted to ftkit's keys."""
    if not path:
        raise UserError("--config is empty. Name a YAML file, or leave it out.")
    if not (content := read_config_file(path)):
        raise UserError(f"The config file {path} is empty. Put keys in it, or leave it out to run with the defaults.")
    if not is_torchtune(content):
        return _File(path, content)
    converted = convert(content, path)
    for _, name, _ in words:
        if type_of(Config, name) is None and name in converted.counterparts:
            raise UserError(
                f"{name} is torchtune's key, and overrides are ftkit's. Use {converted.counterparts[name]}."
            )
    return _File(path, converted.keys, from_torchtune=True, notes=converted.notes)


def _folder_of(file: _File) -> list[str]:
    return [] if file.path is None else [str(Path(file.path).expanduser().absolute().parent)]


def _search_path(files: list[_File], folders: Sequence[str], words: list[Word]) -> SearchPath:
    """Return where groups are looked for. Only beside a file that has a defaults list may one hide a bundled preset."""
    first = [folder for file in reversed(files) if "defaults" in file.keys for folder in _folder_of(file)]
    first += [str(config_folder(folder)) for folder in folders]
    named = [dict(flatten({"hydra": file.keys.get("hydra") or {}})).get("hydra.searchpath") for file in files]
    named += [parse_value(word.name, word.text, list) for word in words if word.name == "hydra.searchpath"]
    for places in filter(None, reversed(named)):
        if not isinstance(places, list) or not all(isinstance(place, str) for place in places):
            raise UserError(f"hydra.searchpath cannot be {places!r}. It takes a list such as [file://conf].")
        first += places
    return SearchPath(first, [folder for file in reversed(files) for folder in _folder_of(file)])


def _has_a_place(group: str) -> bool:
    return group in GROUPS or group.startswith("hydra/")


def _names_a_group(word: Word, search_path: SearchPath) -> bool:
    """Return whether a word chooses an option of a config group, as against setting a key."""
    if word.text.startswith("{"):
        return False
    if word.name in GROUPS or ("/" in word.name and "." not in word.name):
        return True
    group = word.name.partition("@")[0]
    is_a_key = group == "hydra" or "." in group or group in FIELDS
    return not is_a_key and bool(search_path.options(group))


def _option(word: Word) -> Option:
    """Return the option that a word chooses: a name, a list of names, or None to leave the group out."""
    if word.prefix == "~" or word.text == "null":
        return None
    if word.name == "recipe" and word.text.endswith(".py"):
        return word.text
    try:
        is_sweep = parse_override(f"key={word.text}").is_sweep_override()
    except HydraException:
        return word.text
    value = parse_value(word.name, word.text, Any) if is_sweep or word.text[:1] in "['\"" else word.text
    return [str(item) for item in value] if isinstance(value, list) else str(value)


def _file_layers(
    file: _File, search_path: SearchPath, choices: Choices, appended: list[tuple[str, Option]]
) -> list[Layer]:
    """Expand a file's defaults list and the `appended` groups. A plain `model: NAME` in any of them chooses too."""
    origin = f"--config {file.path}" if file.path else "the command line"
    if file.from_torchtune or not ("defaults" in file.keys or appended):
        included = [Included((), dict(file.keys), file.path)]
        included += search_path.expand({}, choices, appended, origin) if appended else []
        return _with_plain_choices(file, included, choices, appended)
    own_path = SearchPath([*_folder_of(file), *search_path.first], search_path.last)
    # The path of a recipe's file is no option that Hydra could load. It gets its place as an unlisted preset does.
    recipe = choices.options.get("recipe")
    is_path = isinstance(recipe, str) and recipe.endswith(".py")
    found = Choices(choices.options | ({"recipe": None} if is_path else {}), choices.listed)
    included = own_path.expand(file.keys, found, appended, origin)
    decided = set(choices.options) | (set(found.options) - found.listed)
    choices.options = found.options | choices.options
    return _with_plain_choices(file, included, choices, appended, decided)


def _with_plain_choices(
    file: _File,
    included: list[Included],
    choices: Choices,
    appended: list[tuple[str, Option]],
    decided: set[str] | None = None,
) -> list[Layer]:
    """Turn configs into layers, and take out of them each `model: NAME`, which replaces what came before it.

    The groups in `decided` were chosen by the command line, a later file or an `override`, and those win.
    """
    decided = set(choices.options) if decided is None else decided
    layers: list[Layer] = []
    for config in included:
        group = _preset_group(config)
        for name in GROUPS if group is None else ():
            if isinstance(config.keys.get(name), str):
                option = config.keys.pop(name)
                if name not in decided:
                    choices.options[name] = option
                    layers = [layer for layer in layers if layer.group != name]
        origin = _origin(config, file, [name.partition("@")[0] for name, _ in appended])
        keys = dict(flatten(config.keys))
        layers.append(Layer(origin, keys, group, (config.file or file.path,), file.from_torchtune))
    return _joined(layers)


def _preset_group(config: Included) -> str | None:
    """Return which of ftkit's groups has brought a config, directly or through another preset's defaults list."""
    return next((group for path in config.lineage if (group := path.partition("/")[0]) in GROUPS), None)


def _origin(config: Included, file: _File, appended: list[str]) -> str:
    """Return how the user is told of a config: `model=NAME`, `experiment=NAME`, or the file that includes it."""
    for path in config.lineage:
        if path.partition("/")[0] in GROUPS:
            return path.replace("/", "=", 1)
    if config.lineage and (group := next((name for name in appended if config.lineage[0].startswith(f"{name}/")), "")):
        return f"{group}={config.lineage[0].removeprefix(f'{group}/')}"
    return FileOrigin(f"--config {file.path}" + (f" ({config.lineage[-1]})" if config.lineage else ""))


def _joined(layers: list[Layer]) -> list[Layer]:
    """Make one layer of a preset and those that it builds on, and drop the layers that set nothing."""
    joined = []
    for _, run in itertools.groupby(layers, key=lambda layer: layer.origin):
        parts = list(run)
        if parts[0].group is None:
            joined += [part for part in parts if part.keys]
        else:
            keys = {name: value for part in parts for name, value in part.keys.items()}
            joined.append(parts[0]._replace(keys=keys, files=tuple(file for part in parts for file in part.files)))
    return joined


def _preset_layers(group: str, option: Option, search_path: SearchPath) -> list[Layer]:
    """Return the layers of a preset that no defaults list of the user's has placed."""
    if group == "recipe" and isinstance(option, str) and option.endswith(".py"):
        return [Layer(f"recipe={option}", {"recipe": option}, group)]
    if isinstance(option, str) and not (search_path.first or search_path.last):
        included = copy.deepcopy(_bundled_preset(group, option))
    else:
        included = search_path.expand({}, Choices(), [(group, option)], f"the preset {group}={option}")
    layers = _with_plain_choices(_File(None, {}), included, Choices(), [])
    if group == "recipe":  # one that names no code of its own hides the bundled preset, and keeps that one's
        layers[0] = layers[0]._replace(keys={"recipe": option} | layers[0].keys)
    return layers


@functools.cache  # a sweep asks several times for each of its runs
def _bundled_preset(group: str, option: str) -> list[Included]:
    return SearchPath().expand({}, Choices(), [(group, option)], f"the preset {group}={option}")


def _insert_presets(layers: list[Layer], group: str, presets: list[Layer]) -> None:
    """Put presets before the user's files, in the order of `GROUPS`."""
    leading = itertools.takewhile(lambda layer: layer.group is not None, layers)
    earlier = [place for place, layer in enumerate(leading) if GROUPS.index(str(layer.group)) < GROUPS.index(group)]
    place = max(earlier, default=-1) + 1
    layers[place:place] = presets


def _refuse_unused(choices: Choices) -> None:
    for group, option in choices.options.items():
        if group not in choices.listed and not _has_a_place(group):
            raise UserError(f"No defaults list has the group {group}. To append it, type +{group}={option}.")


def _typed_keys(words: list[Word]) -> dict[str, Any]:
    """Return the dotted keys that words set. A key that is typed again moves to the end."""
    keys: dict[str, Any] = {}
    for name, value in itertools.chain.from_iterable(map(_keys_of, words)):
        keys.pop(name, None)
        keys[name] = value
    return keys


def _keys_of(word: Word) -> Iterator[tuple[str, Any]]:
    """Yield the dotted keys that one override sets. A mapping for a section sets each key in it."""
    if word.prefix == "~":
        yield word.name, REMOVED
    elif (kind := type_of(Config, word.name)) is None:
        yield word.name, TypedText(word.text)
    else:
        value = parse_value(word.name, word.text, kind)
        is_section = isinstance(value, Mapping) and word.name not in FIELDS
        yield from flatten({word.name: value}) if is_section else [(word.name, value)]
