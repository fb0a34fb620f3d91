"""95% confidence intervals for means over a data set's rows.

The rows are taken as independent, and the turns or tokens within one row are not.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

_Z = 1.959964
_STUDENT = (12.706, 4.303, 3.182, 2.776)  # the 97.5% quantiles for one to four degrees of freedom


class Estimate(NamedTuple):
    """A mean and its interval, which a single row does not have."""

    mean: float
    low: float | None = None
    high: float | None = None

    def named(self, name: str) -> dict[str, float]:
        """Return the figures `name`, `name_low` and `name_high`."""
        figures = {name: self.mean, f"{name}_low": self.low, f"{name}_high": self.high}
        return {key: value for key, value in figures.items() if value is not None}


def ratio_estimate(sums: Sequence[float], counts: Sequence[float], rows: Sequence[Hashable]) -> Estimate:
    """Estimate `sum(sums) / sum(counts)`, such as a mean loss over tokens. `rows` says which items belong together."""
    mean, error, clusters = _mean_and_error(zip(sums, counts, rows, strict=True))
    if clusters < 2:
        return Estimate(mean)
    margin = _student(clusters - 1) * error
    return Estimate(mean, mean - margin, mean + margin)


def score_estimate(scores: Sequence[float], rows: Sequence[Hashable]) -> Estimate:
    """Estimate a mean score. Scores of 0 and 1 get Wilson's interval, which stays honest at 0% and at 100%."""
    if not set(scores) <= {0, 1}:
        estimate = ratio_estimate(scores, [1] * len(scores), rows)
        return _clamped(estimate, 0, 1) if all(0 <= each <= 1 for each in scores) else estimate
    mean, error, clusters = _mean_and_error((score, 1, row) for score, row in zip(scores, rows, strict=True))
    # As many independent turns would give the same standard error.
    count = clusters if clusters == len(scores) or not error else min(len(scores), mean * (1 - mean) / error**2)
    centre, shrink = mean + _Z**2 / (2 * count), 1 + _Z**2 / count
    margin = _Z * math.sqrt(mean * (1 - mean) / count + _Z**2 / (4 * count**2))
    return _clamped(Estimate(mean, (centre - margin) / shrink, (centre + margin) / shrink), 0, 1)


def difference_estimate(ours: Sequence[float], theirs: Sequence[float], rows: Sequence[Hashable]) -> Estimate:
    """Estimate the mean of `ours - theirs`, two models' scores on the same questions."""
    differences = [one - other for one, other in zip(ours, theirs, strict=True)]
    if not {*ours, *theirs} <= {0, 1}:
        return ratio_estimate(differences, [1] * len(differences), rows)
    # Bonett and Price's adjustment: one more row won, and one more lost. Else a few equal rows would prove equality.
    turns = len(rows) / len(set(rows))  # of a usual row
    padded = [
        *zip(differences, [1] * len(rows), rows, strict=True),
        (turns, turns, object()),
        (-turns, turns, object()),
    ]
    centre, error, _ = _mean_and_error(padded)
    return _clamped(Estimate(sum(differences) / len(differences), centre - _Z * error, centre + _Z * error), -1, 1)


def _mean_and_error(items: Iterable[tuple[float, float, Hashable]]) -> tuple[float, float, int]:
    """Return the ratio of the sums to the counts, its cluster-robust standard error, and the number of rows."""
    sums: dict[Hashable, float] = defaultdict(float)
    counts: dict[Hashable, float] = defaultdict(float)
    for value, count, row in items:
        sums[row] += value
        counts[row] += count
    total, clusters = math.fsum(counts.values()), len(sums)
    mean = math.fsum(sums.values()) / total
    squares = math.fsum((sums[row] - mean * counts[row]) ** 2 for row in sums)
    return mean, math.sqrt(squares * clusters / max(1, clusters - 1)) / total, clusters


def _student(degrees: int) -> float:
    """Return the 97.5% quantile of Student's t distribution, from the first terms of its series."""
    if degrees <= len(_STUDENT):
        return _STUDENT[degrees - 1]
    return _Z + 2.372271 / degrees + 2.822499 / degrees**2 + 2.555850 / degrees**3


def _clamped(estimate: Estimate, least: float, most: float) -> Estimate:
    """Keep an interval within the possible values, and around its mean."""
    mean, low, high = estimate
    if low is None or high is None:
        return estimate
    return Estimate(mean, min(mean, max(least, low)), max(mean, min(most, high)))
