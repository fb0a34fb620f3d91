"""From the values in a label column to a classifier's outputs, and from each value to its targets."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from ftkit.config.head import Head, ProblemType
from ftkit.config.objectives import ClassifierConfig
from ftkit.data.rows import BadRow, excerpt
from ftkit.errors import UserError, nearest

Value = str | tuple[str, ...]  # a cell as its row gave it: a text or a number, or a list of those
Targets = dict[int, float]  # by output; any other output's target is 0

MOST_LABELS = 100_000
_SEPARATORS = (";", "|", ",")
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9]\d*))(\.0+)?")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WITH_A_COMMA = re.compile(r"-?\d+(,\d+)?")
_MISSING = ("na", "n/a", "#n/a", "<na>", "nan", "null")  # as R, Excel, pandas and databases write an empty cell
_MANY_NUMBERS = 100  # different whole numbers, past which they are not taken for classes unasked


def choose_head(values: Collection[Value], config: ClassifierConfig, trained: Head | None, base: Head | None) -> Head:
    """Settle the kind of problem and the labels, from the training data's distinct `values`, commonest first.

    `trained` is the head of the adapter that the run continues, whose outputs cannot change. `base` is the one in the
    model's own files, which is kept where it has all of the data's labels.
    """
    if trained is not None and trained.problem_type is not None:
        return _continued(trained, config, values)
    if config.problem_type == "auto" and not (config.label_separator or config.labels):
        _refuse_doubtful_numbers(values)
    separator = config.label_separator or _separator_of(values, config.problem_type)
    kind = _problem_type(values, separator) if config.problem_type == "auto" else config.problem_type
    if config.label_separator and kind != "multi_label":
        raise UserError(f"classifier.label_separator applies to several labels, not to {kind}. Leave it out.")
    if kind == "regression":
        labels = config.labels or ("value",)
        if len(labels) > 1:
            raise UserError("classifier.labels names several outputs, and a number has one. Leave it out.")
    else:
        labels = config.labels or tuple(_labels_in(values, separator, trained, base))
        _check_labels(labels, kind, is_asked=config.problem_type != "auto" or bool(config.labels))
    if trained is not None and len(trained.labels) != len(labels):
        raise UserError(
            f"The adapter's head has {len(trained.labels):,} outputs, and the data has {len(labels):,}. List the name "
            "of each output, in order, in classifier.labels."
        )
    return Head(kind, tuple(labels), separator)


def _continued(trained: Head, config: ClassifierConfig, values: Collection[Value]) -> Head:
    """Return an adapter's own head, or refuse keys that contradict it."""
    if trained.problem_type == "reward":
        raise UserError("The adapter is a reward model's. Use recipe=lora_reward_distributed.")
    for key, ours in (("problem_type", config.problem_type), ("labels", config.labels)):
        if ours not in ("auto", None, (), getattr(trained, key)):
            raise UserError(
                f"classifier.{key} differs from the adapter's, which is {excerpt(getattr(trained, key))}. Leave it "
                "out. For a new head, merge the adapter and train on the merged model."
            )
    separator = config.label_separator or trained.separator
    if trained.problem_type == "multi_label" and separator is None:  # these rows may be written otherwise
        separator = _separator_of(set(values) - set(trained.labels), "multi_label")
    return Head(trained.problem_type, trained.labels, separator)


def _refuse_doubtful_numbers(values: Collection[Value]) -> None:
    """Refuse a column of numbers in which some cells would become classes of their own, and are hardly meant so."""
    others = [value for value in values if not (isinstance(value, str) and _NUMBER.fullmatch(value))]
    if not others or not all(isinstance(value, str) for value in others):
        return
    if all(_WITH_A_COMMA.fullmatch(str(value)) for value in others):
        raise UserError(
            f"The label {excerpt(others[0])} may be one number or two labels. Write numbers with a decimal point and "
            "no comma, or set classifier.problem_type=multi_label."
        )
    if len(others) < len(values) and all(str(value).casefold() in _MISSING for value in others):
        raise UserError(
            f"The labels are numbers, apart from {excerpt(others[0])}, which looks like a missing one. Remove its "
            "rows, or set classifier.problem_type=single_label if it is a class."
        )


def _separator_of(values: Collection[Value], wanted: str) -> str | None:
    """Return the character between several labels in a cell, if cells have one.

    One name may hold it too, as `loan, small` or `shop|shoes` does. So unasked, it counts only if most of what it
    separates also stands alone, or if most such cells have a part that comes first in one cell and later in another.
    """
    texts = {value for value in values if isinstance(value, str)}
    for separator in _SEPARATORS if wanted in ("auto", "multi_label") else ():
        cells = [_split(text, separator) for text in texts if separator in text]
        parts = {part for cell in cells for part in cell}
        firsts = texts | {part for cell in cells for part in cell[:1]}
        moving = firsts & {part for cell in cells for part in cell[1:]}
        are_lists = 2 * len(parts & texts) > len(parts) or 2 * sum(not moving.isdisjoint(each) for each in cells) > len(
            cells
        )
        if parts and (wanted == "multi_label" or are_lists):
            return separator
    return None


def _problem_type(values: Collection[Value], separator: str | None) -> ProblemType:
    """Return the kind of problem that the values look like. Whole numbers are classes, also as pandas' 2.0."""
    if separator or any(isinstance(value, tuple) for value in values):
        return "multi_label"
    numbers = [str(value) for value in values if _NUMBER.fullmatch(str(value))]
    has_fractions = not all(float(number).is_integer() for number in numbers)
    return "regression" if has_fractions and 2 * len(numbers) > len(values) else "single_label"


