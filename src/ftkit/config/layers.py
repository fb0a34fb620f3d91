"""Merging layers of dotted keys with OmegaConf into one `Config`, and remembering which layer set each key."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ftkit.config.decode import decode, section_is_no_value, unknown_key, walk_keys
from ftkit.config.fields import Holds, alternatives, item_type, takes_mapping, type_of
from ftkit.config.interpolation import check_cost, overlap, references, with_hydra_as_key
from ftkit.config.other_tools import advice_for_key
from ftkit.config.overrides import parse_value
from ftkit.config.recipes import config_class
from ftkit.config.schema import Config
from ftkit.errors import UserError

FIELDS = {name: field for name, _, field in walk_keys(Config)}
COMMAND_LINE = "command line"
REMOVED = object()  # the value of `~key`
_WARM_UP = ("lr_scheduler.warmup_steps", "lr_scheduler.warmup_ratio")  # a layer that sets either replaces both


class FileOrigin(str):
    """The origin of a key that a `--config` file has set, or a file that its defaults list includes."""


class AdapterOrigin(str):
    """The origin of a key that the adapter in `lora.init_from` has set."""


class TypedText(NamedTuple):
    """A value from the command line whose type is not known yet, since its key may be that of a user's recipe."""

    text: str


class Layer(NamedTuple):
    """The keys that one preset, file or checkpoint sets, or the command line."""

    origin: str  # as the user is told, such as `model=qwen3_8b` or `--config team.yaml`
    keys: dict[str, Any]  # by dotted name
    group: str | None = None  # of a preset
    files: tuple[str | None, ...] = ()  # the YAML files that it was read from
    from_torchtune: bool = False

    def without(self, dropped: Sequence[str]) -> "Layer":
        """Return this layer less the keys in `dropped`, and any inside them."""
        return self._replace(
            keys={name: value for name, value in self.keys.items() if ".".join(name.split(".")[:2]) not in dropped}
        )


