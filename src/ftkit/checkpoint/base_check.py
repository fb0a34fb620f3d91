"""Whether the base weights are those that an adapter was trained on."""

from collections.abc import Callable
from pathlib import Path

from ftkit.config.adapter_defaults import read_record
from ftkit.config.schema import ModelConfig
from ftkit.errors import UserError


def check_trained_base(adapter: Path, model: ModelConfig, checksum: Callable[[], str]) -> None:
    """Refuse other weights than the adapter records. `checksum` reads them, and is not called if it records none."""
    base = read_record(adapter).get("base")
    if model.allow_other_weights or not isinstance(base, dict) or not (trained_on := base.get("checksum")):
        return
    if (found := checksum()) != trained_on:
        commit = f", which is commit {base['commit']} on the hub" if base.get("commit") else ""
        raise UserError(
            f"The adapter in {adapter} was trained on other base weights than those of model.path={model.path}: their "
            f"checksum was {trained_on}, and is now {found}. Name the model that it was trained on{commit}, or set "
            "model.allow_other_weights=true."
        )
