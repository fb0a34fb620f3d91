"""From the `dataset` keys to tokenised examples."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ftkit.config.schema import Config
from ftkit.data import remarks
from ftkit.data.chat.template import DEFAULT_TEMPLATE, check_switches
from ftkit.data.encode import Encoder, NeedsProcessorTemplate
from ftkit.data.images.processor import Processor
from ftkit.data.locate import Located, locate
from ftkit.data.model_limits import ModelLimits, read_limits
from ftkit.data.selection import Selection, apply_weights, hold_out
from ftkit.data.sources import Source, training_sources, validation_source
from ftkit.data.store import Store
from ftkit.data.tokenise import tokenise
from ftkit.data.transform import Transform
from ftkit.errors import UserError


@dataclass(frozen=True)
class Summary:
    """What `summary.report` needs beyond the examples themselves."""

    sets: tuple[tuple[Source, Store], ...]  # the training sets, then any validation set
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Data:
    train: Selection
    validation: Selection | None
    summary: Summary
    # With `pairs=True`, `train` and `validation` hold the chosen side, and these the other, at the same indices.
    train_rejected: Selection | None = None
    validation_rejected: Selection | None = None


def recipe_options(config: Config) -> dict[str, bool]:
    """The keywords with which a bundled recipe calls `prepare_data`."""
    return {"pairs": config.recipe == "lora_dpo_distributed", "masked": config.recipe == "lora_mlm_distributed"}


def prepare_data(config: Config, tokenizer: Any, *, pairs: bool = False, masked: bool = False) -> Data:
    """Safe to call from every rank at once, and the same on all of them.

    When chats meet a tokenizer that has no template, it is given the default one, so save it after this call.
    With `masked`, a row without labels of its own gets `MASK_LATER` on every token that is not special.
    """
    dataset, limits = config.dataset, read_limits(config, tokenizer)
    training = training_sources(dataset, limits.default_length)
    separate = validation_source(dataset, limits.default_length)
    processor = Processor(config, tokenizer)
    sources = [*training, separate] if separate else training
    sources = [replace(source, masked=masked, model_sees=processor.model_sees) for source in sources]
    for source in sources:
        if tokenizer is not None:
            check_switches(tokenizer, source.chat_template_kwargs)
        if pairs and source.split_turns:
            raise UserError("dataset.split_turns does not apply to preference pairs. Set it to false.")
    transforms = [Transform(own.transform, own.key("transform")) if own.transform else None for own in sources]
    located = [locate(source) for source in sources]  # a wrong path is named before any long work
    stores = []
    for source, files, transform in zip(sources, located, transforms, strict=True):
        rules = (limits.vocabulary, dataset.added_tokens, pairs, limits.special_ids)
        try:
            stores.append(tokenise(files, Encoder(source, tokenizer, *rules, transform, processor)))
        except NeedsProcessorTemplate:
            tokenizer.chat_template = processor.own_template
            return prepare_data(config, tokenizer, pairs=pairs, masked=masked)
        _check_trainable(source, stores[-1])
    warnings = _unread_files(located) + _check_positions(stores, limits)
    if any(store.manifest.has_chats for store in stores) and not tokenizer.chat_template:
        tokenizer.chat_template = DEFAULT_TEMPLATE
        warnings.append("The model has no chat template, so a plain one is used and saved with the adapter")

    train, validation = _select(config, stores, len(training), step=2 if pairs else 1)
    summary = Summary(tuple(zip(sources, stores, strict=True)), tuple(warnings))
    if not pairs:
        return Data(train, validation, summary)
    return Data(train, validation, summary, _rejected(train), _rejected(validation) if validation else None)


def refuse_images(data: Data, why: str) -> None:
    """For a recipe or a command that would not show them to the model."""
    for _, store in data.summary.sets:
        for index in np.flatnonzero(store.records["images"])[:1]:
            raise UserError(f"{store.origin(index)} has an image, and {why}. Use recipe=lora_distributed.")


def _select(config: Config, stores: list[Store], for_training: int, step: int) -> tuple[Selection, Selection | None]:
    dataset = config.dataset
    picks = [(store, np.arange(0, len(store.records), step)) for store in stores]
    train, held = [indices for _, indices in picks[:for_training]], picks[for_training:]
    if dataset.val_fraction is not None:
        for number, store in enumerate(stores):
            train[number], indices = hold_out(store, train[number], dataset.val_fraction, config.seed)
            held.append((store, indices))
    if any(entry.weight is not None for entry in dataset.mix):
        train = apply_weights(train, [entry.weight or 1.0 for entry in dataset.mix], config.seed)
    selections = Selection(list(zip(stores, train, strict=False))), Selection(held) if held else None
    if not all(selection.column("supervised").any() for selection in selections if selection is not None):
        raise UserError("dataset.val_fraction leaves one side without any supervised token. Change it, or the seed.")
    return selections


def _rejected(chosen: Selection) -> Selection:
    return Selection([(store, indices + 1) for store, indices in chosen.picks])


def _check_trainable(source: Source, store: Store) -> None:
    if store.records["supervised"].any():
        return
    tally, limit = store.manifest.tally, f"dataset.max_seq_len={source.max_seq_len}"
    if not store.manifest.rows:
        cause = f"{source.split_key}={source.split} selects no rows" if source.split else "it is empty: it has no rows"
    elif tally.count(remarks.FILTERED) == store.manifest.rows:
        cause = f"{source.key('transform')}={source.transform} returned None for every row. It must return the row"
    elif tally.count(remarks.IMAGE_CUT_OFF):
        cause = f"the images do not fit in {limit}. Raise it, or take fewer tiles with dataset.processor_kwargs"
    elif tally.count(remarks.ANSWER_CUT_OFF):
        cause = f"every answer is cut off by {limit}. Raise it, or shorten the prompts"
    elif tally.count(remarks.DROPPED):
        cause = f"every example with an answer is longer than {limit}, and was dropped. Raise it"
    elif tally.count(remarks.SKIPPED) and not len(store.records):
        cause = f"every row is bad. The first is {tally.entries[remarks.SKIPPED][1]}"
    elif tally.count(remarks.BLANK):
        cause = "every text is blank"
    elif store.manifest.has_chats:
        cause = "no chat has an assistant message with a weight above 0. Check the roles, or set dataset.train_on=all"
    elif source.masked:
        cause = "every label is -100, or every token is a special one"
    else:
        cause = "no token is supervised: after each row's first token, every label is -100"
    raise UserError(f"There is nothing to train on in {source.path_key}={source.path}: {cause}.")


def _unread_files(located: list[Located]) -> list[str]:
    read = {file.name for own in located for part in own.parts for file in part.files}
    unread = list(dict.fromkeys(file for own in located for file in own.unused if file not in read))
    more = f" and {len(unread) - 5:,} more" if len(unread) > 5 else ""
    return [f"Not read, as another split or no data: {', '.join(unread[:5])}{more}"] if unread else []


def _check_positions(stores: list[Store], limits: ModelLimits) -> list[str]:
    store = max(stores, key=lambda store: store.records["length"].max())
    index = int(store.records["length"].argmax())
    if limits.positions is None or (length := int(store.records["length"][index])) <= limits.positions:
        return []
    fault = f"{store.origin(index)} has {length:,} tokens, and the model was made for {limits.positions:,}"
    if limits.learned_positions:
        raise UserError(f"{fault}. Set dataset.max_seq_len to that or less.")
    return [f"{fault}. Consider a lower dataset.max_seq_len"]
