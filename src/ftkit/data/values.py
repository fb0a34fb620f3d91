"""A cell's value as the text, list or object that a format needs."""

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
    """pandas writes a missing value as NaN, and a table as an empty cell."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, subject: str) -> str:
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


def as_structure(value: Any, subject: str) -> Any:
    """Tables hold lists and objects as JSON text, or, from pandas, as Python's spelling of them."""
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
    items = [] if is_missing(value) else as_structure(value, subject)
    if not isinstance(items, list):
        raise BadRow(f"{subject} must be a list, and is {excerpt(value)}.")
    return items


def as_object(value: Any, subject: str) -> dict[str, Any]:
    fields = as_structure(value, subject)
    if not isinstance(fields, dict):
        raise BadRow(f"{subject} must be an object, and is {excerpt(value)}.")
    return fields


def with_plain_names(fields: dict[str, Any]) -> dict[str, Any]:
    plain = {plain_name(str(name)): value for name, value in fields.items()}
    if len(plain) < len(fields):
        raise BadRow(f"two of the names {excerpt(list(fields))} differ only in letter case or spacing. Rename one.")
    return plain


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """How many first items are equal."""
    differences = (index for index, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differences, min(len(one), len(other)))
