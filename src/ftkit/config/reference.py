"""The list of keys, for `--help` and for the manual. `python -m ftkit.config.reference` prints the manual's table."""

import dataclasses
import json
from collections.abc import Iterator

from ftkit.config.decode import describe, walk_keys
from ftkit.config.overrides import GROUPS
from ftkit.config.presets import preset_names
from ftkit.config.schema import Config


def _keys() -> Iterator[tuple[str, str, str, str]]:
    """Yield each key's name, its default, the values that it takes, and its meaning."""
    for name, kind, field in walk_keys(Config):
        default = {} if field.default is dataclasses.MISSING else field.default
        yield (
            name,
            default if isinstance(default, str) else json.dumps(default),
            describe(kind),
            field.metadata["meaning"],
        )


def help_text() -> str:
    presets = "\n".join(f"  {group}={' | '.join(preset_names(group))}" for group in GROUPS)
    keys = "\n".join(f"  {name}={default}\n      {meaning} ({takes})" for name, default, takes, meaning in _keys())
    return f"presets:\n{presets}\n\nkeys, with their defaults:\n{keys}"


def markdown_table() -> str:
    rows = [f"| `{name}` | `{default}` | {takes} | {meaning} |" for name, default, takes, meaning in _keys()]
    return "\n".join(["| Key | Default | Takes | Meaning |", "|---|---|---|---|", *rows])


if __name__ == "__main__":
    print(markdown_table())
