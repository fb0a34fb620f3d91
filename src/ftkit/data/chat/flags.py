"""The fields by which a message says whether it is trained, in the spellings of the usual tools."""

from collections.abc import Mapping
from typing import Any

from ftkit.data.formats.values import as_flag, is_missing
from ftkit.data.rows import BadRow, excerpt

# OpenAI's and ms-swift's apply to answers only. With axolotl's and torchtune's, a prompt can be trained too.
_FOR_ANSWERS = ("weight", "loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask")
_FOR_ANY_ROLE = ("train", "training", "trainable", "do_train", "masked")
_BY_CHARACTER = ("train_detail", "training_detail")
FLAG_KEYS = frozenset((*_FOR_ANSWERS, *_FOR_ANY_ROLE, *_BY_CHARACTER))


def is_trained(fields: Mapping[str, Any], parts: list[Mapping[str, Any]], is_answer: bool, subject: str) -> bool | None:
    """Return what a message's fields, and the `parts` of its content, say about training it. None if nothing."""
    whole = _flag(fields, is_answer, subject)
    of_parts = [_flag(part, is_answer, f"a part of {subject}") for part in parts]
    if all(flag is None for flag in of_parts):
        return whole
    unmarked = is_answer if whole is None else whole
    if len(flags := {unmarked if flag is None else flag for flag in of_parts}) > 1:
        raise partly_trained(subject)
    return flags.pop()


def partly_trained(subject: str) -> BadRow:
    """Return the error for a turn of which only a part is marked to be trained."""
    return BadRow(
        f"{subject} is marked to be trained only in part, and ftkit trains a turn whole or not at all. "
        "For finer control, give rows of input_ids and labels."
    )


def _flag(fields: Mapping[str, Any], is_answer: bool, subject: str) -> bool | None:
    """Return the one value that the flags among these fields agree on, or None if there are none."""
    flags = set()
    for key in FLAG_KEYS & fields.keys():
        if is_missing(value := fields[key]) or value == []:
            continue
        if key in _BY_CHARACTER:
            raise partly_trained(f"{subject}, by its {key},")
        if (flag := as_flag(value)) is None:
            raise BadRow(f"{subject} has the {key} {excerpt(value)}. It must be 0 or 1, or false or true.")
        if is_answer or key in _FOR_ANY_ROLE:
            flags.add(flag != (key == "masked"))
    if len(flags) > 1:
        raise BadRow(f"{subject} is marked both to be trained and not to be. Remove one of its fields.")
    return flags.pop() if flags else None
