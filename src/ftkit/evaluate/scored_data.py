"""The data that an adapter is scored on: rows that it was not trained on, whole, with the prompt that was trained."""

import dataclasses
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from ftkit.config.adapter_defaults import read_record
from ftkit.config.dataset import DatasetConfig, MixEntry
from ftkit.config.layers import FileOrigin
from ftkit.config.positions import DEFAULT_LENGTH
from ftkit.config.presets import preset_names
from ftkit.config.recipes import recipe_named
from ftkit.config.schema import Config
from ftkit.config.trained_on import SET_KEYS, place_of
from ftkit.data.checks import NothingToTrain
from ftkit.data.formats.detect import UnknownColumns
from ftkit.data.labelled import read_labelled
from ftkit.data.model_limits import read_limits
from ftkit.data.pairs import paired
from ftkit.data.prepare import Data, prepare_data
from ftkit.data.selection import Selection
from ftkit.data.sources.locate import split_names
from ftkit.data.sources.source import Source, training_sources
from ftkit.data.sources.splits import usual_name
from ftkit.data.store import Store
from ftkit.data.summary import report
from ftkit.errors import UserError
from ftkit.evaluate.settings import PROMPT_KEYS, Settings
from ftkit.runtime import log

_HELD_OUT_SPLITS = ("test", "validation", "holdout")  # in the order of preference
_NO_VALIDATION: dict[str, Any] = {"val_path": None, "val_split": None, "val_fraction": None}

Row = tuple[int, int, int]  # its file's number, its line, and its place within the line


@dataclass(frozen=True)
class _Rows:
    """Which rows of one data set are scored: those in `only`, or else all but those in `without`."""

    only: Collection[Row] | None = None
    without: Collection[Row] = ()


class NothingToScore(UserError):
    """No row of the data has an answer that can be scored."""


