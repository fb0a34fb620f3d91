"""Data sets on the hub, and folders that are laid out like them.

`datasets` says which files make a split. ftkit's own readers read them, so a file on the hub gives the same tokens as
its local copy, unless the data set's card says how to read it.
"""

import dataclasses
import io
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import HfApi

from ftkit.data.formats.detect import known_names
from ftkit.data.readers.kinds import kind_by_name
from ftkit.data.sources.card import Declared, convert, declared_by
from ftkit.data.sources.files import DataFile, HubFile, Located, Part
from ftkit.data.sources.source import Source
from ftkit.data.sources.splits import Slice, by_split, data_files
from ftkit.errors import UserError
from ftkit.runtime.hub import Repository
from ftkit.runtime.retries import with_retries

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_ADDRESS = re.compile(r"hf://datasets/[^@]+@[^/]+/(.+)")
_FOOTER_GUESS = 1 << 14  # bytes


class Listing(NamedTuple):
    """A data set's splits, each with its files: by their names in the repository, or by their paths in a folder."""

    splits: dict[str, list[str]]
    declared: Declared | None = None
    commit: str | None = None  # None for a folder


def could_be_hub_id(path: str) -> bool:
    """Return whether a path has the form OWNER/NAME. A mistyped `data/chats.jsonl` must not be sent to the hub."""
    return bool(_HUB_ID.fullmatch(path)) and not kind_by_name(path)


def is_on_hub(source: Source) -> bool:
    """Return whether the source names a hub id, and nothing on this machine."""
    return could_be_hub_id(source.path) and not os.path.exists(source.path)


def has_card(folder: Path) -> bool:
    """Return whether a folder's README.md declares subsets, reader options or class labels."""
    card = folder / "README.md"
    if not os.path.isfile(card):
        return False
    header = re.match(r"\s*---\n(.*?)\n---", card.read_text(encoding="utf-8-sig", errors="replace"), re.DOTALL)
    return bool(header and re.search(r"^configs:|\bclass_label:", header[1], re.MULTILINE))


def list_splits(source: Source, beside: Sequence[Source] = ()) -> Listing:
    """List the splits of a hub id or of a folder with a card.

    Where the hub cannot be reached, the commit is the last one at which this source was prepared together with those
    `beside` it. A later command may have seen a newer commit, and fetched only part of it.
    """
    if not is_on_hub(source):
        return _ask_datasets(source, None)
    repository, subjects = _repository(source), _prepared_subjects(source, beside)
    commit = repository.commit(lambda: next(filter(None, map(repository.read_note, subjects)), None))
    with repository.explaining(), repository.lock("listing"):
        if (noted := repository.read_note(subject := ["listing", commit, source.name])) is None:
            splits, declared, _ = with_retries(lambda: _ask_datasets(source, commit))
            repository.write_note(subject, noted := [splits, declared and dataclasses.asdict(declared)])
    return Listing(noted[0], noted[1] and Declared(**noted[1]), commit)


def note_prepared(sources: Sequence[Source], located: Sequence[Located]) -> None:
    """Record that the cache holds all that these sources need from the hub, for `list_splits` to fall back on."""
    for source, own in zip(sources, located, strict=True):
        if own.files and (file := own.files[0].on_hub):
            for subject in _prepared_subjects(source, sources):
                file.repository.write_note(subject, file.commit)


def _prepared_subjects(source: Source, beside: Sequence[Source]) -> list[list[Any]]:
    """Return the subjects of the notes that name a prepared commit: for these very splits, and for any."""
    same = (each for each in beside if (each.path, each.revision) == (source.path, source.revision))
    splits = sorted({str([each.name, each.split, each.validates, each.reads_images]) for each in (source, *same)})
    return [["prepared", source.revision or "main", *splits], ["prepared", source.revision or "main"]]


def _repository(source: Source) -> Repository:
    return Repository("dataset", source.path, source.revision, source.path_key)


