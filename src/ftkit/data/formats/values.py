"""Converting a cell's value to the text, list or object that a format needs."""

import ast
import datetime
import decimal
import json
import math
from collections.abc import Sequence
from typing import Any

from ftkit.data.readers.json_rows import TypedFloat, check_nesting, parse_json
from ftkit.data.rows import BadRow, excerpt, plain_name


def is_missing(value: Any) -> bool:
    """Return whether a value is None, an empty cell, or the NaN that pandas writes for one."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, subject: str) -> str:
    """Return a scalar as text, with a number as it was typed. `subject` names it in the error for any other value."""
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if isinstance(value, TypedFloat):
        return value.spelling
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    raise BadRow(f"{subject} must be text, and is {excerpt(value)}.")


def as_flag(value: Any) -> bool | None:
    """Return True or False for true and false, or 1 and 0, also as a table spells them. None for any other value."""
    spelled = str(value).strip().lower() if isinstance(value, str | int | float | decimal.Decimal) else ""
    return {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}.get(spelled)


def as_structure(value: Any, subject: str) -> Any:
    """Parse a list or an object that a table holds as JSON text, or in Python's spelling, as pandas writes it."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value, subject)
    except BadRow as fault:
        try:
            literal = ast.literal_eval(value.strip()) if value.lstrip().startswith(("[", "{")) else None
            json.dumps(literal)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            literal = None
        if literal is None:
            raise fault from None
        check_nesting(literal)
        return literal


def as_list(value: Any, subject: str) -> list[Any]:
    """Return a value as a list, which is empty for a missing one."""
    items = [] if is_missing(value) else as_structure(value, subject)
    if not isinstance(items, list):
        raise BadRow(f"{subject} must be a list, and is {excerpt(value)}.")
    return items


def as_object(value: Any, subject: str) -> dict[str, Any]:
    """Return a value as a dict."""
    fields = as_structure(value, subject)
    if not isinstance(fields, dict):
        raise BadRow(f"{subject} must be an object, and is {excerpt(value)}.")
    return fields


def with_plain_names(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields under their names as `plain_name` normalises them."""
    plain = {plain_name(str(name)): value for name, value in fields.items()}
    if len(plain) < len(fields):
        raise BadRow(f"two of the names {excerpt(list(fields))} differ only in letter case or spacing. Rename one.")
    return plain


def class_names(features: dict[str, Any]) -> dict[str, list[str]]:
    """Return the class names of each label column among the features of `datasets`."""
    return {name: own["names"] for name, own in features.items() if isinstance(own, dict) and "names" in own}


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Return the number of first items that are equal."""
    differences = (index for index, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differences, min(len(one), len(other)))
