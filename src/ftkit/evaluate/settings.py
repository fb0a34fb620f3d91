"""The config for using an adapter: what it was trained with, under what the user types. It imports no torch."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftkit.config.adapter_defaults import SETTINGS_FILE, find_adapter
from ftkit.config.compose import compose
from ftkit.config.dataset import DatasetConfig
from ftkit.config.fields import Holds
from ftkit.config.interpolation import escape
from ftkit.config.layers import COMMAND_LINE, AdapterOrigin
from ftkit.config.manifest import MANIFEST_FILE, Damaged, Manifest, checkpoints_in, read_manifest
from ftkit.config.schema import Config
from ftkit.config.trained_on import TrainedOn, place_of, read_trained_on
from ftkit.config.trust import may_inherit
from ftkit.errors import UserError
from ftkit.runtime import log
from ftkit.train.tracking.lines import METRICS_FILE, Follower

# The `dataset` keys that decide what the model is asked. A wrong one gives worse answers, and no error.
PROMPT_KEYS = ("system_prompt", "chat_template_kwargs", "transform")


@dataclass(frozen=True)
class Settings:
    folder: Path  # the adapter's own
    config: Config
    origins: Mapping[str, str]  # of the keys that were set, but for those that come from `trained_on`
    trained_on: TrainedOn
    from_first_release: bool = False
    is_whole_model: bool = False  # `folder` is then a model with no adapter, such as a merged one

    @property
    def written_by_ftkit(self) -> bool:
        return not self.is_whole_model and (self.folder / SETTINGS_FILE).is_file()

    def is_typed(self, key: str) -> bool:
        """Whether the command line sets this key, or a name inside it."""
        return any(f"{name}.".startswith(f"{key}.") and at == COMMAND_LINE for name, at in self.origins.items())

    def in_trained_dtype(self) -> "Settings":
        """Return these settings with the run's dtype in the place of `auto`."""
        if self.config.model.dtype != "auto" or self.trained_on.dtype is None:
            return self
        model = dataclasses.replace(self.config.model, dtype=self.trained_on.dtype)
        return dataclasses.replace(self, config=dataclasses.replace(self.config, model=model))

    def trained_keys(self, names: Iterable[str], path: str | None = None) -> dict[str, Any]:
        """Return the training's value of each of these `dataset` keys that the user has not set.

        `path` is the data that they are for. If it was one of the training's sets, that set's values count. It refuses
        where the prompt cannot be known: the sets had different ones, or the user's own code worded it.
        """
        sets = [each for each in self.trained_on.sets if path and each.place == place_of(path)] or self.trained_on.sets
        values = {}
        for name in names:
            found = [getattr(each, name) for each in sets]
            if not found or (name != "columns" and self._is_set(name)):
                continue
            if found.count(found[0]) == len(found):
                values[name] = found[0]
            elif name in PROMPT_KEYS:
                listed = "; ".join(dict.fromkeys("null" if each is None else repr(each) for each in found))
                raise UserError(
                    f"The adapter's data sets were trained with different values of dataset.{name}: {listed}. Set the "
                    "key to the one that applies here."
                )
        if path is not None and path.startswith("torchtune:"):
            values.pop("transform", None)  # the builder words the prompt
        if not may_inherit(Holds.CODE, transform := values.get("transform")):
            key = "dataset.path" if str(transform).startswith("torchtune:") else "dataset.transform"
            raise UserError(
                f"The adapter's examples were worded by {key}={transform}, and an adapter never names code to run. "
                "Set that key again, or dataset.transform=null if these rows need none."
            )
        if "columns" in values:
            own = dataclasses.asdict(self.config.dataset.columns)
            typed = {part: name for part, name in own.items() if name or self.is_typed(f"dataset.columns.{part}")}
            values["columns"] = dataclasses.replace(values["columns"], **typed)
        return values

    def with_trained_prompt(self) -> "Settings":
        """Return these settings with the training's system prompt and template switches."""
        dataset = dataclasses.replace(
            self.config.dataset, **self.trained_keys(("system_prompt", "chat_template_kwargs"))
        )
        return dataclasses.replace(self, config=dataclasses.replace(self.config, dataset=dataset))

    def _is_set(self, name: str) -> bool:
        """A run's config.yaml lists every key, so in a file only a value that is not the default counts."""
        from_adapter = isinstance(self.origins.get(f"dataset.{name}"), AdapterOrigin)
        is_default = getattr(self.config.dataset, name) == getattr(DatasetConfig(), name)
        return self.is_typed(f"dataset.{name}") or not (from_adapter or is_default)


