"""The keys that a checkpoint sets for a run that resumes it, also where the adapter that it began from is gone."""

import contextlib
import dataclasses
import filecmp
import functools
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ftkit.config.adapter_defaults import adapter_defaults, find_adapter
from ftkit.config.decode import walk_keys
from ftkit.config.manifest import Damaged, Manifest, read_manifest
from ftkit.config.positions import DEFAULT_LENGTH, position_limit
from ftkit.config.schema import Config
from ftkit.config.trust import inheritable
from ftkit.errors import UserError

# These say where a run goes, how fast, and who watches it, not what it learns.
# They are neither inherited nor compared, so no checkpoint can send a run to its author's W&B project.
_OF_THE_MACHINE = (
    "output_dir",
    "resume",
    "device",
    "parallel.",
    "profiler.",
    "samples.",
    "wandb.",
    "tensorboard.",
    "model.attention",
    "dataset.allow_change",
    "dataset.packing",
    "dataset.share_prefixes",
    "train.micro_batch_tokens",
    "train.activation_checkpointing",
    "train.tile_tokens",
    "train.compile",
    "train.self_check",
    "optimizer.implementation",
)
# Defaults that have changed, each with the value that gives the earlier behaviour.
_FORMER_DEFAULTS = {
    "dataset.max_seq_len": DEFAULT_LENGTH,
    "dataset.on_overflow": "truncate",
    "dataset.split_turns": False,
    "dataset.allow_overlap": True,
}


def keys_of_the_run(kind: type[Config]) -> list[str]:
    """Return the keys that a checkpoint supplies, and that a resumed run is compared in."""
    return [name for name, _, _ in walk_keys(kind) if not name.startswith(_OF_THE_MACHINE)]


def dotted_keys(config: Config) -> dict[str, Any]:
    """Return every key and its value as a manifest holds them: in JSON's types."""
    tree = json.loads(json.dumps(dataclasses.asdict(config)))
    return {name: functools.reduce(dict.__getitem__, name.split("."), tree) for name, _, _ in walk_keys(type(config))}


def resume_defaults(checkpoints: list[Path], kind: type[Config]) -> dict[str, Any]:
    """Return the keys that the newest readable checkpoint supplies."""
    for folder in checkpoints:
        with contextlib.suppress(Damaged):  # the start of the run reports it
            saved = _in_todays_keys(read_manifest(folder))
            values = inheritable({name: saved[name] for name in keys_of_the_run(kind) if name in saved}, kind)
            values.pop("recipe", None)
            # The run needs only the tokenizer and the template from the files that these keys name, and the checkpoint
            # has copies. The files themselves could be any of this user's, and would be copied into their adapter.
            if saved.get("lora.init_from"):
                values["lora.init_from"] = str(folder)
            if (template := saved.get("dataset.chat_template")) and "dataset.chat_template" not in values:
                values["dataset.chat_template"] = _own_template(folder, str(template))
            return values
    return {}


def kept_on_resuming(checkpoints: list[Path], left_behind: Collection[str]) -> dict[str, Any]:
    """Return the values that a resumed run keeps, also under `resume=auto`, since its command now gives others.

    They are the defaults that have changed since, and the `left_behind` keys, which a preset or a torchtune config used
    to set even where the user named other data.
    """
    saved: dict[str, Any] = {}
    with contextlib.suppress(UserError):  # the start of the run reports it
        saved = resume_defaults(checkpoints, Config)
    former = {name: value for name, value in _FORMER_DEFAULTS.items() if saved.get(name) == value}
    return former | {name: saved[name] for name in left_behind if name in saved}


def _in_todays_keys(manifest: Manifest) -> dict[str, Any]:
    """Return a checkpoint's config, with the values spelled out that its release of ftkit took for granted."""
    saved = manifest.config
    if "dataset.allow_overlap" in saved:
        return saved
    # A length of null used to mean 4,096, or the model's limit if that was lower.
    model = {
        name.removeprefix("config.json's "): own for name, own in manifest.fingerprints.get("base model", {}).items()
    }
    was_capped = (position_limit(model) or DEFAULT_LENGTH + 1) > DEFAULT_LENGTH
    length = saved.get("dataset.max_seq_len") or (DEFAULT_LENGTH if was_capped else None)
    return saved | {"dataset.max_seq_len": length, "dataset.allow_overlap": True}


def _own_template(checkpoint: Path, named: str) -> str:
    """Return the path of the checkpoint's copy of its template, or the named file, which lasts longer, if equal."""
    copy = checkpoint / "adapter" / "chat_template.jinja"
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        if filecmp.cmp(Path(named).expanduser(), copy, shallow=False):
            return named
    return str(copy.absolute())


@dataclasses.dataclass(frozen=True)
class StandIn:
    """A checkpoint that takes the place of `lora.init_from`."""

    folder: Path  # it has a copy of the tokenizer
    keys: dict[str, Any]  # those that an adapter supplies, as the run had them


def stand_in_for(adapter: str | None, checkpoints: list[Path]) -> StandIn | None:
    """Return the checkpoint that stands in for a missing adapter. None if it is there, or the run began from none."""
    if not adapter:
        return None
    with contextlib.suppress(UserError):
        find_adapter(adapter)
        return None
    for folder in checkpoints:
        with contextlib.suppress(UserError):  # the start of the run reports a damaged one
            saved = read_manifest(folder).config
            if saved.get("lora.init_from"):
                supplied = adapter_defaults(str(folder))
                return StandIn(folder, {name: saved.get(name, value) for name, value in supplied.items()})
    return None
