"""Reading a YAML file that a person wrote, within limits that keep a small file from costing much time or memory."""

import io
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ftkit.errors import UserError

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 32
MAX_ALIASED_VALUES = 10_000

_MISPLACED_NO_BREAK_SPACE = re.compile(r"^[ -]*\xa0|:\xa0")


def read_config_file(path: str | Path) -> dict[str, Any]:
    """Return the keys of a YAML file as nested dicts, with interpolations unresolved. An empty file has none."""
    try:
        with open(Path(path).expanduser(), "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise yaml.YAMLError(f"it is larger than {MAX_BYTES // 2**20} MiB. Is it a data file?")
        keys = parse_yaml(content)
    except (OSError, ValueError, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the config file {path}: {error}{no_break_space_hint(path)}") from error
    if not isinstance(keys, dict):
        raise UserError(f"The config file {path} must hold keys and their values, not a list.")
    return keys


def parse_yaml(content: bytes) -> Any:
    """Parse YAML as OmegaConf does. From bytes, YAML finds the encoding itself: UTF-8 or UTF-16."""
    _check_limits(content)
    try:
        return OmegaConf.to_container(OmegaConf.load(io.BytesIO(content)), resolve=False)
    except RecursionError:
        raise yaml.YAMLError("it is nested too deeply, through its aliases or interpolations.") from None


def _check_limits(content: bytes) -> None:
    """Refuse deep nesting, a cycle, and aliases that expand to too much. The parser's events expand nothing."""
    open_collections: list[tuple[str | None, int]] = []  # each one's anchor, and the count of values at its start
    sizes: dict[str | None, int] = {}  # how many values each anchor stands for
    values = aliased = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        line = event.start_mark.line + 1 if event.start_mark else 1
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_collections):
                raise yaml.YAMLError(f"the alias *{event.anchor} at line {line} is inside its own anchor: a cycle.")
            values += sizes.get(event.anchor, 1)
            aliased += sizes.get(event.anchor, 1)
            if aliased > MAX_ALIASED_VALUES:
                raise yaml.YAMLError(f"by line {line}, its aliases stand for more than {MAX_ALIASED_VALUES:,} values.")
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
            values += 1
            if len(open_collections) > MAX_DEPTH:
                raise yaml.YAMLError(f"at line {line} it is nested more than {MAX_DEPTH} levels deep.")
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            sizes[anchor] = values - start
        else:
            values += 1


def no_break_space_hint(path: str | Path) -> str:
    """Return a sentence about a no-break space where YAML needs a plain one, as in text from a web page, or ''."""
    file = Path(path).expanduser()
    try:
        with open(file, encoding="utf-8-sig", errors="replace") as stream:
            lines = stream.read(MAX_BYTES).split("\n")
    except (OSError, ValueError):
        return ""
    for number, line in enumerate(lines, 1):
        if _MISPLACED_NO_BREAK_SPACE.search(line):
            return f"\nLine {number} of {path} has a no-break space (U+00A0). Replace each with an ordinary space."
    return ""
