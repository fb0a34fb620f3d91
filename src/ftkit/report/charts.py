"""Which charts there are, and their points, few enough for a browser however long the runs."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ftkit.report.runs import Series, StoredRun

_MAIN = {
    "loss": "Loss",
    "eval_loss": "Validation loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_second": "Speed, tokens a second",
    "peak_memory_gib": "Peak memory, GiB",
}
_BOOKKEEPING = ("step_seconds", "mfu", "tokens", "supervised_tokens", "computed_tokens", "compiled_graphs")
_NOISELESS = ("lr", "peak_memory_gib", "compiled_graphs")
_MOST_POINTS, _FEWEST_POINTS, _POINTS_OF_A_CHART = 600, 100, 8000


def chart_data(runs: Sequence[StoredRun]) -> dict[str, Any]:
    points = max(_FEWEST_POINTS, min(_MOST_POINTS, _POINTS_OF_A_CHART // len(runs)))
    logged = dict.fromkeys(name for run in runs for name in run.metrics)
    names = [name for name in dict.fromkeys([*_MAIN, *logged]) if name in logged]
    charts = [
        {
            "metric": name,
            "title": _MAIN.get(name, name),
            "minor": name in _BOOKKEEPING,
            "noisy": name not in _NOISELESS and not name.startswith("eval_"),
            "lines": [_points(run.metrics.get(name, Series()), points) for run in runs],
        }
        for name in sorted(names, key=lambda name: name in _BOOKKEEPING)
    ]
    axes = {"tokens": "tokens", "time": "step_seconds"}
    totals = {axis: [_totals(run.metrics.get(name, Series()), points) for run in runs] for axis, name in axes.items()}
    return {"names": [run.name for run in runs], "charts": charts, "totals": totals}


def _points(series: Series, most: int) -> list[list[float]]:
    """Each is a step and its value, or the last of several steps with their mean, least and greatest value."""
    size, points = _stride(series, most), []
    for first in range(0, len(series.steps), size):
        values = series.values[first : first + size]
        summary = [sum(values) / len(values), min(values), max(values)] if size > 1 else values
        points.append([series.steps[first + len(values) - 1], *(float(f"{value:.6g}") for value in summary)])
    return points


def _totals(series: Series, most: int) -> list[list[float]]:
    """The sum up to some of the steps, the last among them."""
    sums = list(itertools.accumulate(series.values))
    places = reversed(range(len(sums) - 1, -1, -_stride(series, most)))
    return [[0, 0], *([series.steps[place], round(sums[place], 3)] for place in places)]


def _stride(series: Series, most: int) -> int:
    return max(1, math.ceil(len(series.steps) / most))