@dataclass(frozen=True)
class Composed:
    """A config, and where its values came from."""

    config: Config
    origins: Mapping[str, str]  # by dotted key, in the order in which they were set; an absent key has its default
    notes: tuple[str, ...] = ()  # what the user should know about their files
    unchecked: Mapping[str, Any] = field(default_factory=dict)  # the sections of a recipe that was not run
    in_sweep: bool = False
    tree: DictConfig | None = field(default=None, compare=False, repr=False)  # unresolved, with helper keys and `hydra`


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted keys of nested dicts. The value of a key that takes a mapping stays whole."""
    for part, value in values.items():
        name = f"{prefix}{part}"
        kind = type_of(Config, name)
        is_section = dataclasses.is_dataclass(kind)
        if isinstance(value, Mapping) and (is_section or kind is None) and name != "hydra.sweeper.params":
            yield from flatten(value, f"{name}.")
        else:
            yield name, value


def merge(
    layers: Sequence[Layer],
    world_size: int | None = None,
    runs_recipe: bool = True,
    hydra: DictConfig | None = None,
    clock: dict[str, Any] | None = None,
) -> Composed:
    """Merge layers over the defaults, resolve their interpolations, and validate the result.

    `world_size` is for `${per_device:N}`, and defaults to the launcher's. Without `runs_recipe`, a user's recipe is not
    run, and its keys go unchecked. `hydra` is Hydra's own section. `clock` holds earlier values of `${now:...}`.
    """
    _register_per_device(world_size or int(os.environ.get("WORLD_SIZE", 1)))
    try:
        kind = Config
        if runs_recipe:
            kind = config_class(_recipe_name(layers))
        tree, origins, helpers = _merged_tree(layers, kind, hydra, keeps_unknown_sections=not runs_recipe)
        if clock is not None:
            OmegaConf.set_cache(tree, clock)
        values = _resolved(tree, helpers, kind)
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"Cannot resolve {error.full_key}: {cause}. For a literal ${{, write \\${{.") from error
    except RecursionError:
        raise UserError("The config's keys or interpolations are nested too deeply.") from None
    unchecked = {name: values.pop(name) for name in list(values) if type_of(kind, name) is None}
    return Composed(decode(kind, values), origins, unchecked=unchecked, tree=tree)


def _register_per_device(ranks: int) -> None:
    """Register `${per_device:N}`, which is N for each data-parallel rank. Configs converted from torchtune use it."""

    def per_device(count: int, model_parallel_size: int = 1) -> int:
        return int(count) * max(1, ranks // int(model_parallel_size))

    OmegaConf.register_new_resolver("per_device", per_device, replace=True)


def _recipe_name(layers: Sequence[Layer]) -> str:
    """Return the value of `recipe`, which decides what keys there are. It may refer to any of them."""
    name = [Config.recipe, *(layer.keys["recipe"] for layer in layers if "recipe" in layer.keys)][-1]
    if "${" in str(name):
        name = _merged_tree(layers, Config, None, keeps_unknown_sections=True)[0].recipe
    return str(name)


def _merged_tree(
    layers: Sequence[Layer], kind: type[Config], hydra: DictConfig | None, keeps_unknown_sections: bool
) -> tuple[DictConfig, dict[str, str], set[str]]:
    """Return the unresolved tree, each key's origin, and the helper keys: unknown ones that interpolations refer to."""
    defaults = dataclasses.asdict(kind())
    tree = OmegaConf.create(defaults | ({} if hydra is None else {"hydra": hydra}))
    for name in (name for name, _, own in walk_keys(kind) if own.default == "auto"):
        OmegaConf.update(tree, name, "auto")  # a section may settle it from its other keys when it is built
    referred = {target for layer in layers for pair in layer.keys.items() for _, target in references(*pair)}
    origins: dict[str, str] = {}
    helpers, set_by_a_file = {"hydra"}, set()
    for layer in layers:
        if any(name in layer.keys for name in _WARM_UP):
            for name in _WARM_UP:
                _remove(tree, name, defaults)
                origins.pop(name, None)
        is_a_file = bool(layer.files) and layer.group is None
        for name, value in layer.keys.items():
            key_type = type_of(kind, name)
            if key_type is None and (root := _unknown_root(kind, name)) != "hydra":
                if root.startswith("_") or any(f"{target}.".startswith(f"{root}.") for target in referred):
                    helpers.add(root)
                elif not (keeps_unknown_sections and "." in name and "." not in root):
                    raise _refusal(name, layer, kind)
            value = parse_value(name, value.text, key_type) if isinstance(value, TypedText) else value
            if value is REMOVED:
                _remove(tree, name, defaults)
            elif dataclasses.is_dataclass(key_type) and not (isinstance(value, Mapping) or "${" in str(value)):
                raise section_is_no_value(name, key_type, value)
            elif not name.startswith("hydra.sweeper.params"):  # `read_sweep` turns those into overrides
                # As in Hydra, the mappings of the user's files are merged. Any other layer replaces a mapping.
                merges = name.startswith("hydra.") or (is_a_file and name in set_by_a_file)
                _set(tree, name, with_hydra_as_key(value), merges or dataclasses.is_dataclass(key_type))
            if is_a_file:
                set_by_a_file.add(name)
            origins.pop(name, None)
            origins[name] = layer.origin
    return tree, {name: origin for name, origin in origins.items() if _is_a_setting(name, helpers)}, helpers


def _is_a_setting(name: str, helpers: set[str]) -> bool:
    return name.startswith("hydra.") or not any(overlap(name, helper) for helper in helpers)


def _unknown_root(kind: type[Config], name: str) -> str:
    """Return the shortest start of an unknown key that is not one of the config's sections."""
    parts = name.split(".")
    starts = (".".join(parts[:count]) for count in range(1, len(parts) + 1))
    return next(start for start in starts if type_of(kind, start) is None)


def _refusal(name: str, layer: Layer, kind: type[Config]) -> UserError:
    """Return the error for a key that is neither the config's nor a helper."""
    parent = _unknown_root(kind, name).rpartition(".")[0]
    section = type_of(kind, parent) if parent else kind
    is_entry = parent.rpartition(".")[2].isdecimal() and dataclasses.is_dataclass(section)
    known = [each for each, _, _ in (walk_keys(section, f"{parent}.") if is_entry else walk_keys(kind))]
    error = unknown_key(name, known)
    if not layer.files:
        return error
    if type_of(kind, name.partition(".")[2]) is not None and str(layer.files[-1]) not in layer.origin:
        cure = "To set keys outside its group, begin the file with the line: # @package _global_"
    elif parent or advice_for_key(name):
        cure = ""
    else:
        cure = "A helper key must be used in an interpolation, or begin with an underscore."
    return UserError(f"{error} It is in {layer.files[-1]}. {cure}".rstrip())


