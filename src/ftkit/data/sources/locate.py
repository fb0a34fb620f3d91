"""Finding the files that hold a data set's split, from a file, a folder, a glob or a hub id."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ftkit.data.readers.kinds import kind_by_name
from ftkit.data.sources import hub_layout
from ftkit.data.sources.files import DataFile, Located, Part
from ftkit.data.sources.source import Source
from ftkit.data.sources.splits import (
    Slice,
    by_split,
    data_files,
    in_natural_order,
    is_housekeeping,
    named_splits,
    parse_split,
    usual_name,
)
from ftkit.data.sources.torchtune_builders import written_rows
from ftkit.errors import UserError, nearest

_BUILTIN = "builtin:"
_IMAGE = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|avif)$", re.IGNORECASE)


def locate(source: Source, beside: Sequence[Source] = ()) -> Located:
    """Find the source's files, and download those on the hub. `beside` holds the run's other sources."""
    if not source.path.strip():  # an unset shell variable; as a path it would be the current folder
        raise UserError(f"{source.path_key} is empty. Name a file, a folder, a glob or a hub id.")
    if source.revision is not None and not hub_layout.is_on_hub(source):
        raise UserError(f"{source.key('revision')} applies to a hub id, and {source.path} is none. Set it to null.")
    if source.builder is not None:
        return Located((Part((DataFile(written_rows(source), source.path),), Slice(None)),))
    slices, path = parse_split(source.split, source.split_key), _local_path(source)
    if hub_layout.is_on_hub(source) or hub_layout.has_card(path):
        listing = hub_layout.list_splits(source, beside)
        chosen = [(_choose(listing.splits, rows, source), rows) for rows in slices]
        return Located(tuple(hub_layout.fetch_part(source, listing, names, rows) for names, rows in chosen))
    everything, splits = _in_folder(path, source) if os.path.isdir(path) else _named(path, source, slices)
    parts = [
        Part(tuple(DataFile(Path(file), _shown(file, source)) for file in _choose(splits, rows, source)), rows)
        for rows in slices
    ]
    read = {str(file.path) for part in parts for file in part.files}
    if source.name is not None and any(kind_by_name(file) != "excel" for file in read):
        raise UserError(f"dataset.name={source.name} names a subset or a sheet, and {source.path} has none. Unset it.")
    unused = tuple(file for file in everything if file not in read and not _IMAGE.search(file))
    return Located(tuple(parts), source.name, unused)


class SplitNames(NamedTuple):
    """The splits that a data set has."""

    names: list[str]  # without a `train` that only stands for files which are named after no split
    are_one_choice: bool = False  # the path is a file, or a glob within one split


def split_names(source: Source) -> SplitNames:
    """List the splits that a data set has, without reading or downloading its files."""
    if source.builder is not None:
        return SplitNames(["train"])
    if hub_layout.has_card(path := _local_path(source)) or hub_layout.is_on_hub(source):
        return SplitNames(list(hub_layout.list_splits(source).splits))
    is_folder = os.path.isdir(path)
    splits = (_in_folder(path, source) if is_folder else _named(path, source, [Slice("train")]))[1]
    files = sorted({file for own in splits.values() for file in own})
    folder = path if is_folder else os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in files])
    named = set(named_splits([os.path.relpath(file, folder) for file in files]))
    return SplitNames([name for name in splits if name in named], not is_folder and len(named - {None}) <= 1)


def _local_path(source: Source) -> Path:
    """Return the path as it was typed, or the bundled file that `builtin:NAME` stands for."""
    if not source.path.startswith(_BUILTIN):
        return Path(source.path).expanduser()
    files = {_BUILTIN + file.stem: file for file in Path(__file__).parents[1].glob("*.jsonl")}
    if source.path not in files:
        raise UserError(f"{source.path_key}={source.path} is not bundled with ftkit. {nearest(source.path, files)}")
    return files[source.path]


def _shown(file: str, source: Source) -> str:
    return source.path if source.path.startswith(_BUILTIN) else file


def _choose(splits: dict[str, list[str]], rows: Slice, source: Source) -> list[str]:
    """Return the files of the split that is asked for, or of the usual one for training or for validation."""
    if rows.split is None and len(splits) == 1:
        return next(iter(splits.values()))
    defaults = ["validation", "test", "holdout"] if source.validates else ["train"]
    for name in [rows.split] if rows.split else defaults:
        if files := splits.get(name) or splits.get(usual_name(name)):
            return files
    if rows.split is None:
        raise UserError(f"{source.path} has the splits {', '.join(splits)}. Choose one with {source.split_key}.")
    raise UserError(f"{source.split_key}: {source.path} has no split {rows.split}. {nearest(rows.split, splits)}")


def _named(path: Path, source: Source, slices: list[Slice]) -> tuple[list[str], dict[str, list[str]]]:
    """Return a file, or the matches of a glob, and the same by split. Unless they name several, they are `train`."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"{source.path_key}={source.path} is a pipe or a device. Save the data to a file first.")
    files = [str(path)] if os.path.isfile(path) else _matches(str(path))
    if not files:
        raise UserError(_not_found(path, source))
    splits = by_split(files, os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in files]))
    if len(splits) > 1 and not all(rows.split for rows in slices):
        listed = "; ".join(f"{name}: {own[0]}" for name, own in splits.items())
        raise UserError(
            f"{source.path_key}={source.path} matches the files of several splits ({listed}). Narrow it, or choose "
            f"one with {source.split_key}={next(iter(splits))}."
        )
    return files, {"train": next(iter(splits.values()))} | splits if len(splits) == 1 else splits


def _in_folder(folder: Path, source: Source) -> tuple[list[str], dict[str, list[str]]]:
    """Return all files below a folder, and its data files by split."""
    everything = _matches(os.path.join(glob.escape(str(folder)), "**"))
    if not (files := data_files(everything)):
        raise UserError(f"{source.path_key}={source.path} holds no JSON, CSV, TSV, xlsx, Parquet, Arrow or text file.")
    return [file for file in everything if not is_housekeeping(file)], by_split(files, str(folder))


def _matches(pattern: str) -> list[str]:
    paths = glob.glob(pattern, recursive=True)
    return in_natural_order(os.path.normpath(path) for path in paths if os.path.isfile(path))


def _not_found(path: Path, source: Source) -> str:
    """Return the message for a path that leads nowhere, with the nearest file's name."""
    subject = f"{source.path_key}={source.path}"
    if "://" in source.path:
        return f"{subject} is an address. Download the file first, or give a hub id such as yahma/alpaca-cleaned."
    if glob.escape(source.path) != source.path:
        return f"{subject} matches no file."
    beside = [file for file in glob.glob(os.path.join(glob.escape(str(path.parent)), "*")) if kind_by_name(file)]
    advice = nearest(str(path), beside) if beside else ""
    if not advice.startswith("Did"):
        advice = f"The current folder is {Path.cwd()}, and a hub id has the form OWNER/NAME."
    return f"{subject} does not exist. {advice}"
