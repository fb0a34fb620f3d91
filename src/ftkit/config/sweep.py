"""`--multirun`: from overrides such as `KEY=A,B` to the runs of a sweep, each with its config and its folder."""

import contextlib
import dataclasses
import hashlib
import itertools
import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ftkit.config.compose import Request, Stated, compose_request, state
from ftkit.config.interpolation import escape
from ftkit.config.layers import Composed, TypedText
from ftkit.config.overrides import parse_override, split_word
from ftkit.errors import UserError

MOST_RUNS = 1000
_LONGEST_NAME = 120
# Text in quotes counts only where a value can begin, so that "it's" opens no quotation.
_PIECE = re.compile(r"""(?:^|(?<=[\[{,:]))\s*(?:'[^']*'|"[^"]*")|\\.|.""", re.DOTALL)
_FUNCTION = re.compile(r"(range|choice|glob|sort|interval|tag|int|float)\(.*\)")


@dataclass(frozen=True)
class Trial:
    """One run of a sweep."""

    label: str  # the overrides that set it apart
    folder: Path
    request: Request  # composes to its config, with `folder` as `output_dir`

    def compose(self) -> Composed:
        """Compose the run's config. A mistake in it names the run."""
        try:
            return compose_request(self.request)
        except UserError as error:
            raise UserError(f"With {self.label}: {error}" if self.label else str(error)) from error


@dataclass(frozen=True)
class Sweep:
    """The overrides of a sweep, before their values are combined or sampled."""

    request: Request  # with those of `hydra.sweeper.params` first
    swept: tuple[str, ...]  # the overrides that give several values
    first: Composed  # the config with the first value of each, which has Hydra's section if anything sets it
    folder: Path

    def choice(self, group: str) -> str:
        """Return the option of `hydra/launcher` or `hydra/sweeper` by its class, which is `basic` for Hydra's own."""
        target = OmegaConf.select(self.first.tree or OmegaConf.create(), f"{group.replace('/', '.')}._target_")
        return "basic" if target is None or target.startswith("hydra._internal.") else str(target)

    def trial(self, values: Sequence[str], number: int, in_subfolder: bool = True) -> Trial:
        """Return the run in which `values`, such as `lora.rank=8`, take the place of the swept overrides."""
        fixed = [word for word in self.request.overrides if word not in self.swept]
        by_name = {_name(word): word for word in values}
        words = [word if word in fixed else by_name.pop(_name(word)) for word in self.request.overrides]
        request = dataclasses.replace(self.request, overrides=(*words, *by_name.values()), job_number=number)
        label = " ".join(values)
        try:
            composed = state(request).preview()
            if composed.config.resume == "auto" and composed.config.output_dir is None:
                compose_request(request)  # it says that there is no folder to resume from
            folder = Path(composed.config.output_dir or self.folder)
            if "hydra.sweep.subdir" in composed.origins:
                folder /= _subdir(composed)
            elif in_subfolder:
                folder /= _folder_name(values)
        except UserError as error:
            raise UserError(f"With {label}: {error}" if label else str(error)) from error
        return Trial(label, folder, request.adding(f"output_dir={escape(str(folder))}"))

    def extremes(self) -> list[Trial]:
        """Return a few runs that show a search's mistakes early: each key's first and last value, one key at a time."""
        values = [_values(word, self.request, ends_of_intervals=True) for word in self.swept]
        first = [each[0] for each in values]
        others = [[*first[:place], each[-1], *first[place + 1 :]] for place, each in enumerate(values)]
        return [self.trial(chosen, number) for number, chosen in enumerate([first, *others])]

    def grid(self) -> list[Trial]:
        """Return a run for each combination of values. The last key changes fastest."""
        product = itertools.product(*(_values(word, self.request) for word in self.swept))
        combinations = list(itertools.islice(product, MOST_RUNS + 1))
        if len(combinations) > MOST_RUNS:
            raise UserError(f"--multirun would start more than {MOST_RUNS:,} runs. Give fewer values.")
        trials = [self.trial(values, number, in_subfolder=False) for number, values in enumerate(combinations)]
        if _most_in_one_folder(trials)[1] > 1:  # unless `output_dir` differs for every run already
            trials = [self.trial(values, number) for number, values in enumerate(combinations)]
        folder, runs = _most_in_one_folder(trials)
        if runs > 1:
            raise UserError(f"--multirun has {runs} runs for the folder {folder}. Give each value once.")
        return trials


def asks_for_multirun(request: Request) -> bool:
    """Return whether a file or an override sets `hydra.mode` to MULTIRUN."""
    if request.files or request.folders or any(_name(word) == "hydra.mode" for word in request.overrides):
        with contextlib.suppress(UserError):  # composing the run reports it
            modes = [layer.keys.get("hydra.mode") for layer in _with_first_values(request).layers]
            return [None, *filter(None, modes)][-1] in ("MULTIRUN", TypedText("MULTIRUN"))
    return False


