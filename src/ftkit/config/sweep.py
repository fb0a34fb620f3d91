"""`--multirun`: a run for each combination of the values in `KEY=A,B`, each with a folder of its own."""

import hashlib
import itertools
import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from ftkit.config.compose import compose, stated_layers
from ftkit.config.layers import Composed, merge
from ftkit.errors import UserError

MOST_RUNS = 1000
_LONGEST_NAME = 120
# Text in quotes counts only where a value can begin, so that "it's" opens no quotation.
_PIECE = re.compile(r"""(?:^|(?<=[\[{,:]))\s*(?:'[^']*'|"[^"]*")|\\.|.""", re.DOTALL)


@dataclass(frozen=True)
class Trial:
    label: str  # the overrides that set it apart
    folder: Path
    composed: Composed


def compose_sweep(words: Sequence[str], config_file: str | None, config_dir: str | None) -> list[Trial]:
    """The last key changes fastest. A mistake in any combination is raised here, before the first one trains."""
    choices = [_choices(word) for word in words]
    combinations = list(itertools.islice(itertools.product(*choices), MOST_RUNS + 1))
    if len(combinations) > MOST_RUNS:
        raise UserError(f"--multirun would start more than {MOST_RUNS:,} runs. Give fewer values.")
    swept = [[word for word, own in zip(each, choices, strict=True) if len(own) > 1] for each in combinations]

    layers = (stated_layers(each, config_file, config_dir) for each in combinations)
    configs = [merge([*each.brought, *each.own]).config for each in layers]
    named = [config.output_dir for config in configs]
    apart = None not in named and len({Path(str(each)).expanduser().resolve() for each in named}) == len(named)
    default = f"runs/sweep-{time.strftime('%Y%m%d-%H%M%S')}"
    trials = []
    for each, own, config in zip(combinations, swept, configs, strict=True):
        label = " ".join(own)
        folder = Path(config.output_dir or default, "" if apart else _folder_name(own))
        # Without an output_dir, resume=auto would find nothing, and `compose` says so.
        lost = config.resume == "auto" and config.output_dir is None
        placed = [] if apart or lost else [f"output_dir={folder}".replace("${", r"\${")]
        try:
            trials.append(Trial(label, folder, compose([*each, *placed], config_file, config_dir)))
        except UserError as error:
            raise UserError(f"With {label}: {error}" if label else str(error)) from error
    folder, runs = Counter(trial.folder for trial in trials).most_common(1)[0]
    if runs > 1:
        raise UserError(f"--multirun has {runs} runs for the folder {folder}. Give each value once.")
    return trials


def _choices(word: str) -> list[str]:
    name, equals, text = word.partition("=")
    values = _generated(name, text) if re.fullmatch(r"(range|choice)\(.*\)", text) else _split(text)
    if len(values) > 1 and not all(values):
        raise UserError(f"{word} has an empty value. Write KEY=A,B with no spaces, or put the text in quotes.")
    return [f"{name}{equals}{value}" for value in values]


def _generated(name: str, text: str) -> list[str]:
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
        if values := list(itertools.islice(override.sweep_string_iterator(), MOST_RUNS + 1)):
            return values
    except (HydraException, ValueError) as error:
        raise UserError(f"Cannot read the values of {name}: {text}. Write it like range(0,3).") from error
    raise UserError(f"{name}={text} gives no values.")


def _split(text: str) -> list[str]:
    """At the commas outside brackets and quotes. Each value keeps its spelling, which names its folder."""
    values, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in ("[", "{", "(")) - (piece in ("]", "}", ")"))
        if piece == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += "," if piece == r"\," else piece
    return [value.strip() for value in values] if len(values) > 1 else values


def _folder_name(words: list[str]) -> str:
    """It depends on the run's own values alone, so that a sweep with more values resumes the ones that are done."""
    name = "__".join(sorted(word.lstrip("+") for word in words))
    plain = re.sub(r"[^A-Za-z0-9_.=-]+", "-", name)[:_LONGEST_NAME]
    return (
        name
        if plain == name
        else f"{plain.rstrip('-')}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"
    )
