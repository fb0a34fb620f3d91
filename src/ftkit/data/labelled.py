"""A classifier's data: tokenised texts, each with the targets that its row's label gives."""

import dataclasses
import hashlib
import json
from collections import Counter
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, cast

import numpy as np

from ftkit.config.adapter_defaults import find_adapter
from ftkit.config.head import Head, read_head, read_model_head
from ftkit.config.schema import Config
from ftkit.data.example import IGNORED, Example
from ftkit.data.labels import LabelReader, Targets, Value, choose_head, folded
from ftkit.data.prepare import Data, prepare_data
from ftkit.data.rows import BadRow, excerpt
from ftkit.data.selection import Pick, Selection
from ftkit.data.store import Store
from ftkit.errors import UserError
from ftkit.runtime.hub import model_folder

_OF_CHATS = ("format", "system_prompt", "chat_template", "chat_template_kwargs", "train_on", "split_turns")
_LARGE_TARGETS = 20  # a root mean square that a head which starts at zero takes very long to reach


class _Column(NamedTuple):
    """The labels of a store's examples."""

    values: list[Value]  # the distinct ones, in the order of their first rows
    numbers: np.ndarray  # [examples]: the index of each example's value


class LabelledTexts(Selection):
    """Examples with a `target` for each of the head's outputs, and with no token labels."""

    def __init__(self, picks: list[Pick], head: Head) -> None:
        """Refuse a label that the head does not have, and name its first row."""
        super().__init__(picks)
        self.head = head
        self.targets: list[Targets] = []  # the distinct ones
        numbers = []
        for store, indices in picks:
            column = _read_column(store)
            reader = LabelReader(head, column.values)
            used, firsts, own = np.unique(column.numbers[indices], return_index=True, return_inverse=True)
            numbers.append(own + len(self.targets))
            for number, first in zip(used, firsts, strict=True):
                try:
                    self.targets.append(reader.targets(column.values[number]))
                except BadRow as fault:
                    raise UserError(f"{store.origin(indices[first])}: {fault}") from None
        self.numbers = np.concatenate(numbers)  # [examples]: the index of each one's targets

    @cached_property
    def fingerprint(self) -> str:
        """A checksum of the examples' tokens and targets."""
        labels = json.dumps(self.targets).encode() + self.numbers.astype("<i8").tobytes()
        return hashlib.sha256(self.column("digest").tobytes() + labels).hexdigest()

    def __getitem__(self, index: int) -> Example:
        """Return an example with its `target` [outputs]. The store holds its token types in the place of labels."""
        stored, targets = super().__getitem__(index), self.targets[self.numbers[index]]
        target = np.zeros(len(self.head.labels), np.float32)
        target[list(targets)] = list(targets.values())
        types = stored.labels if stored.labels.any() else None
        return dataclasses.replace(
            stored, labels=np.full_like(stored.labels, IGNORED), target=target, token_types=types
        )

    def shown(self, index: int) -> Any:
        """Return an example's label as a user knows it: a name, a list of names or a number."""
        targets = self.targets[self.numbers[index]]
        if self.head.problem_type == "regression":
            return targets[0]
        names = [self.head.labels[output] for output in sorted(targets)]
        return names if self.head.problem_type == "multi_label" else names[0]


def read_labelled(config: Config, tokenizer: Any, keeps_rows: bool = False) -> Data:
    """Tokenise a classifier's data, and settle its head from the labels of the training files."""
    for name in _OF_CHATS:
        for keys in (config.dataset, *config.dataset.mix):
            if getattr(keys, name, None) not in (None, getattr(type(config.dataset)(), name)):
                raise UserError(f"dataset.{name} does not apply to a classifier, which reads bare texts. Leave it out.")
    trained = read_head(find_adapter(config.lora.init_from)) if config.lora.init_from else None
    data = prepare_data(reading_for(trained, config), tokenizer, labelled=True, keeps_rows=keeps_rows)
    head = choose_head(
        label_values(data.train), config.classifier, trained, read_model_head(model_folder(config.model))
    )
    data = with_targets(data, head)
    train = cast(LabelledTexts, data.train)
    warnings = [*data.summary.warnings, *_doubts(train)]
    is_unnamed = trained is not None and trained.problem_type is None and not config.classifier.labels
    if is_unnamed and len(head.labels) > 1 and not all(map(str.isdecimal, head.labels)):
        warnings.append("The adapter does not name its outputs, so they are taken to be in alphabetical order")
    summary = dataclasses.replace(data.summary, warnings=tuple(warnings), labels=_describe(train))
    return dataclasses.replace(data, summary=summary)


