"""Splits: parsing `train[:95%]` or `train+test`, and telling from a file's name which split it belongs to."""

import functools
import os
import re
import string
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from ftkit.data.readers.kinds import kind_by_name
from ftkit.errors import UserError

_BOUND = r"\s*(-?\d[\d_]*(?:\.\d+)?%|-?\d[\d_]*)?\s*"
_PART = re.compile(rf"\s*([\w.-]*)\s*(?:\[{_BOUND}:{_BOUND}\])?\s*")
_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
    "holdout": ("holdout", "heldout"),
}
_SPLIT_OF_WORD = {word: split for split, words in _WORDS.items() for word in words}
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(state|dataset_infos?|dataset_dict)\.json|~\$.*", re.IGNORECASE)
_JOINED = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_OF_WORD)})(?=(?:data)?set|data|split)")  # as in `testset`
_FILLERS = {"data", "dataset", "set", "split", "part", "shard", "chunk", "of", "v", "final", "full", "all", "sft"}


@dataclass(frozen=True)
class Slice:
    """A split's name and the bounds of a slice of its rows, as typed, such as `95%` or `-100`."""

    split: str | None  # None is the data set's default
    start: str | None = None
    stop: str | None = None

    def bounds(self, count_rows: Callable[[], int]) -> tuple[int, int | None]:
        """Return the first row and the one after the last, rounded as `datasets` rounds.

        The rows are counted only for a percentage, or for a bound from the end.
        """
        relative = any(bound and (bound[0] == "-" or bound[-1] == "%") for bound in (self.start, self.stop))
        total = count_rows() if relative else 0

        def resolve(bound: str) -> int:
            index = round(float(bound[:-1]) * total / 100) if bound.endswith("%") else int(bound)
            return max(total + index, 0) if bound.startswith("-") else index

        return resolve(self.start or "0"), resolve(self.stop) if self.stop else None

    def narrowed(self, shards: int, count_rows: Callable[[int], int]) -> tuple[slice, "Slice"]:
        """Return which of the split's shards hold the slice, and the same slice counted from the first of those.

        `count_rows` takes a shard's index, and is called for as few shards as the bounds allow.
        """
        if shards == 1:
            return slice(None), self
        count = functools.cache(count_rows)
        if self.stop is None and re.fullmatch(r"-\d+", self.start or ""):
            first, rows = shards - 1, count(shards - 1)
            while first and rows < -int(str(self.start)):
                first, rows = first - 1, rows + count(first - 1)
            return slice(first, None), self
        start, stop = self.bounds(lambda: sum(map(count, range(shards))))
        first = before = 0
        while first < shards - 1 and before < start and before + count(first) <= start:
            first, before = first + 1, before + count(first)
        if stop is None:
            return slice(first, None), Slice(self.split, str(start - before))
        last, through = first, before
        while last < shards - 1 and through + count(last) < stop:
            last, through = last + 1, through + count(last)
        return slice(first, last + 1), Slice(self.split, str(start - before), str(max(stop - before, 0)))


def parse_split(text: str | None, key: str) -> list[Slice]:
    """Parse the value of the config's `key` into one `Slice` for each term between plus signs."""
    slices = []
    for part in (text or "").split("+"):
        found = _PART.fullmatch(part)
        bounds = [bound and bound.replace("_", "") for bound in found.groups()[1:]] if found else []
        if not found or any(bound and bound.endswith("%") and abs(float(bound[:-1])) > 100 for bound in bounds):
            raise UserError(f"Cannot read {key}={text}. Write it like train, train[:1000], train[95%:] or train+test.")
        slices.append(Slice(found[1] or None, *bounds))
    return slices


def usual_name(split: str) -> str:
    """Return `train`, `validation`, `test` or `holdout` for one of their other spellings, such as `dev`."""
    return _SPLIT_OF_WORD.get(split.lower(), split)


def in_natural_order(paths: Iterable[str]) -> list[str]:
    """Sort paths with `part2` before `part10`."""
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), path), path))


def is_housekeeping(path: str) -> bool:
    """Return whether a file describes a data set, or is an editor's leftover, and so holds none of its rows."""
    return bool(_NOT_DATA.fullmatch(PurePath(path).name)) or "__MACOSX" in path


def data_files(paths: Iterable[str]) -> list[str]:
    """Return the files that hold rows, in natural order. Beside tables, a text file is somebody's notes."""
    readable = [path for path in in_natural_order(paths) if kind_by_name(path) and not is_housekeeping(path)]
    return [path for path in readable if kind_by_name(path) != "text"] or readable


def by_split(files: list[str], folder: str) -> dict[str, list[str]]:
    """Group a folder's files by split. Those that name none are `train`, unless another file is named as that."""
    names = named_splits([os.path.relpath(file, folder) for file in files])
    splits: dict[str, list[str]] = {}
    for file, name in zip(files, names, strict=True):
        if name or "train" not in names:
            splits.setdefault(name or "train", []).append(file)
    return dict(sorted(splits.items(), key=lambda split: split[0] != "train"))


def named_splits(paths: Sequence[str]) -> list[str | None]:
    """Return the split that each relative path is named after, as `data/train-00000.parquet` is, or None.

    A split's word is also an ordinary one, so `test_drive_faq.jsonl` must not count. A name counts when its other
    words only number it, when it ends in the word (`gsm8k_test`), or when the files beside it show that it is meant
    (`test_en` beside `train_en`).
    """
    mentions = [[_mention(name) for name in PurePath(path).parts] for path in paths]
    everyones = {mention for own in mentions for mention in own if mention}
    by_rest = defaultdict(set)
    for mention in everyones:
        by_rest[mention.rest].add(mention.split)
    likely = {mention.split for mention in everyones if mention.certain or mention.likely}

    def is_meant(mention: _Mention) -> bool:
        return mention.certain or len(by_rest[mention.rest]) > 1 or (mention.likely and len(likely) > 1)

    return [next((mention.split for mention in own if mention and is_meant(mention)), None) for own in mentions]


class _Mention(NamedTuple):
    """A split's word in the name of a file or folder."""

    split: str
    rest: tuple[str, ...]  # the other words, without those that only number or describe any data file
    certain: bool
    likely: bool  # such as `test_questions`


def _mention(name: str) -> _Mention | None:
    """Find a split's word in one part of a path, and judge how surely it is meant as one."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = _JOINED.sub(r"\1 ", spaced)
    plain = re.sub(r"h[eo]ld[ _-]?out", "holdout", re.sub(r"-[0-9a-f]{16}\b", "", spaced))  # the hub adds a hash
    words = [word.strip(string.digits) for word in re.findall(r"[^\W_]+", plain) if not kind_by_name(f"a.{word}")]
    words = [word for word in words if word and word not in _FILLERS]
    found = [word for word in words if word in _SPLIT_OF_WORD]
    if not found:
        return None
    word = words[-1] if words[-1] in found else found[0]
    rest, short = tuple(other for other in words if other != word), not word.endswith(("ing", "evaluation"))
    return _Mention(_SPLIT_OF_WORD[word], rest, not rest or (short and word == words[-1]), short and len(rest) == 1)
