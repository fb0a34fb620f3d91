"""The data pipeline's entry point: from the `dataset` keys to tokenised training and validation examples."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ftkit.config.head import Head
from ftkit.config.schema import Config
from ftkit.data import mix
from ftkit.data.chat.template import DEFAULT_TEMPLATE, check_switches
from ftkit.data.checks import check_left_out, check_positions, check_trainable
from ftkit.data.encoding.encode import Encoder, NeedsProcessorTemplate
from ftkit.data.encoding.labelled import LabelledEncoder
from ftkit.data.encoding.tokenise import tokenise
from ftkit.data.held_out import hold_out, is_also_trained
from ftkit.data.images.processor import Processor
from ftkit.data.model_limits import read_limits
from ftkit.data.selection import Pick, Selection
from ftkit.data.sources.files import Located
from ftkit.data.sources.hub_layout import note_prepared
from ftkit.data.sources.locate import locate
from ftkit.data.sources.source import Source, training_sources, validation_source, validation_sources_of_mix
from ftkit.data.sources.transform import Transform
from ftkit.data.store import Store
from ftkit.errors import UserError

_NO_TEMPLATE = "The model has no chat template, so a plain one is used and saved with the adapter"
_Held = dict[int | None, Pick]  # validation examples by the number of their training set; None is for the whole run


@dataclass(frozen=True)
class Summary:
    """What `summary.report` needs beyond the examples themselves."""

    sets: tuple[tuple[Source, Store], ...]  # the training sets, then the validation data that is named
    warnings: tuple[str, ...]
    also_trained: Selection | None = None  # the validation examples that the training set has too
    overlap_counts: bool = False  # whether those are part of `Data.validation`
    available: tuple[int, ...] = ()  # each training set's examples, before a mix's weights repeat or sample them
    owners: tuple[int | None, ...] = ()  # the training set of each pick of `Data.validation`; None is the whole run
    labels: str | None = None  # a classifier's, in words


@dataclass(frozen=True)
class Data:
    """A run's tokenised examples."""

    train: Selection
    validation: Selection | None
    summary: Summary
    # With `pairs=True`, `train` and `validation` hold the chosen side, and these the other, at the same indices.
    train_rejected: Selection | None = None
    validation_rejected: Selection | None = None
    validation_sets: tuple[mix.ValidationSet, ...] = ()  # the parts of `validation`, where a mix's sets have their own
    head: Head | None = None  # the outputs that a classifier needs for this data


def prepare_data(
    config: Config,
    tokenizer: Any,
    *,
    pairs: bool = False,
    masked: bool = False,
    whole_rows: bool = False,
    prompts: bool = False,
    keeps_rows: bool = False,
    labelled: bool = False,
) -> Data:
    """Locate, tokenise, split and mix the run's data. Every rank may call it at once, and gets the same result.

    A tokenizer without a chat template is given the default one if it meets chats, so save it after this call. With
    `masked`, a row without labels of its own gets `MASK_LATER` on every token that is not special. With `whole_rows`,
    `on_overflow=drop` keeps no part of a chat that is split into several examples. With `prompts`, an example is
    its row's prompt, and the row needs no answer. Those, and with `keeps_rows` any examples, have their `row`. With
    `labelled`, the rows are a classifier's, and `labelled.with_targets` finishes them.
    """
    how = {"masked": masked, "whole_rows": whole_rows, "prompts": prompts, "keeps_rows": keeps_rows or prompts}
    dataset, limits, processor = config.dataset, read_limits(config, tokenizer), Processor(config, tokenizer)
    labels, weights = mix.labels_of(dataset), mix.weights_of(dataset)
    training = training_sources(dataset, limits.longest)
    # By the number of the mix's set that it belongs to. None is for the whole run.
    validating: dict[int | None, Source] = dict(validation_sources_of_mix(dataset, training).items())
    if (shared := validation_source(dataset, limits.longest)) is not None:
        validating[None] = shared
    options: dict[str, Any] = how | {"model_sees": processor.model_sees}
    if labelled:
        options |= {"labelled": True, "labels_may_be_empty": config.classifier.problem_type == "multi_label"}
    encoder = LabelledEncoder if labelled else Encoder
    sources = [replace(source, **options) for source in (*training, *validating.values())]
    for source in sources:
        if tokenizer is not None:
            check_switches(tokenizer, source.chat_template_kwargs)
        if pairs and source.split_turns:
            raise UserError("dataset.split_turns does not apply to preference pairs. Set it to false.")
    transforms = [Transform(own.transform, own.key("transform")) if own.transform else None for own in sources]
    located = [locate(source, sources) for source in sources]  # a wrong path is named before any long work

    sets: list[tuple[Source, Store]] = []
    for source, files, transform in zip(sources, located, transforms, strict=True):
        if is_shared := shared is not None and source is sources[-1]:
            source = mix.with_prompt_of_mix(source, sets[: len(training)])
        rules = (limits.vocabulary, dataset.added_tokens, pairs, limits.special_ids)
        try:
            store = tokenise(files, encoder(source, tokenizer, *rules, transform, processor))
        except NeedsProcessorTemplate:
            tokenizer.chat_template = processor.own_template
            return prepare_data(config, tokenizer, pairs=pairs, **how)
        check_left_out(source, store, dataset.max_left_out)
        check_trainable(source, store)
        if is_shared:
            mix.check_prompt_is_trained(source, store, sets[: len(training)])
        sets.append((source, store))
    note_prepared(sources, located)

    stores = [store for _, store in sets]
    if any(store.manifest.has_chats for store in stores) and not tokenizer.chat_template:
        tokenizer.chat_template = DEFAULT_TEMPLATE
        if any(store.manifest.has_raw_prompts for store in stores):
            # The adapter will be asked through the template, so every prompt must be trained through it.
            return prepare_data(config, tokenizer, pairs=pairs, **how)
    warnings = _unread_files(located) + check_positions(stores, limits)
    if any(store.manifest.has_chats for store in stores) and tokenizer.chat_template == DEFAULT_TEMPLATE:
        warnings += [] if dataset.chat_template or config.lora.init_from else [_NO_TEMPLATE]

    sides = 2 if pairs else 1
    picks: list[Pick] = [(store, np.arange(0, len(store.records), sides)) for store in stores]
    train, held = _hold_out(config, picks[: len(training)], dict(zip(validating, picks[len(training) :], strict=True)))
    held, also_trained = _without_overlap(config, train, held, sides)
    available = [len(indices) for _, indices in train]
    if weights is not None:
        chosen = mix.apply_weights([indices for _, indices in train], weights, dataset.mix_size, config.seed)
        train = list(zip(stores, chosen, strict=False))
        warnings += _many_repeats(training, available, chosen)
    measured = [[pick] for pick in held.values() if len(pick[1])]  # each has a mean loss of its own
    if not prompts and not all(Selection(own).column("supervised").any() for own in (train, *measured)):
        raise UserError("dataset.val_fraction leaves one side without any supervised token. Change it, or the seed.")

    data = Data(
        Selection(train),
        Selection(list(held.values())) if held else None,
        Summary(tuple(sets), tuple(warnings), also_trained, dataset.allow_overlap, tuple(available), tuple(held)),
        validation_sets=mix.validation_sets(
            labels, weights or available, list(held), [len(own) for _, own in held.values()]
        ),
    )
    if not pairs:
        return data
    rejected = _rejected(data.validation) if data.validation else None
    return replace(data, train_rejected=_rejected(data.train), validation_rejected=rejected)