class ScoredData:
    """Chooses the rows and tokenises them. The examples are in `data.train`.

    With `keeps_rows` they have their rows' values. With `may_be_prompts`, rows need no answer, and `are_prompts` says
    whether they were read as prompts alone: if the adapter was trained on such, or if they have no answers. With
    `labelled` they are a classifier's, and have no targets yet.
    """

    def __init__(
        self,
        settings: Settings,
        tokenizer: Any,
        masked: bool,
        keeps_rows: bool = False,
        may_be_prompts: bool = False,
        labelled: bool = False,
    ) -> None:
        self._labelled = labelled
        self._settings, self._tokenizer, self._masked, self._keeps_rows = settings, tokenizer, masked, keeps_rows
        self.are_prompts = may_be_prompts and _was_trained_on(settings, "prompts")
        self._trained_paths: dict[int, str] = {}  # for a mix's validation data, the training set that each belongs to
        dataset, self._rows = self._choose_rows()
        try:
            self.config, self.data = self._read(dataset)
        except (UnknownColumns, NothingToScore) as error:
            if self.are_prompts or not may_be_prompts:
                raise
            self.are_prompts = True
            try:
                self.config, self.data = self._read(dataset)
            except UserError:
                raise error from None
        sets = self.data.summary.sets
        has_pairs = all(store.manifest.has_pairs and not source.split_turns for source, store in sets)
        if has_pairs and not (masked or self.are_prompts):
            self.data = self._prepare(self.config, pairs=True)
        report(self.data, "Scored")
        self.rows = sum(len(set(_rows_of(store, indices))) for store, indices in self.data.train.picks)
        wanted = (
            store.manifest.rows - len(rows.without) if rows.only is None else len(rows.only)
            for (_, store), rows in zip(sets, self._rows, strict=True)
        )
        self.rows_left_out = sum(wanted) - self.rows

    def counts(self) -> dict[str, float]:
        return {"examples": len(self.data.train), "rows": self.rows, "rows_left_out": self.rows_left_out}

    def with_answers_marked(self) -> Data:
        """Return the same rows with only their answers supervised, also where the training took the prompts too."""

        def answers_only(keys: Any) -> Any:
            train_on = "assistant" if keys.train_on == "all" else keys.train_on
            ignored = None if keys.ignore_columns is None else (*keys.ignore_columns, "train_from_message")
            return dataclasses.replace(keys, train_on=train_on, ignore_columns=ignored)

        trains_prompts = (
            source.train_on == "all" or "train_from" in "".join(store.manifest.layouts)
            for source, store in self.data.summary.sets
        )
        if self.are_prompts or not any(trains_prompts):
            return self.data
        dataset = answers_only(self.config.dataset)
        dataset = dataclasses.replace(dataset, mix=tuple(map(answers_only, dataset.mix)))
        return self._prepare(dataclasses.replace(self.config, dataset=dataset))

    def _choose_rows(self) -> tuple[DatasetConfig, list[_Rows]]:
        settings, dataset = self._settings, self._settings.config.dataset
        typed = any(map(settings.is_typed, ("dataset.path", "dataset.mix")))
        sets_validate = any(entry.val_path or entry.val_split for entry in dataset.mix)
        validates = dataset.val_path or dataset.val_split or dataset.val_fraction or sets_validate
        from_file = any(isinstance(settings.origins.get(f"dataset.{key}"), FileOrigin) for key in ("path", "mix"))
        asks_for_validation = any(settings.is_typed(f"dataset.{key}") for key in _NO_VALIDATION)
        asks_for_validation |= typed and sets_validate
        if validates and asks_for_validation:
            return self._held_out()
        if validates and not typed and not settings.is_typed("dataset.split"):
            # A preset's own validation data comes second to a test split.
            listings = (split_names(source).names for source in training_sources(dataset, DEFAULT_LENGTH))
            if from_file or not all("test" in map(_kind, names) for names in listings):
                return self._held_out()
        of_a_run = from_file and not typed and "optimizer.lr" in settings.origins
        dataset = _without_validation(dataset)
        splits = [self._choose_split(dataset, number, typed, of_a_run) for number in range(len(dataset.mix) or 1)]
        mix = tuple(dataclasses.replace(entry, split=split) for entry, split in zip(dataset.mix, splits, strict=False))
        return dataclasses.replace(dataset, split=None if mix else splits[0], mix=mix), [_Rows()] * len(splits)

    def _choose_split(self, dataset: DatasetConfig, number: int, path_is_typed: bool, of_a_run: bool) -> str | None:
        """Return a data set's split: the one that the user asks for, or else one that is not for training."""
        settings, source = self._settings, training_sources(dataset, DEFAULT_LENGTH)[number]
        key = "dataset.mix" if dataset.mix and dataset.mix[number].split else "dataset.split"
        is_trained = of_a_run or place_of(source.path) in [each.place for each in settings.trained_on.sets]
        from_file = isinstance(settings.origins.get(key), FileOrigin) and not of_a_run
        name, bracket, rows = (source.split or "").partition("[")
        is_asked = settings.is_typed(key) or (not path_is_typed and (from_file or _kind(name) in _HELD_OUT_SPLITS))
        if (is_asked and name) or (
            source.builder and {"split", "data_files"} & source.builder_kwargs.keys() and not of_a_run
        ):
            return source.split
        rows = bracket + rows if is_asked else ""
        names = split_names(source)
        if path_is_typed and names.are_one_choice:
            return rows or None
        for kind in _HELD_OUT_SPLITS:
            for name in (each for each in names.names if _kind(each) == kind):
                log.info(f"Scoring the {name} split of {source.path}.")
                return name + rows
        if is_trained or "train" in map(_kind, names.names):
            raise UserError(
                f"{source.path_key}={source.path} has no test or validation split, and a score on the training rows "
                f"says nothing about new ones. Name other data, or set {source.split_key}=train to score these."
            )
        return rows or None

    def _held_out(self) -> tuple[DatasetConfig, list[_Rows]]:
        """Find the rows that a run with this config validates on, by preparing its data as the run did."""
        settings, config = self._settings, self._as_trained()
        pairs, prompts, dataset = (
            _was_trained_on(settings, "preference"),
            _was_trained_on(settings, "prompts"),
            config.dataset,
        )
        if self._labelled:
            data = read_labelled(config, self._tokenizer)
        else:
            data = prepare_data(config, self._tokenizer, pairs=pairs, masked=self._masked, prompts=prompts)
        assert data.validation is not None
        own = _without_validation(settings.config.dataset)
        if dataset.val_fraction is None and not data.validation_sets:
            log.info(f"Scoring the validation data: {dataset.val_path or dataset.path} {dataset.val_split or ''}")
            source, trained = data.summary.sets[-1][0], data.summary.also_trained
            repeated = _rows_of(*trained.picks[0]) if trained and not data.summary.overlap_counts else []
            return dataclasses.replace(own, **_place(source), mix=()), [_Rows(without=set(repeated))]
        checksum = (paired(data) if pairs else data).train.fingerprint
        if dataset.val_fraction is not None and settings.trained_on.checksum not in (None, checksum):
            raise UserError(
                "This config and its data do not give the examples that the adapter was trained on, so it is not known "
                "which rows dataset.val_fraction held out. Use the run's own config.yaml and data, or name other data."
            )
        rows = [_Rows(only=set(_rows_of(*pick))) for pick in data.validation.picks]
        if own.mix:
            log.info("Scoring the validation data of the mix's sets.")
            return self._validation_mix(own, data), rows
        log.info(f"Scoring the rows that dataset.val_fraction={dataset.val_fraction} held out.")
        return own, rows

    def _validation_mix(self, dataset: DatasetConfig, data: Data) -> DatasetConfig:
        """Return a mix of the files that hold `data.validation`, each read with the keys of its training set."""
        assert data.validation is not None
        mix, sources = [], {id(store): source for source, store in data.summary.sets}
        for number, (owner, (store, _)) in enumerate(zip(data.summary.owners, data.validation.picks, strict=True)):
            source = sources[id(store)]
            entry = MixEntry(source.path) if owner is None else dataset.mix[owner]
            self._trained_paths[number] = entry.path
            mix.append(dataclasses.replace(entry, **_place(source), label=None))
        return dataclasses.replace(dataset, mix=tuple(mix), name=None, revision=None, split=None)

    def _as_trained(self) -> Config:
        settings, config = self._settings, self._settings.config
        if not settings.from_first_release:
            return config
        # That release held out by row, and cut at 4,096 tokens by default.
        length = config.dataset.max_seq_len or read_limits(config, self._tokenizer).default_length
        dataset = dataclasses.replace(config.dataset, allow_overlap=True, max_seq_len=length)
        return dataclasses.replace(config, dataset=dataset)

    def _read(self, dataset: DatasetConfig) -> tuple[Config, Data]:
        """Read the rows as the training's were read, or else by their own columns."""
        config = self._with_trained_keys(dataset, SET_KEYS)
        try:
            return config, self._prepare(config)
        except UnknownColumns as error:
            others = self._with_trained_keys(dataset, (*PROMPT_KEYS, "train_on", "split_turns"))
            if others == config:
                raise
            try:
                data = self._prepare(others)
            except UserError:
                raise UnknownColumns(
                    f"{error} The format and columns come from the adapter, unless you set them."
                ) from error
        log.info("These rows lack the columns that the adapter was trained on, so their own are read.")
        return others, data

    def _with_trained_keys(self, dataset: DatasetConfig, names: Collection[str]) -> Config:
        """Give each data set the keys of the training, and lift the limits that would cut its rows."""
        settings = self._settings

        def unset(entry: MixEntry, number: int = 0) -> dict[str, Any]:
            wanted = [name for name in names if getattr(entry, name) in (None, MixEntry("").columns)]
            return settings.trained_keys(wanted, self._trained_paths.get(number, entry.path))

        mix = []
        for number, entry in enumerate(dataset.mix):
            length = entry.max_seq_len if settings.is_typed("dataset.mix") else None
            entry = dataclasses.replace(entry, **unset(entry, number))
            mix.append(dataclasses.replace(entry, weight=None, max_seq_len=length, on_overflow=None))
        keys = {} if mix else unset(MixEntry(dataset.path))
        length = dataset.max_seq_len if settings.is_typed("dataset.max_seq_len") else None
        dataset = dataclasses.replace(dataset, **keys, mix=tuple(mix), max_seq_len=length, max_left_out=1.0)
        # A masked model's long texts become windows, which together hold every token. A classifier's are truncated.
        keeps_all = self._masked or self._labelled
        dataset = dataclasses.replace(dataset, on_overflow="auto" if keeps_all else "drop", mix_size="largest")
        return dataclasses.replace(settings.config, dataset=dataset)

    def _prepare(self, config: Config, pairs: bool = False) -> Data:
        try:
            how = {"masked": self._masked, "prompts": self.are_prompts, "keeps_rows": self._keeps_rows}
            data = prepare_data(config, self._tokenizer, pairs=pairs, whole_rows=True, labelled=self._labelled, **how)
        except NothingToTrain as error:
            raise NothingToScore(f"There is nothing to score in {error.detail}.") from error
        picks = []
        for (store, indices), rows in zip(data.train.picks, self._rows, strict=True):
            kept = (store.records["supervised"][indices] > 0) | self.are_prompts
            if rows.only is not None:
                kept &= np.array([row in rows.only for row in _rows_of(store, indices)], bool)
            elif rows.without:
                kept &= np.array([row not in rows.without for row in _rows_of(store, indices)], bool)
            picks.append((store, indices[kept]))
        if not len(chosen := Selection(picks)):
            raise UserError("There is nothing to score: every held-out row is too long, or has no answer.")
        rejected = Selection([(store, indices + 1) for store, indices in picks]) if pairs else None
        return dataclasses.replace(data, train=chosen, train_rejected=rejected)


