"""The keys that a checkpoint sets for a run that resumes it by its path."""

import contextlib
import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

from ftkit.config.decode import walk_keys
from ftkit.config.manifest import Damaged, read_manifest
from ftkit.config.schema import Config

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
    "dataset.packing",
    "dataset.share_prefixes",
    "train.micro_batch_tokens",
    "train.activation_checkpointing",
    "train.compile",
    "train.self_check",
    "optimizer.implementation",
)
# A checkpoint must not be able to name the code that runs.
_CODE = ("recipe", "dataset.transform")
_OWN_TRANSFORMS = ("ftkit.data.torchtune_rows:alpaca", "ftkit.data.torchtune_rows:cauldron")
KEYS_OF_THE_RUN = tuple(name for name, _, _ in walk_keys(Config) if not name.startswith(_OF_THE_MACHINE))


def dotted_keys(config: Config) -> dict[str, Any]:
    """As a manifest holds them: in JSON's types."""
    tree = json.loads(json.dumps(dataclasses.asdict(config)))
    return {name: functools.reduce(dict.__getitem__, name.split("."), tree) for name, _, _ in walk_keys(Config)}


def resume_defaults(checkpoints: list[Path]) -> dict[str, Any]:
    for folder in checkpoints:
        with contextlib.suppress(Damaged):  # the start of the run reports it
            saved = read_manifest(folder).config
            values = {name: saved[name] for name in KEYS_OF_THE_RUN if name in saved and name not in _CODE}
            if transform := _own_transform(saved.get("dataset.transform")):
                values["dataset.transform"] = transform
            if isinstance(mix := values.get("dataset.mix"), list):
                values["dataset.mix"] = [
                    own | {"transform": _own_transform(own.get("transform"))} if isinstance(own, dict) else own
                    for own in mix
                ]
            else:
                values.pop("dataset.mix", None)
            if (first := values.get("lora.init_from")) and not Path(str(first)).expanduser().is_dir():
                values["lora.init_from"] = str(folder)  # only its tokenizer is still needed, and this is a copy
            return values
    return {}


def _own_transform(name: Any) -> str | None:
    return name if name in _OWN_TRANSFORMS else None
