"""Layers of dotted keys, merged into one `Config` that remembers which layer set each key."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ftkit.config.decode import decode, unknown_key, walk_keys
from ftkit.config.schema import Config
from ftkit.errors import UserError

FIELDS = {name: field for name, _, field in walk_keys(Config)}
_MAPPINGS = [name for name, field in FIELDS.items() if field.default_factory is dict]

Layer = tuple[str, dict[str, Any]]  # where it came from, and its dotted keys


@dataclass(frozen=True)
class Composed:
    config: Config
    origins: Mapping[str, str]  # a key that is absent has its default
    notes: tuple[str, ...] = ()  # what the user should know about a torchtune file


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for part, value in values.items():
        name = f"{prefix}{part}"
        if name in FIELDS or any(name.startswith(f"{mapping}.") for mapping in _MAPPINGS):
            yield name, value
        elif isinstance(value, Mapping):
            yield from flatten(value, f"{name}.")
        elif inside := [known for known in FIELDS if known.startswith(f"{name}.")]:
            raise UserError(f"{name} is a section, not a value. Set one of its keys, such as {inside[0]}.")
        else:
            raise unknown_key(name, list(FIELDS))


def without(keys: dict[str, Any], dropped: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in keys.items() if ".".join(name.split(".")[:2]) not in dropped}


def merge(layers: list[Layer], world_size: int | None = None) -> Composed:
    """`world_size` is for `${per_device:N}`, and defaults to the launcher's."""
    ranks = world_size or int(os.environ.get("WORLD_SIZE", 1))

    def per_device(count: int, sharing: int = 1) -> int:
        return int(count) * max(1, ranks // int(sharing))

    OmegaConf.register_new_resolver("per_device", per_device, replace=True)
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


def escape(value: Any) -> Any:
    """Keep OmegaConf from reading `${` in finished text as an interpolation."""
    if isinstance(value, dict):
        return {name: escape(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [escape(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