def _ask_datasets(source: Source, commit: str | None) -> Listing:
    """Have `datasets` find each split's files. An error that another attempt would not mend becomes a `UserError`."""
    import datasets

    subject = f"{source.path_key}={source.path}"
    try:
        path = source.path if commit else str(Path(source.path).expanduser().resolve())
        builder = datasets.load_dataset_builder(path, source.name, revision=commit)
    except Exception as error:  # `datasets` and its HTTP client share no base class
        lasting = (ValueError, RuntimeError, datasets.exceptions.DatasetsError, datasets.data_files.EmptyDatasetError)
        if commit and not isinstance(error, lasting):
            raise
        cause = str(error).partition("Example of")[0].strip().rstrip(".")
        advice = f" {source.key('name')} chooses a subset." if isinstance(error, ValueError) else ""
        raise UserError(f"Cannot read {subject}: {cause}.{advice}") from error
    listed = builder.config.data_files or {}
    splits = {str(split): [_HUB_ADDRESS.sub(r"\1", str(file)) for file in files] for split, files in listed.items()}
    if builder.name == "imagefolder":  # it takes the images for the rows, where they outnumber the tables
        splits = {split: tables for split, files in splits.items() if (tables := data_files(files))}
        if commit and not splits:
            splits = by_split(data_files(HfApi().list_repo_files(path, repo_type="dataset", revision=commit)), ".")
    if not splits:
        raise UserError(f"{subject} holds no JSON, CSV, TSV, xlsx, Parquet, Arrow or text file.")
    return Listing(splits, declared_by(builder), commit)


def fetch_part(source: Source, listing: Listing, names: list[str], rows: Slice) -> Part:
    """Return a slice of the rows in some of the listing's files. Only the shards that hold the slice are downloaded."""
    if listing.commit is None:
        return Part(tuple(file for name in names for file in _as_declared(DataFile(Path(name), name), listing)), rows)
    repository = _repository(source)
    shards = [HubFile(repository, listing.commit, name) for name in names]
    needed, rows = rows.narrowed(len(shards), lambda index: _count_rows(shards[index], source, listing))
    repository.download(listing.commit, names[needed])
    return Part(tuple(file for shard in shards[needed] for file in _downloaded(shard, listing)), rows)


def _downloaded(shard: HubFile, listing: Listing) -> list[DataFile]:
    return _as_declared(DataFile(shard.path, f"{shard.repository.name}/{shard.name}", on_hub=shard), listing)


def _as_declared(file: DataFile, listing: Listing) -> list[DataFile]:
    """Return the file, or the Arrow files that hold its rows as the card declares them."""
    if listing.declared is None or (converted := convert(file.path, file.name, listing.declared)) is None:
        return [file]
    return [dataclasses.replace(file, path=own, original=file.path, converted=converted) for own in converted.files]


def _count_rows(shard: HubFile, source: Source, listing: Listing) -> int:
    """Return the number of a shard's rows, once for each commit. Parquet states it; any other file is downloaded."""
    repository, subject = shard.repository, ["rows", shard.commit, shard.name, source.name, source.encoding]
    with repository.lock("rows"):
        if (count := repository.read_note(subject)) is None:
            if shard.name.endswith(".parquet") and not (listing.declared and listing.declared.options):
                count = _rows_in_footer(shard)
            else:
                repository.download(shard.commit, [shard.name])
                files = _downloaded(shard, listing)
                count = sum(file.count_rows(source.encoding, known_names(source), None) for file in files)
            repository.write_note(subject, count)
    return int(count)


def _rows_in_footer(shard: HubFile) -> int:
    """Read a Parquet file's footer, which its last eight bytes follow: the footer's length, and a magic number."""
    import pyarrow.parquet  # Arrow takes a while to import

    tail = shard.repository.read_range(shard.commit, shard.name, -_FOOTER_GUESS, _FOOTER_GUESS)
    if tail.endswith(b"PAR1") and (size := int.from_bytes(tail[-8:-4], "little") + 8) > len(tail):
        tail = shard.repository.read_range(shard.commit, shard.name, -size, size)
    try:
        return int(pyarrow.parquet.read_metadata(io.BytesIO(tail)).num_rows)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {shard.repository.name}/{shard.name} as Parquet: {error}") from error
