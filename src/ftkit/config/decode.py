"""Plain values into the dataclasses, strictly: a wrong key or value is refused with the nearest right one."""

import dataclasses
import difflib
import math
import operator
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from ftkit.errors import UserError, nearest

_NO_MATCH = object()
_NOUNS = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true, false",
    dict: "a mapping such as {name: value}",
    type(None): "null",
}
_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "below": operator.lt, "at_most": operator.le}


def walk_keys(section: type, prefix: str = "") -> Iterator[tuple[str, Any, dataclasses.Field[Any]]]:
    """Each key below a config class: its dotted name, its type and its field."""
    hints = typing.get_type_hints(section)
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(hints[field.name]):
            yield from walk_keys(hints[field.name], f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, hints[field.name], field


def alternatives(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else (kind,)


def describe(kind: Any) -> str:
    """The values that a type takes, in words."""
    words: list[str] = []
    for option in alternatives(kind):
        origin, arguments = typing.get_origin(option), typing.get_args(option)
        if origin is Literal:
            words += arguments
        elif origin is tuple:
            words.append("a list" if arguments[-1] is ... else f"a list of {len(arguments)} numbers")
        else:
            words.append(_NOUNS[origin or option])
    return ", ".join(words)


def unknown_key(name: str, known: list[str]) -> UserError:
    # A right name in the wrong section, such as `lr` or `train.lr`, is nearer than any spelling of it.
    moved = [other for other in known if other.rpartition(".")[2] == name.rpartition(".")[2]]
    close = difflib.get_close_matches(name, moved or known, n=1, cutoff=0 if moved else 0.5)
    advice = f"Did you mean {close[0]}?" if close else "--help lists the keys."
    return UserError(f"There is no key {name}. {advice}")


def decode(section: Any, values: Any, prefix: str = "") -> Any:
    """An instance of the dataclass `section` from nested dicts."""
    known = [name for name, _, _ in walk_keys(section, prefix)]
    if not isinstance(values, Mapping):
        raise UserError(f"{prefix.rstrip('.')} is a section, not a value. Set one of its keys, such as {known[0]}.")
    hints = typing.get_type_hints(section)
    fields = {field.name: field for field in dataclasses.fields(section)}
    decoded = {}
    for name, value in values.items():
        if name not in fields:
            raise unknown_key(f"{prefix}{name}", known)
        if dataclasses.is_dataclass(hints[name]):
            decoded[name] = decode(hints[name], value, f"{prefix}{name}.")
        else:
            decoded[name] = _decode_value(prefix + name, hints[name], value)
            _check_bounds(prefix + name, decoded[name], fields[name].metadata)
    for name, field in fields.items():
        if name not in decoded and field.default is field.default_factory is dataclasses.MISSING:
            raise UserError(f"{prefix}{name} is missing.")
    return section(**decoded)


def _decode_value(name: str, kind: Any, value: Any) -> Any:
    for option in alternatives(kind):
        if (decoded := _match(name, option, value)) is not _NO_MATCH:
            return decoded
    words = [word for option in alternatives(kind) if typing.get_origin(option) is Literal for word in option.__args__]
    advice = nearest(str(value), words) if words else ""
    advice = f" {advice}" if advice.startswith("Did") else ""
    shown = "null" if value is None else repr(value)
    raise UserError(f"{name} cannot be {shown}. It takes: {describe(kind)}.{advice}")


def _match(name: str, kind: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return decode(kind, value, f"{name}.")
    if origin is Literal:
        value = "off" if value is False and "off" in arguments else value  # YAML reads a bare `off` as false
        return value if isinstance(value, str) and value in arguments else _NO_MATCH
    if origin is tuple:
        if not isinstance(value, list | tuple) or (arguments[-1] is not ... and len(value) != len(arguments)):
            return _NO_MATCH
        return tuple(_decode_value(f"{name}[{index}]", arguments[0], item) for index, item in enumerate(value))
    if kind is float and type(value) in (int, float):
        return float(value) if math.isfinite(value) else _NO_MATCH
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    return value if type(value) is (origin or kind) else _NO_MATCH


def _check_bounds(name: str, value: Any, metadata: Mapping[str, Any]) -> None:
    for number in value if isinstance(value, tuple) else (value,):
        for bound, holds in _BOUNDS.items():
            limit = metadata.get(bound)
            if limit is not None and type(number) in (int, float) and not holds(number, limit):
                raise UserError(f"{name} cannot be {number}. It must be {bound.replace('_', ' ')} {limit}.")
