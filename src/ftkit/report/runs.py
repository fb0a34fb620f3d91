"""Finding runs, and reading as much as there is of each."""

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
from ftkit.train.watching.lines import METRICS_FILE, Line, parse_line, read_samples

_DEPTH = 3  # of the search below a folder that is no run
_LARGEST = 1e100  # sums of such values stay finite


@dataclass
class Series:
    steps: array = field(default_factory=lambda: array("q"))
    values: array = field(default_factory=lambda: array("d"))


@dataclass
class StoredRun:
    name: str
    finished: bool
    planned_steps: int | None = None
    metrics: dict[str, Series] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)  # by dotted key, with what each `auto` became
    samples: list[Line] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what could not be read

    def values(self, metric: str) -> Sequence[float]:
        return self.metrics[metric].values if metric in self.metrics else ()

    @property
    def last_step(self) -> int:
        return max((series.steps[-1] for series in self.metrics.values()), default=0)


def find_runs(paths: Sequence[str]) -> dict[str, Path]:
    """By name, which is the shortest end of its path that no other run has."""
    found: dict[Path, Path] = {}
    for given in paths:
        path = Path(os.path.abspath(os.path.expanduser(given)))
        if not os.path.exists(path):
            raise UserError(f"{given} does not exist. Name a run's folder, or a folder with runs in it.")
        if not (runs := list(_runs_in(path.parent if path.name == METRICS_FILE else path, _DEPTH))):
            raise UserError(f"There is no run in {given}: neither it nor a folder in it has a {METRICS_FILE}.")
        for run in runs:
            found.setdefault(run.resolve(), run)
    folders = list(found.values())
    ends = Counter(folder.parts[-count:] for folder in folders for count in range(1, len(folder.parts) + 1))
    tails = ((folder.parts[-count:] for count in range(1, len(folder.parts) + 1)) for folder in folders)
    names = (str(Path(*next(tail for tail in own if ends[tail] == 1))) for own in tails)
    return dict(zip(names, folders, strict=True))


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    if os.path.isfile(folder / METRICS_FILE):
        yield folder
    elif depth and os.path.isdir(folder) and os.access(folder, os.R_OK):
        for inner in sorted(folder.iterdir(), key=_by_number):
            if not inner.name.startswith("."):
                yield from _runs_in(inner, depth - 1)


def _by_number(path: Path) -> list[Any]:
    """So that rank 8 comes before rank 16."""
    return [float(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+(?:\.\d+)?)", path.name))]


def read_run(name: str, folder: Path) -> StoredRun:
    run = StoredRun(name, finished=(folder / "adapter").is_dir())
    try:
        _read_metrics(run, folder / METRICS_FILE)
        run.samples = read_samples(folder)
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
                if not abs(value) < _LARGEST:
                    not_finite.setdefault(name, step)
                    continue
                series = metrics[name]
                while series.steps and series.steps[-1] >= step:  # where steps repeat, the later line holds
                    series.steps.pop(), series.values.pop()
                series.steps.append(step)
                series.values.append(value)
    run.metrics = dict(metrics)
    if damaged:
        more = f" and {len(damaged) - 1:,} more" if len(damaged) > 1 else ""
        run.notes.append(f"Line {damaged[0]} of {METRICS_FILE}{more} cannot be read.")
    run.notes += [
        f"{name} is not finite at step {step}. Such values are left out." for name, step in not_finite.items()
    ]


def _read_config(run: StoredRun, content: bytes) -> None:
    if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(content, yaml.SafeLoader)):
        raise ValueError("ftkit writes no aliases, and a few of them can stand for gigabytes")
    run.settings |= _dotted(yaml.safe_load(content))


def _dotted(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", _shown(value)


def _read_plan(run: StoredRun, content: bytes) -> None:
    plan = json.loads(content)
    chosen = {name: entry["value"] for name, entry in plan.items() if isinstance(entry, dict) and "value" in entry}
    run.planned_steps = chosen["steps"] if type(chosen.get("steps")) is int else None
    for name, value in chosen.items():
        if run.settings.get(name) == "auto":
            run.settings[name] = f"auto: {_shown(value)}"
    if layout := plan.get("parallel"):
        degrees = (int(layout.get(name, 1)) for name in ("dp_replicate", "dp_shard", "cp", "tp"))
        run.settings["ranks"] = str(math.prod(degrees))


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
