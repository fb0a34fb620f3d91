"""`KEY=VALUE` words from the command line, in Hydra's grammar."""

import contextlib
import dataclasses
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from ftkit.config.decode import alternatives, walk_keys
from ftkit.config.schema import Config
from ftkit.errors import UserError

GROUPS = ("model", "recipe", "dataset", "parallel")

_KEYS = {name: (kind, field) for name, kind, field in walk_keys(Config)}


def parse_overrides(words: list[str]) -> tuple[dict[str, str], list[tuple[str, Any]]]:
    """The preset chosen for each group, and the other keys with their values, in order."""
    presets, values = {}, []
    for word in words:
        name, equals, text = word.lstrip("+").partition("=")
        if name.startswith("~"):
            values.append((name[1:], _default(name[1:])))
        elif not equals or not name:
            raise UserError(f"Cannot read {word!r}. Write KEY=VALUE, with no spaces around the =.")
        elif name in GROUPS and not text.startswith("{"):
            presets[name] = text
        else:
            values.append((name, _parse_value(name, text)))
    return presets, values


def _default(name: str) -> Any:
    if name not in _KEYS:
        return None  # composition refuses the key
    field = _KEYS[name][1]
    return {} if field.default is dataclasses.MISSING else field.default


def _parse_value(name: str, text: str) -> Any:
    options = alternatives(_KEYS[name][0]) if name in _KEYS else ()
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    is_list = text.startswith("[") and any(getattr(option, "__origin__", None) is tuple for option in options)
    if str in options and text != "null" and not quoted and not is_list:
        return text  # a path, a prompt or a pattern needs no quoting, and `007` stays `007`
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
    except HydraException as error:
        if str in options and not is_list:
            return text
        if any(getattr(option, "__origin__", None) is dict for option in options):
            return _parse_mapping(name, text)
        raise UserError(
            f"Cannot read the value of {name}: {text}. Put text with special characters in quotes, "
            f'as in {name}=\'["a b","<c>"]\' for a list.'
        ) from error
    if override.is_sweep_override():
        raise UserError(
            f"{name}={text} gives several values. Add --multirun to try each, or write [{text}] for a list."
        )
    return override.value()


def _parse_mapping(name: str, text: str) -> dict[str, Any]:
    """Hydra's grammar has no quoted names, which regular expressions need."""
    with contextlib.suppress(yaml.YAMLError):
        if isinstance(mapping := yaml.safe_load(text), dict):
            return mapping
    raise UserError(f"Cannot read the value of {name}: {text}. Write a mapping, as in {name}=\"{{'a b': 1}}\".")
