"""How a key declares its default, its meaning and its range."""

import dataclasses
from typing import Any


def key(
    default: Any,
    meaning: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> Any:
    """A config key. `--help` and the manual show `meaning`; the bounds apply to numbers."""
    bounds = {"at_least": at_least, "above": above, "below": below, "at_most": at_most}
    return dataclasses.field(default=default, metadata={"meaning": meaning, **bounds})


def mapping_key(meaning: str) -> Any:
    """A config key that holds free-form names and values."""
    return dataclasses.field(default_factory=dict, metadata={"meaning": meaning})
