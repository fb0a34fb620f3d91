"""The report's charts: one for each metric that a run has logged, downsampled so that long runs stay quick to draw."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ftkit.report.runs import Series, StoredRun

# These charts come first, in this order. Any other metric follows, titled with its name in `metrics.jsonl`.
_TITLES = {
    "reward": "Reward",
    "loss": "Loss",
    "eval_loss": "Validation loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_second": "Speed, tokens a second",
    "peak_memory_gib": "Peak memory, GiB",
}
# These are shown in a collapsed section, below the others.
_COLLAPSED = ("step_seconds", "mfu", "tokens", "supervised_tokens", "computed_tokens", "compiled_graphs", "best_step")
_NEVER_SMOOTHED = ("lr", "peak_memory_gib", "compiled_graphs")
# The x axes besides the step, each with the metric whose cumulative sum it is.
_CUMULATIVE_AXES = {"tokens": "tokens", "time": "step_seconds"}
_MAX_POINTS_PER_CHART = 8000
_MIN_POINTS_PER_LINE, _MAX_POINTS_PER_LINE = 100, 600


def chart_data(runs: Sequence[StoredRun]) -> dict[str, Any]:
    """Return the JSON data that `page.js` draws.

    `names` lists the runs. Each entry of `charts` has `lines`, a list of points for each run (see `_downsample`).
    `totals` maps steps to the other x axes, again with a list of points for each run (see `_cumulative_sums`).
    """
    max_points = max(_MIN_POINTS_PER_LINE, min(_MAX_POINTS_PER_LINE, _MAX_POINTS_PER_CHART // len(runs)))
    charts = [
        {
            "metric": metric,
            "title": _TITLES.get(metric, metric),
            "collapsed": metric in _COLLAPSED,
            "smoothed": metric not in _NEVER_SMOOTHED and not metric.startswith("eval_"),
            "lines": [_downsample(run.series(metric), max_points) for run in runs],
        }
        for metric in _metrics_in_order(runs)
    ]
    totals = {
        axis: [_cumulative_sums(run.series(metric), max_points) for run in runs]
        for axis, metric in _CUMULATIVE_AXES.items()
    }
    return {"names": [run.name for run in runs], "charts": charts, "totals": totals}


def _metrics_in_order(runs: Sequence[StoredRun]) -> list[str]:
    """List every metric that some run has logged, in the order of the page."""
    logged = dict.fromkeys(metric for run in runs for metric in run.metrics)
    titled_first = [metric for metric in dict.fromkeys([*_TITLES, *logged]) if metric in logged]
    return sorted(titled_first, key=lambda metric: metric in _COLLAPSED)


def _downsample(series: Series, max_points: int) -> list[list[float]]:
    """Reduce a series to at most `max_points` points.

    A point is `[step, value]`. In a longer series it stands for a bucket of steps, as `[last step, mean, min, max]`,
    so that a spike still shows.
    """
    bucket_size, points = _bucket_size(series, max_points), []
    for start in range(0, len(series.steps), bucket_size):
        values = series.values[start : start + bucket_size]
        summary = [sum(values) / len(values), min(values), max(values)] if bucket_size > 1 else values
        points.append([series.steps[start + len(values) - 1], *(float(f"{value:.6g}") for value in summary)])
    return points


def _cumulative_sums(series: Series, max_points: int) -> list[list[float]]:
    """Return `[step, sum of the values up to it]` for step 0, and for evenly spaced steps that end with the last."""
    sums = list(itertools.accumulate(series.values))
    indices = reversed(range(len(sums) - 1, -1, -_bucket_size(series, max_points)))
    return [[0, 0], *([series.steps[index], round(sums[index], 3)] for index in indices)]


def _bucket_size(series: Series, max_points: int) -> int:
    return max(1, math.ceil(len(series.steps) / max_points))
