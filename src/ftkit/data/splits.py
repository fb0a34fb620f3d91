"""Splits as the hub spells them, such as `train[:95%]` or `train+test`, and as files are named after them."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from ftkit.errors import UserError

_BOUND = r"\s*(-?\d[\d_]*(?:\.\d+)?%|-?\d[\d_]*)?\s*"
_PART = re.compile(rf"\s*([\w.-]*)\s*(?:\[{_BOUND}:{_BOUND}\])?\s*")
_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}


@dataclass(frozen=True)
class Slice:
    split: str | None  # None is the data set's default
    start: str | None = None
    stop: str | None = None

    def bounds(self, count_rows: Callable[[], int]) -> tuple[int, int | None]:
        """Rounded as `datasets` rounds. The rows are counted only for a share or a bound from the end."""
        relative = any(bound and (bound[0] == "-" or bound[-1] == "%") for bound in (self.start, self.stop))
        total = count_rows() if relative else 0

        def resolve(bound: str) -> int:
            index = round(float(bound[:-1]) * total / 100) if bound.endswith("%") else int(bound)
            return max(total + index, 0) if bound.startswith("-") else index

        return resolve(self.start or "0"), resolve(self.stop) if self.stop else None


def parse_split(text: str | None, key: str) -> list[Slice]:
    slices = []
    for part in (text or "").split("+"):
        found = _PART.fullmatch(part)
        bounds = [bound and bound.replace("_", "") for bound in found.groups()[1:]] if found else []
        if not found or any(bound and bound.endswith("%") and abs(float(bound[:-1])) > 100 for bound in bounds):
            raise UserError(f"Cannot read {key}={text}. Write it like train, train[:1000], train[95%:] or train+test.")
        slices.append(Slice(found[1] or None, *bounds))
    return slices


def usual_name(split: str) -> str:
    return next((name for name, words in _WORDS.items() if split.lower() in words), split)


def split_named_in(path: str) -> str | None:
    """The split that a relative path such as `data/train-00000.parquet` belongs to."""
    return next((name for word in re.findall(r"[a-z]+", path.lower()) if (name := usual_name(word)) in _WORDS), None)