def reading_for(head: Head | None, config: Config) -> Config:
    """Return the config under which rows are read for a trained head: an empty cell may be none of several labels."""
    if head is None or head.problem_type != "multi_label":
        return config
    return dataclasses.replace(config, classifier=dataclasses.replace(config.classifier, problem_type="multi_label"))


def with_targets(data: Data, head: Head) -> Data:
    """Give the examples of `prepare_data(..., labelled=True)` their targets, or refuse a label that `head` lacks."""
    validation = None if data.validation is None else LabelledTexts(data.validation.picks, head)
    return dataclasses.replace(data, train=LabelledTexts(data.train.picks, head), validation=validation, head=head)


def label_values(examples: Selection) -> list[Value]:
    """Return the distinct labels in the files of some examples, commonest first.

    Rows that `dataset.val_fraction` holds out count too, so that a head's outputs do not depend on the seed.
    """
    counts: Counter[Value] = Counter()
    for column in (_read_column(store) for store, _ in examples.picks):
        counts.update(dict(zip(column.values, np.bincount(column.numbers).tolist(), strict=False)))
    return [value for value, _ in counts.most_common()]


@lru_cache(maxsize=8)
def _read_column(store: Store) -> _Column:
    """Read a store's labels, which `LabelledEncoder` kept as JSON."""
    rows, numbers = store.distinct_rows()
    places: dict[Value, int] = {}
    labels = (json.loads(str(row.reference)) for row in rows)
    renumbered = [places.setdefault(tuple(each) if isinstance(each, list) else each, len(places)) for each in labels]
    return _Column(list(places), np.array(renumbered, np.int64)[numbers])


def _label_counts(examples: LabelledTexts) -> Counter[int]:
    """Return how many examples have each output's label."""
    counts = Counter(dict.fromkeys(range(len(examples.head.labels)), 0))
    for targets, rows in zip(examples.targets, np.bincount(examples.numbers).tolist(), strict=True):
        counts.update(dict.fromkeys(targets, rows))
    return counts


def _describe(examples: LabelledTexts) -> str:
    """Return the summary's line on the labels."""
    head = examples.head
    if head.problem_type == "regression":
        numbers = [targets[0] for targets in examples.targets]
        return f"a number from {min(numbers):g} to {max(numbers):g} (classifier.problem_type=regression)"
    counts = _label_counts(examples).most_common()
    most, fewest = (f"{excerpt(head.labels[output])} with {rows:,}" for output, rows in (counts[0], counts[-1]))
    how = "one" if head.problem_type == "single_label" else "any number"
    split = f", split at {head.separator!r}" if head.separator else ""
    return (
        f"{how} of {len(head.labels):,} for each text{split} (classifier.problem_type={head.problem_type}), from "
        f"{most} examples to {fewest}"
    )


def _doubts(examples: LabelledTexts) -> list[str]:
    """Return warnings about labels that can be trained on, and are probably not what was meant."""
    head = examples.head
    if head.problem_type == "regression":
        size = np.sqrt(np.mean(np.square([targets[0] for targets in examples.targets])[examples.numbers]))
        advice = "Scale them to about 1, such as with dataset.transform"
        return [f"The labels are about {size:.3g} in size, which a new head is slow to reach. {advice}"] * bool(
            size > _LARGE_TARGETS
        )
    doubts: list[str] = []
    names = {folded(name): name for name in head.labels}
    for value in (each for each in label_values(examples) if isinstance(each, str) and each not in head.labels):
        if folded(value) in names and not doubts:
            doubts.append(
                f"The label {excerpt(value)} is read as {excerpt(names[folded(value)])}. If case tells your classes "
                "apart, list them in classifier.labels"
            )
    rare = [output for output, rows in _label_counts(examples).items() if rows == 1]
    if len(rare) > max(10, len(head.labels) / 2):
        doubts.append(f"{len(rare):,} of the {len(head.labels):,} labels have one example. Check the label column")
    return doubts
