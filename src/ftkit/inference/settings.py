"""The config for using an adapter: what it was trained with, under what the user types. It imports no torch."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ftkit.config.adapter_defaults import SETTINGS_FILE, TRAINED_ON_KEYS, find_adapter
from ftkit.config.compose import compose
from ftkit.config.dataset import ColumnsConfig, DatasetConfig
from ftkit.config.decode import decode
from ftkit.config.layers import escape
from ftkit.config.manifest import MANIFEST_FILE, checkpoints_in, read_manifest
from ftkit.config.presets import read_config_file
from ftkit.config.schema import Config
from ftkit.errors import UserError
from ftkit.runtime import log


@dataclass(frozen=True)
class Settings:
    folder: Path  # the adapter's own
    config: Config
    origins: Mapping[str, str]  # of the keys that were set, but for those that come from `trained_on`
    trained_on: DatasetConfig

    @property
    def written_by_ftkit(self) -> bool:
        return (self.folder / SETTINGS_FILE).is_file()

    def dataset(self, same_rows: bool = True) -> DatasetConfig:
        """The `dataset` keys over those of the training. Without `same_rows`, the format and columns are not taken."""
        own = self.config.dataset
        names = TRAINED_ON_KEYS if same_rows else ("train_on", "max_seq_len", "split_turns")
        taken = {name: getattr(self.trained_on, name) for name in names if f"dataset.{name}" not in self.origins}
        if same_rows:
            columns = dataclasses.asdict(own.columns)
            typed = {part: name for part, name in columns.items() if f"dataset.columns.{part}" in self.origins}
            taken["columns"] = dataclasses.replace(self.trained_on.columns, **typed)
        return dataclasses.replace(own, **taken, val_path=None, val_split=None, val_fraction=None)


def read_settings(
    adapter: str, overrides: Sequence[str] = (), config_file: str | None = None, config_dir: str | None = None
) -> Settings:
    folder = _adapter_folder(adapter)
    adapter_key = f"lora.init_from={escape(str(folder))}"
    composed = compose([*overrides, "resume=null", adapter_key], config_file, config_dir)
    if "model.path" not in composed.origins:
        raise UserError(f"{folder / 'adapter_config.json'} does not name its base model. Set model.path.")
    origins = {name: origin for name, origin in composed.origins.items() if name not in ("resume", "lora.init_from")}
    return Settings(folder, _shaped_like(compose([adapter_key]).config, composed.config), origins, _trained_on(folder))


def _shaped_like(adapter: Config, config: Config) -> Config:
    """What was trained is the adapter's to say. A preset or a file may hold the keys of another training."""
    towers = {name: getattr(adapter.model, name) for name in ("vision_encoder", "projector")}
    model = dataclasses.replace(config.model, **towers)
    dataset = dataclasses.replace(config.dataset, added_tokens=adapter.dataset.added_tokens)
    return dataclasses.replace(config, lora=adapter.lora, model=model, dataset=dataset)


def _adapter_folder(path: str) -> Path:
    """A run that has not finished has no `adapter/` yet, and stands for its newest checkpoint."""
    try:
        return find_adapter(path).absolute()
    except UserError:
        if not (checkpoints := list(checkpoints_in(Path(path).expanduser()).values())):
            raise
    log.warn(f"The run in {path} has not finished. Using its newest checkpoint, {checkpoints[0].name}.")
    return find_adapter(str(checkpoints[0])).absolute()


def _trained_on(folder: Path) -> DatasetConfig:
    try:
        saved = _saved_keys(folder)
        values = {name: saved[name] for name in TRAINED_ON_KEYS if name in saved}
        known = {field.name for field in dataclasses.fields(ColumnsConfig)}
        values["columns"] = {part: name for part, name in (values.get("columns") or {}).items() if part in known}
        return decode(DatasetConfig, values)
    except (OSError, ValueError, yaml.YAMLError, AttributeError, TypeError, UserError) as error:
        raise UserError(f"Cannot read what the adapter in {folder} was trained on: {error}") from error


def _saved_keys(folder: Path) -> Mapping[str, Any]:
    """An adapter that does not say may still lie in its checkpoint or its run."""
    if not (file := folder / SETTINGS_FILE).is_file():
        return {}
    if saved := yaml.safe_load(file.read_text(encoding="utf-8")).get("trained_on"):
        return saved
    if folder.name in ("adapter", "best") and (folder.parent / MANIFEST_FILE).is_file():
        keys = {name.removeprefix("dataset."): value for name, value in read_manifest(folder.parent).config.items()}
        columns = {name.removeprefix("columns."): value for name, value in keys.items() if name.startswith("columns.")}
        return keys | {"columns": columns}
    if folder.name in ("adapter", "best") and (folder.parent / "config.yaml").is_file():
        return read_config_file(str(folder.parent / "config.yaml")).get("dataset", {})
    return {}
