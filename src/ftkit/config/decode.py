"""Validating plain values against a config dataclass with pydantic, and wording its first complaint for the user."""

import dataclasses
import difflib
import functools
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic_core import ErrorDetails

from ftkit.config.fields import alternatives, field_types, item_type
from ftkit.config.other_tools import advice_for_key, advice_for_value
from ftkit.errors import UserError, nearest

_NOUNS = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true, false",
    list: "a list",
    dict: "a mapping such as {name: value}",
    type(None): "null",
}
_BOUNDS = {"at_least": "ge", "above": "gt", "below": "lt", "at_most": "le"}  # from `key`'s names to pydantic's
# The range of a key that states none: what an int64 and a float32 hold.
_WIDEST: dict[type, dict[str, Any]] = {
    int: {"ge": -(2**63), "le": 2**63 - 1},
    float: {"ge": -3e38, "le": 3e38, "allow_inf_nan": False},
}
_RULES = pydantic.ConfigDict(extra="forbid", arbitrary_types_allowed=True)


def walk_keys(section: type, prefix: str = "") -> Iterator[tuple[str, Any, dataclasses.Field[Any]]]:
    """Yield each key below a config class: its dotted name, its type and its field."""
    for field in dataclasses.fields(section):
        kind = field_types(section)[field.name]
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            yield from walk_keys(kind, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, kind, field


def decode(section: Any, values: Any, prefix: str = "") -> Any:
    """Return an instance of the dataclass `section`, made from nested dicts. A wrong key or value is a `UserError`."""
    try:
        return _validator(section).validate_python(values)
    except pydantic.ValidationError as error:
        faults = [_locate(details, section, prefix) for details in error.errors()]
        raise _explain(faults) from None


@functools.cache
def _validator(section: type) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(_strict(section, {}))


def _strict(kind: Any, metadata: Mapping[str, Any]) -> Any:
    """Return the annotation with which pydantic holds a value to `kind`, and to the bounds in a key's `metadata`.

    By default pydantic would take `true` for a number, `inf`, and unknown keys.
    """
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if len(options := alternatives(kind)) > 1:
        return typing.Union[tuple(_strict(option, metadata) for option in options)]  # noqa: UP007
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return _strict_section(kind)
    if origin in (tuple, list):
        return origin[tuple(item if item is ... else _strict(item, metadata) for item in arguments)]
    if origin is Literal and "off" in arguments:  # YAML reads a bare `off` as false
        return Annotated[kind, pydantic.BeforeValidator(lambda value: "off" if value is False else value)]
    if kind in (int, float):
        stated = {theirs: metadata[ours] for ours, theirs in _BOUNDS.items() if metadata.get(ours) is not None}
        number: Any = Annotated[kind, pydantic.Field(strict=True, **(_WIDEST[kind] | stated))]
        return Annotated[number, pydantic.BeforeValidator(_whole)] if kind is int else number
    return Annotated[kind, pydantic.Strict()] if kind in (str, bool) else kind


def _strict_section(section: Any) -> Any:
    """Return the annotation for a dataclass. Its fields go by aliases, since pydantic reserves some names."""
    fields: dict[str, Any] = {}
    for field in dataclasses.fields(section):
        is_required = field.default is field.default_factory is dataclasses.MISSING
        annotation = _strict(field_types(section)[field.name], field.metadata)
        fields[f"key_{field.name}"] = (annotation, pydantic.Field(... if is_required else None, alias=field.name))

    def build(model: pydantic.BaseModel) -> Any:
        return section(**{name.removeprefix("key_"): getattr(model, name) for name in model.model_fields_set})

    model = pydantic.create_model(section.__name__, __config__=_RULES, **fields)
    return Annotated[model, pydantic.AfterValidator(build)]


def _whole(value: Any) -> Any:
    """Let `1e3` stand for 1000."""
    return int(value) if type(value) is float and value.is_integer() else value


class _Fault(NamedTuple):
    """One of pydantic's complaints, with the key that it is about."""

    name: str  # such as `dataset.mix[0].weight`
    kind: Any  # of that key; for an unknown key, of its section
    details: ErrorDetails


def _locate(details: ErrorDetails, kind: Any, prefix: str) -> _Fault:
    """Follow pydantic's path to the key. The path also names the members of unions, which are left out."""
    name = prefix.rstrip(".")
    for part in details["loc"]:
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            name, kind = f"{name}.{part}".lstrip("."), field_types(kind).get(str(part), kind)
        elif isinstance(part, int) and item_type(kind) and not _is_a_short_list(details):
            name, kind = f"{name}[{part}]", item_type(kind)
    return _Fault(name, kind, details)


def _is_a_short_list(details: ErrorDetails) -> bool:
    return details["type"] == "missing" and isinstance(details["loc"][-1], int)


def _explain(faults: list[_Fault]) -> UserError:
    """Word the fault of the first wrong key. Each member of a union complains, and the one that got furthest counts."""
    first = faults[0].name
    own = [fault for fault in faults if fault.name == first or fault.name.startswith(f"{first}[")]
    name, kind, details = max(own, key=lambda fault: (len(fault.name), bool(_broken_bound(fault.details))))
    value = details["input"]
    if details["type"] in ("extra_forbidden", "invalid_key"):
        parent = name.removesuffix(str(details["loc"][-1]))
        return unknown_key(name, [known for known, _, _ in walk_keys(kind, parent)])
    if details["type"] == "missing" and not _is_a_short_list(details):
        return UserError(f"{name} is missing.")
    if details["type"] in ("value_error", "assertion_error"):  # from a recipe's own `__post_init__`
        return UserError(f"{name}: {details['ctx']['error']}")
    if dataclasses.is_dataclass(kind):
        return section_is_no_value(name, kind, value)
    if bound := _broken_bound(details):
        return UserError(f"{name} cannot be {_shown(value)}. It must be {bound}.")
    return UserError(f"{name} cannot be {_shown(value)}. It takes: {describe(kind)}.{_advice(name, kind, value)}")


def _broken_bound(details: ErrorDetails) -> str | None:
    """Return the bound that a complaint is about, such as `at least 1`, or None."""
    for ours, theirs in _BOUNDS.items():
        if (limit := details.get("ctx", {}).get(theirs)) is not None:
            return f"{ours.replace('_', ' ')} {format(limit, ',' if isinstance(limit, int) else 'g')}"
    return None


def _shown(value: Any) -> str:
    """Return a value as a message shows it."""
    if type(value) is int and abs(value) > 2**64:  # a float such as 1e308 has become one
        return "so large"
    text = "null" if value is None else repr(value)
    return text if len(text) <= 100 else f"{text[:100]}…"


def _advice(name: str, kind: Any, value: Any) -> str:
    """Return a sentence, after a space, on what the user probably meant by a wrong value, or ''."""
    options = alternatives(kind)
    if str in options and isinstance(value, bool):
        return " YAML reads a bare no, yes, off or on as false or true. Put the text in quotes."
    if str in options and isinstance(value, int | float):
        return " YAML reads 12:30, 007 and 1e5 as numbers. Put the text in quotes."
    if str in options and isinstance(value, dict):
        return " YAML reads text with a colon or in braces as a mapping. Put the text in quotes."
    if advice := advice_for_value(name, value):
        return f" {advice}"
    words = [word for option in options if typing.get_origin(option) is Literal for word in typing.get_args(option)]
    advice = nearest(str(value), map(str, words))
    return f" {advice}" if advice.startswith("Did") else ""


def describe(kind: Any) -> str:
    """Return the values that a type takes, in words."""
    words: list[str] = []
    for option in alternatives(kind):
        origin, arguments = typing.get_origin(option), typing.get_args(option)
        if origin is Literal:
            words += map(str, arguments)
        elif origin is tuple:
            words.append("a list" if arguments[-1] is ... else f"a list of {len(arguments)} numbers")
        else:
            words.append(_NOUNS.get(origin or option) or getattr(option, "__name__", str(option)))
    return ", ".join(words)


def section_is_no_value(name: str, section: Any, value: Any) -> UserError:
    """Return the error for a value where a section's keys belong."""
    example = next((known for known, _, _ in walk_keys(section, f"{name}.")), None)
    advice = advice_for_value(str(example), value) or ""
    return UserError(f"{name} is a section, not a value. Set one of its keys, such as {example}. {advice}".rstrip())


def unknown_key(name: str, known: list[str]) -> UserError:
    """Return the error for an unknown key, with ftkit's name for another tool's key, or else the nearest one."""
    # A right name in the wrong section, such as `lr` or `train.lr`, is nearer than any spelling of it.
    moved = [other for other in known if other.rpartition(".")[2] == name.rpartition(".")[2]]
    close = difflib.get_close_matches(name, moved or known, n=1, cutoff=0 if moved else 0.5)
    advice = advice_for_key(name) or (f"Did you mean {close[0]}?" if close else "--help lists the keys.")
    return UserError(f"There is no key {name}. {advice}")