def _set(tree: DictConfig, name: str, value: Any, merges: bool) -> None:
    """Set a dotted key, which may name an entry that a list already has."""
    parts = name.split(".")
    for count in (count for count, part in enumerate(parts) if part.isdecimal() and count):
        items = OmegaConf.select(tree, parent := ".".join(parts[:count]))
        is_list = isinstance(items, ListConfig)
        if (is_list or item_type(type_of(Config, parent))) and int(parts[count]) >= (len(items) if is_list else 0):
            entries = f"{len(items)} entries, numbered from 0" if is_list else "no list"
            raise UserError(f"Cannot set {name}: {parent} has {entries}.")
    try:
        OmegaConf.update(tree, name, value, merge=merges)
    except OmegaConfBaseException as error:
        if not name.startswith("hydra."):
            raise
        raise UserError(f"Cannot set {name}: {str(error).splitlines()[0]}.") from error


def _remove(tree: DictConfig, name: str, defaults: dict[str, Any]) -> None:
    """Apply `~key`: restore a key's default, or delete an entry of a list or a mapping."""
    parent, _, last = name.rpartition(".")
    default: Any = defaults
    for part in name.split("."):
        default = default.get(part, REMOVED) if isinstance(default, dict) else REMOVED
    if default is not REMOVED:
        OmegaConf.update(tree, name, default, merge=False)
        return
    container = OmegaConf.select(tree, parent)
    if isinstance(container, ListConfig) and last.isdecimal() and int(last) < len(container):
        del container[int(last)]
    elif isinstance(container, DictConfig) and last in container.keys():  # noqa: SIM118 (`in` would resolve it)
        del container[last]
    else:
        raise UserError(f"Cannot remove {name}: it is not set.")


def _resolved(tree: DictConfig, helpers: set[str], kind: type[Config]) -> dict[str, Any]:
    """Return the config's values as plain data. A helper key is resolved only where another key refers to it."""
    raw: Any = OmegaConf.to_container(tree, resolve=False)
    check_cost(raw)

    def resolve(name: str, value: Any, node: Any, part: Any) -> Any:
        """Resolve `node[part]`, whose unresolved value is `value`."""
        if isinstance(value, dict):
            kept = [inner for inner in value if f"{name}{inner}" not in helpers]
            inside = tree if node is None else node[part]
            return {inner: resolve(f"{name}{inner}.", value[inner], inside, inner) for inner in kept}
        if isinstance(value, list):
            return [resolve(f"{name}{index}.", item, node[part], index) for index, item in enumerate(value)]
        name = name.rstrip(".")
        if value == "???" and type_of(kind, name) is not Any and not _takes_any_text(name):
            raise UserError(f"{name} is ???, which means that it must be set. Add {name}=VALUE.")
        if not isinstance(value, str) or "${" not in value:
            return value
        return _as_type(name, node[part], type_of(kind, name))

    return dict(resolve("", raw, None, None))


def _takes_any_text(name: str) -> bool:
    parts = name.split(".")
    field = FIELDS.get(".".join(parts[:2])) if parts[1:2] != ["mix"] else FIELDS.get(f"dataset.{parts[-1]}")
    return field is not None and field.metadata.get("holds") is Holds.TEXT


def _as_type(name: str, value: Any, kind: Any) -> Any:
    """Give an interpolation's result the key's type, as if it had been typed. An environment variable is text."""
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=True)
    if str in alternatives(kind):
        if isinstance(value, str) and not (value.startswith("[") and item_type(kind)):
            return value
        return str(value) if type(value) in (int, float) else _parsed(name, value, kind)
    return _parsed(name, value, kind)


def _parsed(name: str, value: Any, kind: Any) -> Any:
    is_typed = kind not in (None, Any) and (not takes_mapping(kind) or str(value).startswith("{"))
    return parse_value(name, value, kind) if isinstance(value, str) and is_typed else value
