"""Find runs' folders, and read their metrics, config and samples. A run may be unfinished or partly damaged."""

import json
import math
import os
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ftkit.errors import UserError
from ftkit.train.tracking.lines import METRICS_FILE, Line, parse_line, read_samples

ANSWERS_FILE = "answers.jsonl"
_SEARCH_DEPTH = 3  # folders, below one that is not a run itself
_MAX_MAGNITUDE = 1e100  # a larger value counts as not finite, so that sums cannot overflow


@dataclass
class Series:
    """One metric's values, with their steps in rising order."""

    steps: array = field(default_factory=lambda: array("q"))
    values: array = field(default_factory=lambda: array("d"))


@dataclass
class StoredRun:
    """What the report shows of one run, as read from its folder."""

    name: str
    finished: bool
    planned_steps: int | None = None
    metrics: dict[str, Series] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)  # by dotted key, with what each `auto` became
    samples: list[Line] = field(default_factory=list)
    best_and_worst: list[Line] = field(default_factory=list)  # of the answers that some steps were rewarded for
    notes: list[str] = field(default_factory=list)  # what could not be read

    def series(self, metric: str) -> Series:
        """Return a metric's series, which is empty if the run has not logged it."""
        return self.metrics.get(metric, Series())

    @property
    def last_step(self) -> int:
        return max((series.steps[-1] for series in self.metrics.values()), default=0)


def find_runs(paths: Sequence[str]) -> dict[str, Path]:
    """Return the folder of each run in or below `paths`, by the run's name in the report."""
    found: dict[Path, Path] = {}
    for given in paths:
        path = Path(os.path.abspath(os.path.expanduser(given)))
        if not os.path.exists(path):
            raise UserError(f"{given} does not exist. Name a run's folder, or a folder with runs in it.")
        runs = list(_runs_in(path.parent if path.name == METRICS_FILE else path, _SEARCH_DEPTH))
        if not runs:
            raise UserError(f"There is no run in {given}: neither it nor a folder in it has a {METRICS_FILE}.")
        for run in runs:
            found.setdefault(run.resolve(), run)
    return _name_by_suffix(list(found.values()))


def _name_by_suffix(folders: Sequence[Path]) -> dict[str, Path]:
    """Name each folder by the shortest suffix of its path that no other folder's path ends with."""

    def suffixes(folder: Path) -> list[Path]:
        return [Path(*folder.parts[-length:]) for length in range(1, len(folder.parts) + 1)]

    counts = Counter(suffix for folder in folders for suffix in suffixes(folder))
    return {str(next(suffix for suffix in suffixes(folder) if counts[suffix] == 1)): folder for folder in folders}


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    """Yield `folder` if it is a run, or else the runs up to `depth` folders below it."""
    if os.path.isfile(folder / METRICS_FILE):
        yield folder
    elif depth and os.path.isdir(folder) and os.access(folder, os.R_OK):
        for inner in sorted(folder.iterdir(), key=_natural_sort_key):
            if not inner.name.startswith("."):
                yield from _runs_in(inner, depth - 1)


def _natural_sort_key(path: Path) -> list[Any]:
    """Compare the numbers in names by value, so that `rank=8` comes before `rank=16`."""
    parts = re.split(r"(\d+(?:\.\d+)?)", path.name)  # text and numbers alternate
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def read_run(name: str, folder: Path) -> StoredRun:
    """Read a run's folder. A damaged config or plan is left out, with a note."""
    run = StoredRun(name, finished=(folder / "adapter").is_dir())
    try:
        _read_metrics(run, folder / METRICS_FILE)
        run.samples = read_samples(folder)
        _read_answers(run, folder / ANSWERS_FILE)
    except OSError as error:
        raise UserError(f"Cannot read the run in {folder}: {error}") from error
    for file, read in (("config.yaml", _read_config), ("plan.json", _read_plan)):
        try:
            read(run, (folder / file).read_bytes())
        except FileNotFoundError:
            pass
        except (OSError, ValueError, TypeError, AttributeError, RecursionError, yaml.YAMLError):
            run.notes.append(f"{file} cannot be read.")
    return run


def _read_metrics(run: StoredRun, file: Path) -> None:
    """Fill `run.metrics` from `metrics.jsonl`. Damaged lines and values that are not finite become notes."""
    metrics: dict[str, Series] = defaultdict(Series)
    damaged: list[int] = []
    not_finite: dict[str, int] = {}
    with file.open("rb") as lines:
        for number, text in enumerate(lines, 1):
            if (line := parse_line(text)) is None:
                if text.endswith(b"\n") and text.strip():  # else the run is writing it, or was killed as it did
                    damaged.append(number)
                continue
            step = line.pop("step")
            for name, value in line.items():
                if type(value) not in (int, float):
                    continue
                if not abs(value) < _MAX_MAGNITUDE:
                    not_finite.setdefault(name, step)
                    continue
                series = metrics[name]
                while series.steps and series.steps[-1] >= step:  # where steps repeat, the later line holds
                    series.steps.pop()
                    series.values.pop()
                series.steps.append(step)
                series.values.append(value)
    run.metrics = dict(metrics)
    if damaged:
        more = f" and {len(damaged) - 1:,} more" if len(damaged) > 1 else ""
        run.notes.append(f"Line {damaged[0]} of {METRICS_FILE}{more} cannot be read.")
    run.notes += [
        f"{name} is not finite at step {step}. Such values are left out." for name, step in not_finite.items()
    ]


def _read_answers(run: StoredRun, file: Path) -> None:
    """Add the scored answers: those of the validations to the samples, and the others to `best_and_worst`."""
    if not file.is_file():
        return
    with file.open("rb") as lines:
        for line in filter(None, map(parse_line, lines)):
            scores = line["scores"] if isinstance(line.get("scores"), dict) else {}
            texts = {name: _as_text(line.get(name) or "") for name in ("kind", "row", "prompt", "expected", "answer")}
            shown = ", ".join(f"{name} {value:.3g}" for name, value in scores.items() if type(value) is float)
            found = texts | {"step": line["step"], "origin": texts["row"], "scores": shown}
            (run.samples if texts["kind"] == "validation" else run.best_and_worst).append(found)


def _read_config(run: StoredRun, content: bytes) -> None:
    """Fill `run.settings` from `config.yaml`."""
    if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(content, yaml.SafeLoader)):
        raise ValueError("ftkit writes no aliases, and a few of them can stand for gigabytes")
    run.settings |= _flatten(yaml.safe_load(content))


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield each leaf of a nested config as its dotted key and its value's text."""
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", _as_text(value)


def _read_plan(run: StoredRun, content: bytes) -> None:
    """Add from `plan.json` the planned steps, the number of ranks, and what each `auto` became."""
    plan = json.loads(content)
    chosen = {name: entry["value"] for name, entry in plan.items() if isinstance(entry, dict) and "value" in entry}
    run.planned_steps = chosen["steps"] if type(chosen.get("steps")) is int else None
    for name, value in chosen.items():
        if run.settings.get(name) == "auto":
            run.settings[name] = f"auto: {_as_text(value)}"
    if layout := plan.get("parallel"):
        degrees = (int(layout.get(name, 1)) for name in ("dp_replicate", "dp_shard", "cp", "tp"))
        run.settings["ranks"] = str(math.prod(degrees))


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