def read_settings(
    adapter: str,
    overrides: Sequence[str] = (),
    config_file: str | None = None,
    config_dir: str | None = None,
    takes_whole_model: bool = False,
) -> Settings:
    """Find the adapter that a path stands for, and compose its config under the user's keys."""
    whole = Path(adapter).expanduser().absolute()
    if takes_whole_model and (whole / "config.json").is_file() and not (whole / "adapter_config.json").exists():
        keys = [
            *overrides,
            "resume=null",
            "lora.init_from=null",
            f"model.path={escape(str(whole))}",
            "model.revision=null",
        ]
        composed = compose(keys, config_file, config_dir, trusts_file=False)
        own = {name: at for name, at in composed.origins.items() if name not in ("resume", "lora.init_from")}
        return Settings(whole, composed.config, own, read_trained_on(whole)[0], is_whole_model=True)
    folder = _adapter_folder(adapter)
    adapter_key = f"lora.init_from={escape(str(folder))}"
    composed = compose([*overrides, "resume=null", adapter_key], config_file, config_dir, trusts_file=False)
    if "model.path" not in composed.origins:
        raise UserError(f"{folder / 'adapter_config.json'} does not name its base model. Set model.path.")
    for note in composed.notes:
        log.info(note)
    origins = {name: origin for name, origin in composed.origins.items() if name not in ("resume", "lora.init_from")}
    config = _shaped_like(compose([adapter_key]).config, composed.config)
    return Settings(folder, config, origins, *read_trained_on(folder))


def _shaped_like(adapter: Config, config: Config) -> Config:
    """What was trained is the adapter's to say. A preset or a file may hold the keys of another training."""
    shape = {name: getattr(adapter.model, name) for name in ("vision_encoder", "projector", "text_only", "vocab_size")}
    model = dataclasses.replace(config.model, **shape)
    dataset = dataclasses.replace(config.dataset, added_tokens=adapter.dataset.added_tokens)
    return dataclasses.replace(config, lora=adapter.lora, model=model, dataset=dataset)


def _adapter_folder(path: str) -> Path:
    """Find the adapter that `path` stands for, and for a run's folder say which step that is.

    A run stands for its `best/` if it keeps one, else for its `adapter/`, and before it has finished for its newest
    checkpoint.
    """
    run = Path(path).expanduser()
    checkpoints = checkpoints_in(run)
    if (run / MANIFEST_FILE).exists() or (run / "adapter_config.json").exists():
        return find_adapter(path).absolute()
    newest = next(_manifests(checkpoints.values()), None)
    if (run / "best").is_dir() and (newest is None or newest.progress.best_step is not None):
        step = newest.progress.best_step if newest else _best_step(run)
        log.info(
            f"Using {run / 'best'}{f', from step {step}' if step else ''}, which did best in the run's validations. "
            f"For the last step, name {run / 'adapter'}."
        )
        return find_adapter(str(run / "best")).absolute()
    if (run / "adapter").is_dir() or not checkpoints:
        if newest is not None and newest.progress.step >= newest.plan.get("steps", 0):
            log.info(f"Using {run / 'adapter'}, from step {newest.progress.step}.")
        return find_adapter(path).absolute()
    step, folder = next(iter(checkpoints.items()))
    log.info(f"The run in {path} has not finished. Using its newest checkpoint, from step {step}.")
    return find_adapter(str(folder)).absolute()


def _manifests(checkpoints: Iterable[Path]) -> Iterator[Manifest]:
    for folder in checkpoints:
        with contextlib.suppress(Damaged):
            yield read_manifest(folder)


def _best_step(run: Path) -> int | None:
    """Find the step of `best/` in the metrics, for a run whose checkpoints have been deleted."""
    with contextlib.closing(Follower(run / METRICS_FILE)) as metrics:
        lines = [line for line in metrics.new_lines() if "eval_loss" in line and line["step"]]
    if lines and "best_step" in lines[-1]:
        return int(lines[-1]["best_step"])
    return min((line["eval_loss"], line["step"]) for line in lines)[1] if lines else None