def _without_validation(dataset: DatasetConfig) -> DatasetConfig:
    mix = tuple(dataclasses.replace(entry, val_path=None, val_split=None) for entry in dataset.mix)
    return dataclasses.replace(dataset, **_NO_VALIDATION, mix=mix)


def _place(source: Source) -> dict[str, Any]:
    """Return the keys that name a source's rows, with the split that validation data takes by default spelled out."""
    listed = split_names(source).names if source.validates and not source.split else ()
    split = next((name for name in ("validation", "test", "holdout") if name in listed), source.split)
    return {"path": source.path, "name": source.name, "revision": source.revision, "split": split}


def _was_trained_on(settings: Settings, kind: str) -> bool:
    """An adapter records its kind of data. An older one names only its recipe, which is run only if it is bundled."""
    record = read_record(settings.folder)
    bundled = [name for name in (settings.config.recipe, record.get("recipe")) if name in preset_names("recipe")]
    return kind in (record.get("data"), *(recipe_named(name).data for name in bundled))


def _rows_of(store: Store, indices: np.ndarray) -> list[Row]:
    return list(store.records[["file", "line", "item"]][indices].tolist())


def _kind(split: str) -> str | None:
    """What a split is for, by its name, such as `test` for `test_sft`."""
    kinds = map(usual_name, re.findall(r"[a-zA-Z]+", split))
    return next((kind for kind in kinds if kind in ("train", *_HELD_OUT_SPLITS)), None)
