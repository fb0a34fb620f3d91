"""`KEY=VALUE` words from the command line, in Hydra's grammar, except that text needs no quotes."""

import contextlib
import re
from typing import Any, NamedTuple

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from ftkit.config.fields import alternatives, item_type, takes_mapping
from ftkit.config.yaml_files import MAX_DEPTH, parse_yaml
from ftkit.errors import UserError

GROUPS = ("model", "recipe", "dataset", "parallel")  # Hydra's config groups, whose options the manual calls presets


class Word(NamedTuple):
    """One override, taken apart."""

    prefix: str  # "", "+", "++" or "~"
    name: str  # a dotted key, or a config group
    text: str


def split_word(word: str) -> Word:
    """Take an override apart. A list's index may be written `mix[0]` or `mix.0`."""
    head, equals, text = word.partition("=")
    name = head.lstrip("+~")
    prefix = head.removesuffix(name)
    if not name or not (equals or prefix == "~"):
        raise UserError(f"Cannot read {word!r}. Write KEY=VALUE, with no spaces around the =.")
    return Word(prefix, re.sub(r"\[(\d+)\]", r".\1", name), text)


def parse_override(word: str) -> Override:
    """Parse a word with Hydra's parser, which raises a `HydraException` for one that is outside its grammar."""
    if re.search(rf"(?:[\[{{(][^\[\]{{}}()]*){{{MAX_DEPTH}}}", word):
        raise UserError(f"The value of {word.partition('=')[0]} is nested more than {MAX_DEPTH} levels deep.")
    return OverridesParser.create().parse_override(word)


def parse_value(name: str, text: str, kind: Any) -> Any:
    """Return the value that `text` stands for in the key `name`, whose type is `kind`."""
    takes_text = str in alternatives(kind)
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    is_list = text.startswith("[") and item_type(kind) is not None
    if takes_text and text != "null" and not is_quoted and not is_list:
        return text  # a path, a prompt or a pattern needs no quoting, and `007` stays `007`
    if text.startswith("${") and text.endswith("}"):
        return text  # OmegaConf's to parse; Hydra's grammar has no nested interpolations
    try:
        override = parse_override(f"key={text}")
    except (HydraException, ValueError) as error:
        if takes_text and not is_list:
            return text
        if takes_mapping(kind):
            return _parse_mapping(name, text)
        space = " It has a no-break space (U+00A0): type an ordinary one." if "\xa0" in text else ""
        raise UserError(
            f"Cannot read the value of {name}: {text[:200]}. Put text with special characters in quotes, "
            f'as in {name}=\'["a b","<c>"]\' for a list.{space}'
        ) from error
    if override.is_sweep_override():
        raise UserError(
            f"{name}={text} gives several values. Add --multirun to try each, or write [{text}] for a list."
        )
    return override.value()


def _parse_mapping(name: str, text: str) -> dict[str, Any]:
    """Parse a mapping as YAML. Hydra's grammar has no quoted names, which regular expressions need."""
    with contextlib.suppress(OSError, ValueError, OmegaConfBaseException, yaml.YAMLError):
        if text.lstrip().startswith("{") or ": " in text:
            return dict(parse_yaml(text.encode()))
    raise UserError(f"Cannot read the value of {name}: {text}. Write a mapping, as in {name}=\"{{'a b': 1}}\".")
