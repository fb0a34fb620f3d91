"""Checking the columns of a row that its format does not read.

Most are metadata. Some say whether to train on the row, or hold part of its question or answer, and those are never
passed over: the row is left out, or it is bad, with the key that sets the column aside.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ftkit.data import remarks
from ftkit.data.formats.values import as_flag, as_list, as_structure, is_missing
from ftkit.data.rows import BadRow, LeftOut, excerpt

WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_scale", "kto_tag")
# With other values than true and false, these names mean something else: a class, or a measured loss.
_SWITCHES = ("label", "train", "loss")
_MEDIA = ("video", "videos", "audio", "audios", "objects")
_NUMBERED = [f"{word}{gap}{mark}" for word in ("option", "choice") for gap in ("", "_") for mark in "abcde012345"]
_LETTERED = [f"{word}{letter}" for word in ("op", "answer") for letter in "abcde"]
_CHOICES: tuple[str, ...] = (
    "choices",
    "options",
    "answer_choices",
    "answer_options",
    "candidates",
    "endings",
    *"abcde",
)
_CHOICES += (*_NUMBERED, *_LETTERED)
_SOURCES = ("article", "passage", "paragraph", "story", "document", "documents", "contexts", "context", "input")
_REVISIONS = ("reflection", "corrected", "critiques")
_OF_THE_REJECTED = ("rejected_images", "rejected_tools")
_OF_TOKENS = ("token_type_ids", "position_ids", "seq_lengths")
_MASKS = ("loss_mask", "completion_mask", "assistant_masks")  # read beside `input_ids` only
CHECKED = frozenset(
    (*WEIGHTS, *_SWITCHES, *_MEDIA, *_CHOICES, *_SOURCES, *_REVISIONS, *_OF_THE_REJECTED, *_OF_TOKENS, *_MASKS)
)
_FILE_NAME = re.compile(r".{1,120}\.(pdf|docx?|pptx?|xlsx?|txt|md|html?|json|csv|xml)", re.IGNORECASE)


def holds_classes(rows: Sequence[Mapping[str, Any]], answer_column: str | None) -> bool:
    """Return whether the `label` of a file's first rows numbers classes, and does not mark answers as good or bad.

    It does if it has values beyond 0 and 1, or if the answers are the names of two classes.
    """
    if any(not is_missing(row.get("label")) and as_flag(row["label"]) is None for row in rows):
        return True
    pairs = {(str(row.get("label")), str(row.get(answer_column or ""))) for row in rows}
    return bool(answer_column) and len(rows) > 2 and len(pairs) == len(dict(pairs)) == len({a for _, a in pairs})


def check_other_columns(
    others: Mapping[str, Any], parts: Mapping[str, Any], family: str, *, prompt_is_named: bool, classes: bool
) -> None:
    """Raise `LeftOut` or `BadRow` if one of the `others` bears on what is trained. `parts` holds what is read."""
    answered = family in ("messages", "prompt_completion")
    for name, value in others.items():
        if is_missing(value) or value in ([], {}, "[]"):
            continue
        aside = f"or set dataset.ignore_columns=[{name}] to train without it."
        if name in WEIGHTS or (name in _SWITCHES and answered):
            _check_mark(name, value, classes)
        elif name in _MEDIA and family != "text":
            raise BadRow(f"the row has {name}, and ftkit trains on text and images only. Remove the row, {aside}")
        elif name in _OF_THE_REJECTED and value != parts.get(name.removeprefix("rejected_")) and family == "preference":
            raise BadRow(f"its {name} differ, and the two sides of a pair must share them. Remove the row, {aside}")
        elif name in _OF_TOKENS and family == "tokens":
            _check_tokens(name, as_list(value, name), aside)
        elif name in _MASKS and family != "tokens":
            raise BadRow(f"its {name} applies to rows of input_ids. Mark a chat's answers with a weight, {aside}")
        elif _belongs_to_prompt(name, others, parts, family) and not prompt_is_named and not _is_within(value, parts):
            raise BadRow(
                f"its column {name} looks like part of the question or the answer, and would not be trained on. "
                f"Put it in with dataset.transform, {aside}"
            )


def _check_mark(name: str, value: Any, classes: bool) -> None:
    """Leave out a row whose weight or label says not to train it, and refuse a value that is ambiguous."""
    flag, aside = as_flag(value), f"If it means something else, set dataset.ignore_columns=[{name}]."
    is_boolean = str(value).strip().lower() in ("true", "false")
    if name in (*WEIGHTS, "train") and str(value).strip().lower() == "no":
        flag = False
    if flag is False and (name in WEIGHTS or is_boolean or name == "train"):
        raise LeftOut(remarks.MARKED_UNTRAINED)
    if flag is False and name == "label" and not classes:
        raise BadRow(
            f"its label is 0, which may mark a bad answer, or be a class. Write false for a bad answer. {aside}"
        )
    if flag is None and name in WEIGHTS and (not isinstance(value, str) or re.fullmatch(r"[\d\s.,+-]+", value)):
        raise BadRow(f"its {name} is {excerpt(value)}, and a row is either trained (1) or not (0). {aside}")


def _check_tokens(name: str, values: list[Any], aside: str) -> None:
    """Refuse a row of token ids that has segments, or that packs several examples."""
    if name == "token_type_ids" and any(values):
        raise BadRow(f"it has token_type_ids other than 0, and ftkit trains every token as type 0. Remove it, {aside}")
    if name == "seq_lengths" and len(values) > 1:
        raise BadRow(f"its seq_lengths show that it packs several examples. Give each its own row, {aside}")
    if name == "position_ids" and any(
        values[at : at + 2] == [0, 1] for at in range(2, len(values)) if values[at - 1] > 1
    ):
        raise BadRow(f"its position_ids start again, so it packs several examples. Give each its own row, {aside}")


def _belongs_to_prompt(name: str, others: Mapping[str, Any], parts: Mapping[str, Any], family: str) -> bool:
    """Return whether a column looks like part of a plain question, such as its choices or its passage."""
    if "prompt" not in parts or isinstance(parts["prompt"], list | dict):  # a chat is complete as it is
        return False
    if len(name) == 1:
        return {"a", "b", "c"} <= others.keys()
    if name in _SOURCES:  # an id or a file's name is metadata
        return any(" " in text and not _FILE_NAME.fullmatch(text) for text in _texts_in(others[name]))
    return name in _CHOICES or name in _REVISIONS


def _is_within(value: Any, parts: Mapping[str, Any]) -> bool:
    """Return whether the prompt already spells the column out, as one that lists its choices does."""
    written = "\n".join(str(parts.get(part) or "") for part in ("system", "prompt", "input"))
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")) and value not in written:
        try:
            value = as_structure(value, "")
        except BadRow:
            return False
    return all(text.strip() in written for text in _texts_in(value))


def _texts_in(value: Any) -> Iterator[str]:
    """Yield every leaf of a value as text."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
    elif value is not None:
        yield str(value)
