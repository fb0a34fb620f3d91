"""Overrides as Python passes them: `KEY=VALUE` strings, or dicts of keys."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from ftkit.config.compose import Paths, compose
from ftkit.config.layers import Composed, flatten
from ftkit.errors import UserError
from ftkit.runtime import log

Override = str | Mapping[str, Any]


def compose_overrides(overrides: Sequence[Override], config_file: Paths, config_dir: Paths) -> Composed:
    """Compose the config of a call, and show its notes."""
    composed = compose(as_words(overrides), config_file, config_dir)
    for note in composed.notes:
        log.info(note)
    return composed


def as_words(overrides: Sequence[Any]) -> list[str]:
    """Return overrides as the command line has them. A dict's keys may be dotted or nested."""
    return [word for override in overrides for word in _words(override)]


def _words(override: Any) -> Iterator[str]:
    """Yield the `KEY=VALUE` words of a string, a dict or a list of strings."""
    if isinstance(override, str):
        yield override
    elif isinstance(override, Mapping):
        yield from (f"{name}={_literal(value, str(name))}" for name, value in flatten(override))
    elif isinstance(override, list | tuple) and all(isinstance(each, str) for each in override):
        yield from override
    else:
        raise UserError(
            f'An override is a string such as "lora.rank=8" or a dict such as {{"lora.rank": 8}}, and this is a '
            f"{type(override).__name__}."
        )


def _literal(value: Any, name: str) -> str:
    """Write a value in Hydra's grammar."""
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and torch's numbers
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, str | os.PathLike):
        return QuotedString(os.fspath(value), Quote.single).with_quotes()
    if isinstance(value, Mapping):
        # A name that is no identifier needs quotes, which make the mapping YAML's.
        names = [str(each) if str(each).isidentifier() else "'" + str(each).replace("'", "''") + "'" for each in value]
        return "{" + ",".join(f"{a}: {_literal(b, name)}" for a, b in zip(names, value.values(), strict=True)) + "}"
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return "[" + ",".join(_literal(item, name) for item in value) + "]"
    raise UserError(f"{name} cannot be a {type(value).__name__}. A key takes text, a number, None, a list or a dict.")
