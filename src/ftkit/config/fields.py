"""Declaring a config key, with its default, meaning and range, and looking up the keys of a config class."""

import dataclasses
import enum
import functools
import types
import typing
from collections.abc import Mapping
from typing import Any


class Holds(enum.Enum):
    """What the text in a key stands for. Every key that takes free text must say, since it decides where that may go.

    Only a `NAME` reaches a tracker or a model card. A checkpoint, which may be a stranger's, supplies no `CODE`, `FILE`
    or `DESTINATION`, and no key that does not say.
    """

    CODE = "names code that will run"
    FILE = "names a file or folder whose content is copied into the adapter"
    DESTINATION = "says where the run or its figures are sent"
    INPUT = "names a model or data to read, which is then compared by its content"
    TEXT = "is the user's own words, or describes their data"
    NAME = "names a layer or a device"


def key(
    default: Any,
    meaning: str,
    *,
    holds: Holds | None = None,
    at_least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> Any:
    """Declare a config key as a dataclass field. `--help` and the manual show `meaning`; bounds apply to numbers."""
    bounds = {"at_least": at_least, "above": above, "below": below, "at_most": at_most}
    return dataclasses.field(default=default, metadata={"meaning": meaning, "holds": holds, **bounds})


def mapping_key(meaning: str, *, holds: Holds) -> Any:
    """Declare a config key that holds free-form names and values."""
    return dataclasses.field(default_factory=dict, metadata={"meaning": meaning, "holds": holds})


@functools.cache
def field_types(section: type) -> Mapping[str, Any]:
    """Return the type of each field of a dataclass, by its name."""
    hints = typing.get_type_hints(section)
    return {field.name: hints[field.name] for field in dataclasses.fields(section)}


def alternatives(kind: Any) -> tuple[Any, ...]:
    """Return the members of a union, or the type alone."""
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else (kind,)


def item_type(kind: Any) -> Any:
    """Return the type of the items of a key that takes a list, or None if it takes none."""
    lists = [option for option in alternatives(kind) if typing.get_origin(option) in (tuple, list)]
    return typing.get_args(lists[0])[0] if lists else None


def takes_mapping(kind: Any) -> bool:
    """Return whether a key takes free-form names and values."""
    return any((typing.get_origin(option) or option) is dict for option in alternatives(kind))


def type_of(section: Any, name: str) -> Any:
    """Return the type of a dotted key, which may reach into a list or a mapping. An unknown key gives None."""
    kind = section
    for part in name.split("."):
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            kind = field_types(kind).get(part)
        elif kind is Any or takes_mapping(kind):
            return Any
        else:
            kind = item_type(kind) if part.isdecimal() else None
    return kind