def _labels_in(values: Collection[Value], separator: str | None, trained: Head | None, base: Head | None) -> list[str]:
    """Return the labels that the values name, in the order of the head's outputs, each as it is first spelled."""
    if outputs := _flag_count(values):
        found = {str(index) for index in range(outputs)}
    else:
        spellings: dict[str, str] = {}
        names = (name for value in values for name in _names_in(value, separator))
        found = {spellings.setdefault(folded(name), name) for name in names}
    for known in (each for each in (trained or base,) if each is not None and len(each.labels) > 1):
        numbers = [str(index) for index in range(len(known.labels))]
        if known.problem_type is not None and set(map(folded, found)) <= set(map(folded, known.labels)):
            return list(known.labels)
        if found <= set(numbers) and (known is trained or found == set(numbers)):
            return numbers if known.problem_type is None else list(known.labels)
    return sorted(found, key=int) if all(map(_WHOLE_NUMBER.fullmatch, found)) else sorted(found)


def _check_labels(labels: Sequence[str], kind: ProblemType, is_asked: bool) -> None:
    """Refuse labels that no head should be built for. `is_asked` is whether the user's keys settle their kind."""
    if len(set(labels)) < len(labels):
        raise UserError("classifier.labels names a label twice. Remove one.")
    if len(labels) < 2 and (kind == "single_label" or not labels):
        found = f"only the label {excerpt(labels[0])}" if labels else "no label"
        raise UserError(f"The training data has {found}, so there is nothing to tell apart. Check its label column.")
    if len(labels) > MOST_LABELS:
        raise UserError(f"The data has {len(labels):,} labels, and the limit is {MOST_LABELS:,}. Check its column.")
    if not is_asked and kind == "single_label" and all(map(_WHOLE_NUMBER.fullmatch, labels)):
        span = int(labels[-1]) - int(labels[0]) + 1
        if len(labels) > _MANY_NUMBERS and span > 2 * len(labels):
            raise UserError(
                f"The labels are {len(labels):,} whole numbers from {labels[0]} to {labels[-1]}, which may be classes "
                "or quantities. Set classifier.problem_type to single_label or regression."
            )


def folded(name: str) -> str:
    """Return what the spellings of one label have in common, whatever their case and the width of their spaces."""
    return " ".join(name.casefold().split())


def _split(text: str, separator: str | None) -> list[str]:
    """Return the parts of a cell that are not blank, without the spaces around them."""
    return [name for part in (text.split(separator) if separator else [text]) if (name := part.strip())]


def _names_in(value: Value, separator: str | None) -> Iterable[str]:
    """Yield a cell's labels. A whole number is one label however it is written, as pandas turns 1 into 1.0."""
    for name in _split(value, separator) if isinstance(value, str) else value:
        yield number[1] if (number := _WHOLE_NUMBER.fullmatch(name)) else name


def _flag_count(values: Collection[Value]) -> int:
    """Return the length of the values if all are lists of 0 and 1 with a place for each label, and else 0."""
    are_flags = all(isinstance(value, tuple) and set(_names_in(value, None)) <= {"0", "1"} for value in values)
    lengths = set(map(len, values))
    return max(lengths) if are_flags and len(lengths) == 1 and max(lengths) > 1 else 0


class LabelReader:
    """Converts a label column, whose distinct values are `values`, to the targets of one head."""

    def __init__(self, head: Head, values: Collection[Value]) -> None:
        self._head, self._flags = head, _flag_count(values)
        self._outputs = {name: index for index, name in enumerate(head.labels)}
        counts = Counter(map(folded, head.labels))  # `classifier.labels` may keep two spellings apart
        self._spellings = {folded(name): name for name in head.labels if counts[folded(name)] == 1}
        if not any(map(_WHOLE_NUMBER.fullmatch, head.labels)):  # then a number can only be an output's index
            self._outputs |= {str(index): index for index in range(len(head.labels))}

    def targets(self, value: Value) -> Targets:
        """Return a value's targets, or raise `BadRow` for one that the head cannot predict."""
        head = self._head
        if head.problem_type == "regression":
            if not (isinstance(value, str) and _NUMBER.fullmatch(value) and math.fabs(float(value)) < 1e18):
                raise BadRow(f"the label {excerpt(value)} is no finite number, and the model predicts one.")
            return {0: float(value)}
        if head.problem_type == "multi_label" and self._flags:
            if self._flags != len(head.labels):
                raise BadRow(f"the row marks {self._flags:,} labels, and the model has {len(head.labels):,}.")
            return {index: 1.0 for index, flag in enumerate(_names_in(value, None)) if flag == "1"}
        names = [value] if value in self._outputs else list(_names_in(value, head.separator))
        names = [self._spellings.get(folded(str(name)), name) for name in names]
        if head.problem_type == "single_label" and len(names) != 1:
            raise BadRow(f"the row has the labels {excerpt(names)}, and the model predicts exactly one.")
        for name in (str(name) for name in names if name not in self._outputs):
            advice = nearest(name, head.labels)
            advice = f" {advice}" if advice.startswith("Did") else ""
            raise BadRow(
                f"the label {excerpt(name)} is not among the {len(head.labels):,} that the model is trained on.{advice}"
            )
        return {self._outputs[str(name)]: 1.0 for name in names}
