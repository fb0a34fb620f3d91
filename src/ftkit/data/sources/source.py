"""Resolving the `dataset` keys into a list of sources, each with every setting that decides its tokens."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ftkit.config.dataset import SAMPLE, ColumnsConfig, DatasetConfig, Format, MixEntry, OnError, OnOverflow, TrainOn
from ftkit.config.positions import DEFAULT_LENGTH
from ftkit.data.rows import plain_name
from ftkit.errors import UserError

_BUILDER = "torchtune:"


@dataclass(frozen=True)
class Source:
    """One data set to read, for training or for validation. Its fields are the `dataset` keys of the same names."""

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
    split_turns: bool | None  # None splits a chat only where its template makes that necessary
    # How messages name the keys that chose it.
    path_key: str = "dataset.path"
    split_key: str = "dataset.split"
    revision: str | None = None
    transform: str | None = None
    builder_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    ignore_columns: tuple[str, ...] = ()
    window: int = DEFAULT_LENGTH  # the tokens in each piece of a long text
    whole_rows: bool = False  # a row's examples stay or go together, as for scoring
    masked: bool = False  # for masked-language modelling
    prompts: bool = False  # examples are prompts, which need no answer
    labelled: bool = False  # examples are a classifier's texts
    labels_may_be_empty: bool = False  # as where a text has any number of them
    keeps_rows: bool = False  # examples have their rows' values
    model_sees: bool = False  # whether the model has a vision encoder

    @property
    def reads_images(self) -> bool:
        """Whether a column of images is read."""
        return self.model_sees if self.columns.images is None else bool(self.columns.images)

    @property
    def validates(self) -> bool:
        """Whether it is validation data."""
        return self.split_key.endswith(".val_split")

    @property
    def builder(self) -> str | None:
        """The name of torchtune's builder, for a path such as `torchtune:alpaca_dataset`."""
        return self.path.removeprefix(_BUILDER) if self.path.startswith(_BUILDER) else None

    @property
    def ignored(self) -> frozenset[str]:
        return frozenset(map(plain_name, self.ignore_columns))

    def without_ignored(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the row without the columns of `dataset.ignore_columns`."""
        if not self.ignore_columns:
            return row
        return {name: value for name, value in row.items() if plain_name(str(name)) not in self.ignored}

    def key(self, name: str) -> str:
        """Return the full name of one of its keys, such as `dataset.mix[0].format`."""
        return f"{self.path_key.rpartition('.')[0]}.{name}"


def training_sources(dataset: DatasetConfig, default_length: int) -> list[Source]:
    """Return the one data set of `dataset.path`, or those of `dataset.mix`."""
    if dataset.mix and dataset.path != SAMPLE:
        raise UserError(f"dataset.path and dataset.mix are both set. Add {{path: {dataset.path}}} to the mix instead.")
    base = _base(dataset, default_length)
    sources = [_in_mix(base, entry, f"dataset.mix[{index}]") for index, entry in enumerate(dataset.mix)] or [base]
    if any(source.split_turns and source.train_on == "all" for source in sources):
        raise UserError("dataset.split_turns with dataset.train_on=all would train early turns many times. Choose one.")
    for source, entry in zip(sources, dataset.mix, strict=False):
        if entry.builder_kwargs and source.builder is None:
            raise UserError(f"{source.key('builder_kwargs')} needs {source.path_key}={_BUILDER}BUILDER. Remove it.")
    paths = [
        *(each.val_path or "" for each in dataset.mix),
        dataset.val_path or "",
        *(source.path for source in sources),
    ]
    if dataset.builder_kwargs and not any(path.startswith(_BUILDER) for path in paths):
        raise UserError(f"dataset.builder_kwargs needs dataset.path={_BUILDER}BUILDER. Remove it.")
    return sources


def validation_source(dataset: DatasetConfig, default_length: int) -> Source | None:
    """Return the validation data that the `dataset` keys name for the whole run, if any."""
    if dataset.val_fraction is not None and (dataset.val_path is not None or dataset.val_split is not None):
        raise UserError("dataset.val_fraction cannot go with dataset.val_path or dataset.val_split. Choose one.")
    if dataset.val_path is None and (dataset.val_split is None or dataset.mix):
        return None
    return _for_validation(_base(dataset, default_length), dataset.val_path, dataset.val_split)


def validation_sources_of_mix(dataset: DatasetConfig, training: list[Source]) -> dict[int, Source]:
    """Return the validation data that a mix's sets have of their own, by their numbers. It is read as they are."""
    inherited = dataset.val_split if dataset.val_path is None else None
    return {
        number: _for_validation(source, entry.val_path, entry.val_split or inherited)
        for number, (entry, source) in enumerate(zip(dataset.mix, training, strict=False))
        if entry.val_path is not None or entry.val_split or inherited
    }


def _for_validation(training: Source, path: str | None, split: str | None) -> Source:
    """Return a training source's settings with another split, and another path if one is given."""
    source = dataclasses.replace(training, split=split, split_key=training.key("val_split"))
    if path is None:
        return source
    if path != training.path:  # these two belong to the training set's repository
        source = dataclasses.replace(source, name=None, revision=None)
    return dataclasses.replace(source, path=path, path_key=training.key("val_path"))


def _base(dataset: DatasetConfig, default_length: int) -> Source:
    lengths: dict[str, Any] = {"max_seq_len": default_length, "window": min(default_length, DEFAULT_LENGTH)}
    return Source(**_settings(dataset) | ({} if dataset.max_seq_len else lengths))


def _in_mix(base: Source, entry: MixEntry, key: str) -> Source:
    """Return `base` with the keys that a mix's entry sets."""
    own = {name: value for name, value in _settings(entry).items() if value not in (None, ColumnsConfig())}
    own |= {"split_turns": None} if entry.split_turns == "auto" else {}
    return dataclasses.replace(base, **own, path_key=f"{key}.path", split_key=f"{key}.split")


def _settings(keys: DatasetConfig | MixEntry) -> dict[str, Any]:
    """Return the keys' values under the names of `Source`'s fields."""
    same = {field.name: getattr(keys, field.name) for field in dataclasses.fields(Source) if hasattr(keys, field.name)}
    return same | {"window": keys.max_seq_len, "split_turns": None if keys.split_turns == "auto" else keys.split_turns}
