"""From a file, folder, glob or hub id to the files that hold a split."""

import glob
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ftkit.data import hub_layout
from ftkit.data.readers.kinds import kind_by_name
from ftkit.data.sources import Source
from ftkit.data.splits import Slice, parse_split, split_named_in, usual_name
from ftkit.data.torchtune_builders import written_rows
from ftkit.errors import UserError, nearest

_BUILTIN = "builtin:"
_IMAGE = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|avif)$", re.IGNORECASE)
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(state|dataset_infos?|dataset_dict)\.json|~\$.*", re.IGNORECASE)


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str  # as messages show it


@dataclass(frozen=True)
class Part:
    """A run of rows: some files, one after the other, and a slice of them."""

    files: tuple[DataFile, ...]
    rows: Slice


@dataclass(frozen=True)
class Located:
    parts: tuple[Part, ...]
    sheet: str | None
    unused: tuple[str, ...]  # files beside them that are not read


def locate(source: Source) -> Located:
    if not source.path.strip():  # an unset shell variable; as a path it would be the current folder
        raise UserError(f"{source.path_key} is empty. Name a file, a folder, a glob or a hub id.")
    if source.builder is not None:
        return Located((Part((DataFile(written_rows(source), source.path),), Slice(None)),), None, ())
    slices = parse_split(source.split, source.split_key)
    path = _bundled(source) if source.path.startswith(_BUILTIN) else Path(source.path).expanduser()
    on_hub = not os.path.exists(path) and hub_layout.could_be_hub_id(source.path)
    if on_hub or hub_layout.declares_subsets(path):
        available = hub_layout.list_splits(source, on_hub)
        chosen = [[hub_layout.fetch(file) for file in _choose(available, rows, source)] for rows in slices]
        parts = [Part(tuple(DataFile(*file) for file in own), rows) for own, rows in zip(chosen, slices, strict=True)]
        return Located(tuple(parts), None, ())
    everything, splits = _in_folder(path, source) if os.path.isdir(path) else _named(path, source, slices)
    parts = [
        Part(tuple(DataFile(Path(file), _shown(file, source)) for file in _choose(splits, rows, source)), rows)
        for rows in slices
    ]
    read = {str(file.path) for part in parts for file in part.files}
    if source.name is not None and any(kind_by_name(file) != "excel" for file in read):
        raise UserError(f"dataset.name={source.name} names a subset or a sheet, and {source.path} has none. Unset it.")
    return Located(
        tuple(parts), source.name, tuple(file for file in everything if file not in read and not _IMAGE.search(file))
    )


def _bundled(source: Source) -> Path:
    files = {_BUILTIN + file.stem: file for file in Path(__file__).parent.glob("*.jsonl")}
    if source.path not in files:
        raise UserError(f"{source.path_key}={source.path} is not bundled with ftkit. {nearest(source.path, files)}")
    return files[source.path]


def _shown(file: str, source: Source) -> str:
    return source.path if source.path.startswith(_BUILTIN) else file


def _choose(splits: dict[str, list[str]], rows: Slice, source: Source) -> list[str]:
    if rows.split is None and len(splits) == 1:
        return next(iter(splits.values()))
    validating = source.split_key == "dataset.val_split"
    for name in [rows.split] if rows.split else ["validation", "test"] if validating else ["train"]:
        if files := splits.get(name) or splits.get(usual_name(name)):
            return files
    if rows.split is None:
        raise UserError(f"{source.path} has the splits {', '.join(splits)}. Choose one with {source.split_key}.")
    raise UserError(f"{source.split_key}: {source.path} has no split {rows.split}. {nearest(rows.split, splits)}")


def _named(path: Path, source: Source, slices: list[Slice]) -> tuple[list[str], dict[str, list[str]]]:
    """Files that the user named are `train`, and also answer to the split in their own names."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"{source.path_key}={source.path} is a pipe or a device. Save the data to a file first.")
    files = [str(path)] if os.path.isfile(path) else _in_order(glob.glob(str(path), recursive=True))
    if not files:
        raise UserError(_not_found(path, source))
    splits = {"train": files}
    for name in {usual_name(rows.split) for rows in slices if rows.split} - {"train"}:
        if own := [file for file in files if split_named_in(Path(file).name) == name]:
            splits[name] = own
    return files, splits


def _in_folder(folder: Path, source: Source) -> tuple[list[str], dict[str, list[str]]]:
    everything = [
        file
        for file in _in_order(glob.glob(os.path.join(glob.escape(str(folder)), "**"), recursive=True))
        if not _NOT_DATA.fullmatch(Path(file).name) and "__MACOSX" not in file
    ]
    readable = [file for file in everything if kind_by_name(file)]
    # Beside tables, a text file is somebody's notes.
    files = [file for file in readable if kind_by_name(file) != "text"] or readable
    if not files:
        raise UserError(f"{source.path_key}={source.path} holds no JSON, CSV, TSV, xlsx, Parquet, Arrow or text file.")
    splits: dict[str, list[str]] = {}
    for file in files:
        splits.setdefault(split_named_in(os.path.relpath(file, folder)) or "", []).append(file)
    unnamed = splits.pop("", [])
    if unnamed:
        splits["train"] = _in_order(splits.get("train", []) + unnamed)
    return everything, splits


def _in_order(paths: list[str]) -> list[str]:
    """Files only, with part2 before part10."""
    files = (os.path.normpath(path) for path in paths if os.path.isfile(path))
    return sorted(files, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), path), path))


def _not_found(path: Path, source: Source) -> str:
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
