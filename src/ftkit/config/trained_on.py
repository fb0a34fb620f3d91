"""What an adapter's examples were made with: the `trained_on` section of its `ftkit.yaml`.

`ftkit eval`, `generate` and `merge` take the prompt from here. It travels with the adapter, so it holds no path.
"""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ftkit.config.adapter_defaults import read_record
from ftkit.config.dataset import ColumnsConfig, DatasetConfig, Format, MixEntry, TrainOn
from ftkit.config.decode import decode
from ftkit.config.fields import Holds
from ftkit.config.manifest import MANIFEST_FILE, Manifest, checkpoints_in, read_manifest
from ftkit.config.trust import may_inherit
from ftkit.config.yaml_files import read_config_file
from ftkit.errors import UserError

ALPACA = "ftkit.data.torchtune_rows:alpaca"
# The torchtune builders that word the prompt themselves. The others pass a row's text through.
_WORDING_OF_BUILDER = {f"torchtune:{name}_dataset": ALPACA for name in ("alpaca", "alpaca_cleaned")} | {
    f"torchtune:{name}_dataset": f"torchtune:{name}_dataset" for name in ("grammar", "samsum")
}


@dataclass(frozen=True)
class TrainedSet:
    """One data set of the training, with the value that each `dataset` key had for it."""

    place: str = ""  # a hash of its path, by which `ftkit eval` knows it again
    format: Format = "auto"
    columns: ColumnsConfig = field(default_factory=ColumnsConfig)
    ignore_columns: tuple[str, ...] = ()
    train_on: TrainOn = "assistant"
    split_turns: Literal["auto"] | bool = "auto"
    system_prompt: str | None = None  # also one that was no key, but opened every chat
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    transform: str | None = None  # a bundled one; of the user's own only the name, which is never run


SET_KEYS = tuple(each.name for each in dataclasses.fields(TrainedSet) if each.name != "place")


@dataclass(frozen=True)
class TrainedOn:
    """The data sets and the dtype that an adapter was trained with."""

    sets: tuple[TrainedSet, ...] = ()  # none for another tool's adapter
    dtype: Literal["bfloat16", "float32"] | None = None
    checksum: str | None = None  # of the training examples
    has_chats: bool = True  # false where it is known that no example went through the chat template


def place_of(path: str) -> str:
    local = os.path.expanduser(path)
    name = os.path.realpath(local) if os.path.exists(local) else path
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


def sets_of(dataset: DatasetConfig) -> tuple[TrainedSet, ...]:
    """Return the training sets as the keys describe them."""
    sets = []
    for entry in dataset.mix or [MixEntry(dataset.path)]:
        own = {name: value for name in SET_KEYS if (value := getattr(entry, name)) not in (None, ColumnsConfig())}
        values = {name: getattr(dataset, name) for name in SET_KEYS} | own
        transform = values["transform"] or _WORDING_OF_BUILDER.get(entry.path)
        values["transform"] = transform if may_inherit(Holds.CODE, transform) else Path(str(transform)).name
        sets.append(TrainedSet(place_of(entry.path), **values))
    return tuple(sets)


def read_trained_on(adapter: Path) -> tuple[TrainedOn, bool]:
    """Return what the adapter was trained on, and whether ftkit 0.1 wrote it.

    That release recorded less. The checkpoint or the run in which its adapter lies may say the rest.
    """
    record = read_record(adapter)
    try:
        saved = record.get("trained_on") or {}
        if "sets" in saved:
            sets = [_known(TrainedSet, each) for each in saved["sets"]]
            return decode(TrainedOn, _known(TrainedOn, saved) | {"sets": sets}), False
        if not record:
            return TrainedOn(), False
        manifest = _manifest_beside(adapter)
        keys = _dataset_keys_beside(adapter, manifest) or saved | record["dataset"]
        dataset = decode(DatasetConfig, _known(DatasetConfig, keys))
        if manifest is None:
            return TrainedOn(sets_of(dataset)), True
        checksum = manifest.fingerprints.get("training data", {}).get("checksum")
        trained_on = decode(TrainedOn, {"dtype": manifest.plan.get("dtype"), "checksum": checksum})
        return dataclasses.replace(trained_on, sets=sets_of(dataset)), True
    except (AttributeError, KeyError, TypeError, UserError) as error:
        raise UserError(f"Cannot read what the adapter in {adapter} was trained on: {error}") from error


def _known(section: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the names that a later release has added."""
    known = {each.name: values[each.name] for each in dataclasses.fields(section) if each.name in values}
    return known | ({"columns": _known(ColumnsConfig, known["columns"] or {})} if "columns" in known else {})


def _manifest_beside(adapter: Path) -> Manifest | None:
    """Return the manifest of the checkpoint or the run that an adapter's folder lies in, if any."""
    if adapter.name not in ("adapter", "best"):
        return None
    is_checkpoint = (adapter.parent / MANIFEST_FILE).is_file()
    for folder in [adapter.parent] if is_checkpoint else checkpoints_in(adapter.parent).values():
        with contextlib.suppress(UserError):
            return read_manifest(folder)
    return None


def _dataset_keys_beside(adapter: Path, manifest: Manifest | None) -> dict[str, Any]:
    """Return the `dataset` keys from that manifest, or else from the run's `config.yaml`."""
    if manifest is not None:
        keys = {name.removeprefix("dataset."): own for name, own in manifest.config.items() if "dataset." in name}
        columns = {name.removeprefix("columns."): own for name, own in keys.items() if name.startswith("columns.")}
        return keys | {"columns": columns}
    if adapter.name in ("adapter", "best") and (adapter.parent / "config.yaml").is_file():
        return dict(read_config_file(str(adapter.parent / "config.yaml")).get("dataset", {}))
    return {}