def read_sweep(request: Request) -> Sweep:
    """Find what a sweep varies, in its overrides and in `hydra.sweeper.params`."""
    params: dict[str, Any] = {}
    for layer in _with_first_values(request).layers:
        for name, value in layer.keys.items():
            if name == "hydra.sweeper.params":
                params |= _params(value)
            elif name.startswith("hydra.sweeper.params."):
                params |= _params({name.removeprefix("hydra.sweeper.params."): value})
    typed = {_name(word) for word in request.overrides}
    from_files = [f"{name}={value}" for name, value in params.items() if name.lstrip("+") not in typed]
    own = [word for word in request.overrides if not _name(word).startswith("hydra.sweeper.params")]
    values = {word: _values(word, request, ends_of_intervals=True) for word in (*from_files, *own)}
    swept = tuple(word for word, each in values.items() if len(each) > 1)
    words = tuple(word if word in swept else values[word][0] for word in (*from_files, *own))
    request = dataclasses.replace(request, overrides=words, job_number=0)
    if of_hydra := [word for word in swept if _name(word).startswith(("hydra.", "hydra/"))]:
        raise UserError(f"{of_hydra[0]} sweeps over Hydra's own config. Give it one value, or put it in quotes.")
    if len(set(map(_name, swept))) < len(swept):
        raise UserError("--multirun has two lists of values for one key. Give each key once.")
    first = _with_first_values(request).preview()
    folder = Path(first.config.output_dir or f"runs/sweep-{time.strftime('%Y%m%d-%H%M%S')}")
    clock = None if first.tree is None else OmegaConf.get_cache(first.tree)
    return Sweep(dataclasses.replace(request, clock=clock), swept, first, folder)


def _name(word: str) -> str:
    return split_word(word).name


def _params(value: Any) -> dict[str, str]:
    """Return `hydra.sweeper.params` as the text of an override for each key."""
    if isinstance(value, TypedText):
        raise UserError("hydra.sweeper.params belongs in a file. On the command line, write KEY=A,B itself.")
    if not isinstance(value, dict | None):
        raise UserError("hydra.sweeper.params takes a mapping from keys to their values, such as lora.rank: 8,16.")
    return {str(name): text.text if isinstance(text, TypedText) else str(text) for name, text in (value or {}).items()}


def _with_first_values(request: Request) -> Stated:
    words = tuple(_values(word, request, ends_of_intervals=True)[0] for word in request.overrides)
    return state(dataclasses.replace(request, overrides=words))


def _most_in_one_folder(trials: list[Trial]) -> tuple[Path, int]:
    return Counter(trial.folder.expanduser().resolve() for trial in trials).most_common(1)[0]


def _subdir(composed: Composed) -> str:
    """Return the name that `hydra.sweep.subdir` gives a run's folder."""
    try:
        return str(OmegaConf.select(composed.tree or OmegaConf.create(), "hydra.sweep.subdir", throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise UserError(f"Cannot resolve hydra.sweep.subdir: {str(error).splitlines()[0]}.") from error


def _values(word: str, request: Request, ends_of_intervals: bool = False) -> list[str]:
    """Return an override for each value that `word` gives. An interval is refused, or gives its two ends."""
    name, equals, text = word.partition("=")
    values = _generated(name, text, request, ends_of_intervals) if _FUNCTION.fullmatch(text) else _split(text)
    if len(values) > 1 and not all(values):
        raise UserError(f"{word} has an empty value. Write KEY=A,B with no spaces, or put the text in quotes.")
    return [f"{name}{equals}{value}" for value in values]


def _generated(name: str, text: str, request: Request, ends_of_intervals: bool) -> list[str]:
    """Return the values of one of Hydra's functions, such as `range(0,3)`."""
    try:
        override = parse_override(f"key={text}")
        value: Any = override.value()
        if not override.is_sweep_override():
            return [text]
        if override.is_interval_sweep() and not ends_of_intervals:
            raise UserError(f"{name}={text} is an interval. Add hydra/sweeper=optuna to search it, or list values.")
        if override.is_interval_sweep():
            return [str(value.start), str(value.end)]
        if isinstance(value, Glob):
            search_path = state(dataclasses.replace(request, overrides=())).sources.search_path
            values = value.filter(search_path.options(name.lstrip("+")))
        else:
            values = list(itertools.islice(override.sweep_string_iterator(), MOST_RUNS + 1))
    except (HydraException, ValueError) as error:
        raise UserError(f"Cannot read the values of {name}: {text}. Write it like range(0,3).") from error
    if not values:
        raise UserError(f"{name}={text} gives no values.")
    return values


def _split(text: str) -> list[str]:
    """Split at the commas outside brackets and quotes.

    Hydra's parser would turn `1e-4` into `0.0001`, but a value's spelling names its folder, which resuming must find.
    """
    values, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in ("[", "{", "(")) - (piece in ("]", "}", ")"))
        if piece == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += "," if piece == r"\," else piece
    return [value.strip() for value in values] if len(values) > 1 else values


def _folder_name(words: Sequence[str]) -> str:
    """Name a run's folder after its own values alone, so that a sweep with more values finds the finished runs."""
    name = "__".join(sorted(word.lstrip("+") for word in words))
    plain = re.sub(r"[^A-Za-z0-9_.=-]+", "-", name)[:_LONGEST_NAME]
    if plain == name:
        return name
    return f"{plain.rstrip('-')}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"
