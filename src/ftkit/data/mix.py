"""Mixing data sets: each one's share of an epoch, and of the validation loss."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ftkit.config.dataset import DatasetConfig
from ftkit.data.sources.source import Source
from ftkit.data.store import Store
from ftkit.errors import UserError

MAX_REPEATS = 1000
MANY_REPEATS = 4  # more are warned of
_MIX_STREAM = 7002  # keeps this draw apart from other uses of the run's seed
_SHARED_LABEL = "val_path"  # of `dataset.val_path`, beside sets that have validation data of their own
_PROMPT_KEYS = ("system_prompt", "chat_template_kwargs")


@dataclass(frozen=True)
class ValidationSet:
    """The validation examples of one set of a mix, which have a curve of their own."""

    label: str
    weight: float  # its share of the total validation loss
    indices: range  # in `Data.validation`


def labels_of(dataset: DatasetConfig) -> list[str]:
    """Return each set's label. The default is its number, since a file's name must not reach a tracker unasked."""
    labels = [str(number) if entry.label is None else entry.label for number, entry in enumerate(dataset.mix)]
    for number, label in enumerate(labels):
        if not re.fullmatch(r"\w[\w .+-]{0,63}", label):
            raise UserError(f"dataset.mix[{number}].label={label} names a metric. Use letters, digits, _, . and -.")
        if label in (*labels[:number], _SHARED_LABEL):
            raise UserError(f"dataset.mix[{number}].label={label} is taken. Give each set a label of its own.")
    return labels


def weights_of(dataset: DatasetConfig) -> list[float] | None:
    """Return each set's weight, or None where the sets are joined as they are."""
    if any(entry.weight is not None for entry in dataset.mix):
        return [entry.weight or 1.0 for entry in dataset.mix]
    if dataset.mix_size != DatasetConfig.mix_size:
        raise UserError(f"dataset.mix_size={dataset.mix_size} needs a dataset.mix with weights. Add them, or unset it.")
    return None


def apply_weights(sets: list[np.ndarray], weights: list[float], size: str | int, seed: int) -> list[np.ndarray]:
    """Repeat or sample each set's indices, so that together they make an epoch with the weights' shares.

    A `size` of `largest` gives the shortest epoch that leaves no example out, and `smallest` the longest that repeats
    none. A set's sample, or the part of it that goes into its last pass, is drawn once from the seed.
    """
    scales = [len(indices) / weight for indices, weight in zip(sets, weights, strict=True)]
    scale = size / sum(weights) if isinstance(size, int) else max(scales) if size == "largest" else min(scales)
    chosen = []
    for number, (indices, weight) in enumerate(zip(sets, weights, strict=True)):
        if scale * weight > MAX_REPEATS * len(indices):
            raise UserError(
                f"dataset.mix[{number}].weight would repeat its {len(indices):,} examples more than {MAX_REPEATS:,} "
                "times an epoch. Lower it, or sample the larger sets down with dataset.mix_size."
            )
        if not (count := round(scale * weight)):
            raise UserError(f"dataset.mix[{number}] would get no example. Raise its weight, or dataset.mix_size.")
        passes, rest = divmod(count, len(indices))
        extra = np.random.default_rng([seed, _MIX_STREAM, number]).permutation(indices)[:rest]
        chosen.append(np.concatenate([np.tile(indices, passes), np.sort(extra)]))
    return chosen


def validation_sets(
    labels: Sequence[str], weights: Sequence[float], owners: Sequence[int | None], sizes: Sequence[int]
) -> tuple[ValidationSet, ...]:
    """Label and weigh the consecutive parts of the validation data, which have these `sizes`.

    `owners` has the number of the set that each part belongs to. None is `dataset.val_path`, which stands for all the
    sets that have no part of their own.
    """
    if not labels or list(owners) == [None]:
        return ()
    rest = sum(weight for number, weight in enumerate(weights) if number not in owners)
    named = [(_SHARED_LABEL, rest) if owner is None else (labels[owner], weights[owner]) for owner in owners]
    parts = [(*own, range(stop - size, stop)) for own, size, stop in zip(named, sizes, np.cumsum(sizes), strict=True)]
    total = sum(weight for _, weight, indices in parts if indices)
    return tuple(ValidationSet(label, weight / (total or 1), indices) for label, weight, indices in parts if indices)


def with_prompt_of_mix(validation: Source, training: Sequence[tuple[Source, Store]]) -> Source:
    """Give `dataset.val_path` the system prompt and the template's switches that all chats of the mix have."""
    shared = {
        name: own[0] for name in _PROMPT_KEYS if (own := _values(name, training)) and own.count(own[0]) == len(own)
    }
    return dataclasses.replace(validation, **shared)


def check_prompt_is_trained(validation: Source, store: Store, training: Sequence[tuple[Source, Store]]) -> None:
    """Refuse validation chats that have no system prompt, where each set of the mix has a different one."""
    prompts = _values("system_prompt", training)
    if validation.system_prompt is None and None in store.manifest.system_prompts and prompts and all(prompts):
        raise UserError(
            "The sets of dataset.mix have different system prompts, and it is not clear which one dataset.val_path "
            "should get. Give each set a val_path of its own, or set dataset.system_prompt, to '' for none."
        )


def _values(name: str, training: Sequence[tuple[Source, Store]]) -> list[Any]:
    return [getattr(source, name) for source, store in training if store.manifest.has_chats]
