"""Files whose data set card declares class labels or reader options, such as a separator or the names of columns.

Only `datasets` knows what each option means, so it reads such a file into Arrow, which keeps the labels' names.
"""

import dataclasses
import glob
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftkit.data.cache import digest, file_digest, file_digests, open_entry
from ftkit.data.formats.values import class_names
from ftkit.errors import UserError

_LOADERS = ("csv", "json", "text", "parquet", "arrow")  # others read folders of media, or unpickle
_NOT_OPTIONS = ("name", "version", "data_dir", "data_files", "description", "features")


@dataclass(frozen=True)
class Declared:
    """What a card says about reading its files, in JSON's types."""

    loader: str
    options: dict[str, Any]
    features: dict[str, Any] | None


@dataclass(frozen=True, eq=False)
class Converted:
    """The Arrow files that hold a file's rows. The cache keeps them for as long as this object lives."""

    files: list[Path]


def declared_by(builder: Any) -> Declared | None:
    """Return what a `datasets.DatasetBuilder`'s card declares, or None where ftkit's readers give the same rows."""
    if builder.name not in _LOADERS:
        return None
    defaults = type(builder.config)()
    names = [field.name for field in dataclasses.fields(defaults) if field.name not in _NOT_OPTIONS]
    options = {name: own for name in names if (own := getattr(builder.config, name)) != getattr(defaults, name)}
    features = builder.info.features.to_dict() if builder.info.features else None
    return Declared(builder.name, options, features) if options or class_names(features or {}) else None


def convert(file: Path, name: str, declared: Declared) -> Converted | None:
    """Read a file as its card says, once. None for a Parquet file that names its own labels and needs no copy."""
    if declared.loader == "parquet" and not declared.options:
        from ftkit.data.readers.columnar import stored_class_names  # Arrow takes a while to import

        if stored_class_names(file) == class_names(declared.features or {}):
            return None
    key = digest([file_digests([file]), dataclasses.asdict(declared), file_digest(Path(__file__))])
    return open_entry(
        key,
        lambda folder: _write(file, name, declared, folder),
        lambda folder: Converted(sorted(folder.glob("*.arrow"))),
    )


def _write(file: Path, name: str, declared: Declared, folder: Path) -> None:
    """Have `datasets` read the file, and move the Arrow files that it makes into the folder."""
    import datasets

    # Text reaches the model as typed, so a cell that reads `NA` is no missing value.
    as_typed = {"keep_default_na": False, "na_values": [""]} if declared.loader == "csv" else {}
    features = datasets.Features.from_dict(declared.features) if declared.features else None
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        try:
            rows = datasets.load_dataset(
                declared.loader,
                data_files=glob.escape(str(file)),
                split="train",
                features=features,
                cache_dir=scratch,
                keep_in_memory=False,
                **as_typed | declared.options,
            )
        except Exception as error:  # `datasets` passes on the errors of pandas and Arrow
            cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
            raise UserError(f"Cannot read {name} as its data set's README.md declares it: {cause}.") from error
        for number, shard in enumerate(rows.cache_files):
            shutil.move(shard["filename"], folder / f"{number:05}.arrow")