def refuse_images(data: Data, why: str) -> None:
    """Refuse data with images, for a recipe or a command that would not show them to the model."""
    for _, store in data.summary.sets:
        for index in np.flatnonzero(store.records["images"])[:1]:
            raise UserError(f"{store.origin(index)} has an image, and {why}. Use recipe=lora_distributed.")


def _hold_out(config: Config, train: list[Pick], named: _Held) -> tuple[list[Pick], _Held]:
    """Apply `dataset.val_fraction` to the training sets that have no validation data among the `named`."""
    dataset = config.dataset
    if dataset.val_fraction is None:
        return train, named
    if not (numbers := [number for number in range(len(train)) if number not in named]):
        raise UserError("dataset.val_fraction has no effect: each set of the mix names its validation data. Unset it.")
    kept, held = hold_out([train[each] for each in numbers], dataset.val_fraction, config.seed, dataset.allow_overlap)
    smaller, every = dict(zip(numbers, kept, strict=True)), named | dict(zip(numbers, held, strict=True))
    in_order: _Held = {number: every[number] for number in range(len(train))}
    return [smaller.get(number, pick) for number, pick in enumerate(train)], in_order


def _without_overlap(config: Config, train: list[Pick], held: _Held, sides: int) -> tuple[_Held, Selection | None]:
    """Return the validation examples that count, and those that the training set has too."""
    if not held:
        return held, None
    kept: _Held = {}
    repeated = []
    for (owner, (store, indices)), marks in zip(
        held.items(), is_also_trained([*held.values()], train, sides), strict=True
    ):
        repeated.append((store, indices[marks]))
        kept[owner] = (store, indices if config.dataset.allow_overlap else indices[~marks])
        if len(indices) and not len(kept[owner][1]):
            of_set = f" of dataset.mix[{owner}]" if config.dataset.mix and owner is not None else ""
            raise UserError(
                f"Every row of the validation data{of_set} is also trained on, so its loss would say nothing about new "
                "data. Validate on other rows, such as with dataset.val_fraction=0.05, or set "
                "dataset.allow_overlap=true."
            )
    return kept, Selection(repeated)


def _many_repeats(training: list[Source], available: list[int], chosen: list[np.ndarray]) -> list[str]:
    """Return a warning for each set of a mix that an epoch repeats so often that the model may memorise it."""
    return [
        f"An epoch repeats {source.path} {len(indices) / count:.3g} times. To sample the larger sets down instead, set "
        "dataset.mix_size to smallest, or to the number of examples in an epoch"
        for source, count, indices in zip(training, available, chosen, strict=True)
        if len(indices) > mix.MANY_REPEATS * count
    ]


def _rejected(chosen: Selection) -> Selection:
    """Return the rejected sides of some pairs. A store holds each one right after its chosen side."""
    return Selection([(store, indices + 1) for store, indices in chosen.picks])


def _unread_files(located: list[Located]) -> list[str]:
    """Return a warning that lists the files of a folder or a glob that no source reads."""
    read = {file.name for own in located for part in own.parts for file in part.files}
    unread = list(dict.fromkeys(file for own in located for file in own.unused if file not in read))
    more = f" and {len(unread) - 5:,} more" if len(unread) > 5 else ""
    return [f"Not read, as another split or no data: {', '.join(unread[:5])}{more}"] if unread else []
