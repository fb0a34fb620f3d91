"""The `dataset` keys as a list of data sets, each with every setting that decides its tokens."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ftkit.config.dataset import SAMPLE, ColumnsConfig, DatasetConfig, Format, MixEntry, OnError, OnOverflow, TrainOn
from ftkit.errors import UserError

_BUILDER = "torchtune:"


@dataclass(frozen=True)
class Source:
    path: str
    name: str | None
    split: str | None
    encoding: str | None
    format: Format
    columns: ColumnsConfig
    system_prompt: str | None
    chat_template_kwargs: dict[str, Any]
    max_seq_len: int
    on_overflow: OnOverflow
    on_error: OnError
    train_on: TrainOn
    split_turns: bool
    # How messages name the keys that chose it.
    path_key: str = "dataset.path"
    split_key: str = "dataset.split"
    transform: str | None = None
    builder_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    masked: bool = False  # for masked-language modelling
    model_sees: bool = False  # whether the model has a vision encoder

    @property
    def reads_images(self) -> bool:
        return self.model_sees if self.columns.images is None else bool(self.columns.images)

    @property
    def builder(self) -> str | None:
        return self.path.removeprefix(_BUILDER) if self.path.startswith(_BUILDER) else None

    def key(self, name: str) -> str:
        """The full name of one of its keys, such as `dataset.mix[0].format`."""
        return f"{self.path_key.rpartition('.')[0]}.{name}"


def training_sources(dataset: DatasetConfig, default_length: int) -> list[Source]:
    if dataset.mix and dataset.path != SAMPLE:
        raise UserError(f"dataset.path and dataset.mix are both set. Add {{path: {dataset.path}}} to the mix instead.")
    base = _base(dataset, default_length)
    sources = [_in_mix(base, entry, f"dataset.mix[{index}]") for index, entry in enumerate(dataset.mix)] or [base]
    if any(source.split_turns and source.train_on == "all" for source in sources):
        raise UserError("dataset.split_turns with dataset.train_on=all would train early turns many times. Choose one.")
    for source, entry in zip(sources, dataset.mix, strict=False):
        if entry.builder_kwargs and source.builder is None:
            raise UserError(f"{source.key('builder_kwargs')} needs {source.path_key}={_BUILDER}BUILDER. Remove it.")
    paths = [dataset.val_path or "", *(source.path for source in sources)]
    if dataset.builder_kwargs and not any(path.startswith(_BUILDER) for path in paths):
        raise UserError(f"dataset.builder_kwargs needs dataset.path={_BUILDER}BUILDER. Remove it.")
    return sources


def validation_source(dataset: DatasetConfig, default_length: int) -> Source | None:
    if dataset.val_path is None and dataset.val_split is None:
        return None
    if dataset.val_fraction is not None:
        raise UserError("dataset.val_fraction cannot go with dataset.val_path or dataset.val_split. Choose one.")
    base = dataclasses.replace(_base(dataset, default_length), split=dataset.val_split, split_key="dataset.val_split")
    if dataset.val_path is None:
        if dataset.mix:
            raise UserError("With dataset.mix, dataset.val_split needs a dataset.val_path to take the split from.")
        return base
    name = dataset.name if dataset.val_path == dataset.path else None
    return dataclasses.replace(base, path=dataset.val_path, name=name, path_key="dataset.val_path")


def _base(dataset: DatasetConfig, default_length: int) -> Source:
    return dataclasses.replace(Source(**_settings(dataset)), max_seq_len=dataset.max_seq_len or default_length)


def _in_mix(base: Source, entry: MixEntry, key: str) -> Source:
    own = {name: value for name, value in _settings(entry).items() if value not in (None, ColumnsConfig())}
    return dataclasses.replace(base, **own, path_key=f"{key}.path", split_key=f"{key}.split")


def _settings(keys: DatasetConfig | MixEntry) -> dict[str, Any]:
    return {field.name: getattr(keys, field.name) for field in dataclasses.fields(Source) if hasattr(keys, field.name)}
