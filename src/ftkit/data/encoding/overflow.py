"""Examples that are longer than `dataset.max_seq_len`. Unless the user asks for it, none is cut in the middle."""

from collections.abc import Collection

import numpy as np

from ftkit.data import remarks
from ftkit.data.example import IGNORED, Example
from ftkit.data.images.placing import cut_between_images
from ftkit.data.rows import LeftOut
from ftkit.data.sources.source import Source
from ftkit.errors import UserError


def windows(document: Example, size: int, special_ids: Collection[int] = ()) -> list[Example]:
    """Split a document into consecutive examples of at most `size` tokens.

    Where the document begins or ends with one of `special_ids`, such as [CLS] and [SEP], every window does too: an
    encoder has never seen a text without them.
    """
    ids, places = document.input_ids, np.arange(len(document.input_ids))
    if len(ids) <= size:
        return [document]
    start, stop = int(ids[0] in special_ids), len(ids) - int(ids[-1] in special_ids)
    opening, body, closing = places[:start], places[start:stop], places[stop:]
    step = size - len(opening) - len(closing)
    if step < 1:
        raise UserError(f"dataset.max_seq_len={size} leaves no room between a text's special tokens. Raise it.")
    kept = (np.concatenate([opening, body[at : at + step], closing]) for at in range(0, len(body), step))
    return [Example(ids[own], document.labels[own]) for own in kept]


def cut_after_last_answer(example: Example, limit: int) -> Example | None:
    """Cut a row of tokens after its last whole run of supervised tokens within `limit`. None if there is none."""
    supervised = example.labels[: limit + 1] != IGNORED
    ends = np.flatnonzero(supervised[1:-1] & ~supervised[2:]) + 2
    return cut_between_images(example, int(ends[-1])) if len(ends) else None


def _cut_before_closing(example: Example, limit: int, special_ids: Collection[int]) -> Example:
    """Truncate a text and keep its closing token, such as [SEP], without which an encoder has never seen one."""
    kept = np.arange(min(limit, len(example.input_ids)))
    if int(example.input_ids[-1]) in special_ids:
        kept[-1] = len(example.input_ids) - 1
    return Example(example.input_ids[kept], example.labels[kept])


def is_supervised(example: Example, masked: bool) -> bool:
    """Return whether any token adds to the loss. Only a `masked` model predicts an example's first token."""
    return bool(example.labels[0 if masked else 1 :].max(initial=IGNORED) != IGNORED)


def apply_on_overflow(
    examples: list[Example], source: Source, pair: bool, special_ids: Collection[int], noted: set[str], where: str
) -> list[Example]:
    """Apply `dataset.on_overflow` to the examples of one row, and add what happened to `noted`.

    Under `auto`, the caller has already shortened those that have a whole answer within the limit. The two sides of a
    `pair` stay or go together.
    """
    limit = source.max_seq_len
    fitting = [example for example in examples if len(example.input_ids) <= limit]
    if len(fitting) == len(examples):
        return examples
    if source.on_overflow == "error":
        raise UserError(
            f"{where}: the example has {max(len(example.input_ids) for example in examples):,} tokens, and "
            f"dataset.max_seq_len is {limit:,}. Raise it, or set dataset.on_overflow to auto, drop or truncate."
        )
    if source.on_overflow == "drop":
        noted.add(remarks.DROPPED)
        return [] if pair or source.whole_rows else fitting
    if source.on_overflow == "auto":
        if pair or not fitting:
            raise LeftOut(remarks.TOO_LONG)
        noted.add(remarks.SHORTENED)
        return fitting

    noted.add(remarks.TRUNCATED)

    def truncated(example: Example) -> Example:
        if len(example.input_ids) <= limit:
            return example
        return _cut_before_closing(example, limit, special_ids) if source.masked else cut_between_images(example, limit)

    cut = list(map(truncated, examples))
    for short, whole in zip(cut, examples, strict=True):
        if is_supervised(whole, source.masked) and not is_supervised(short, source.masked):
            noted.add(remarks.ANSWER_CUT_OFF)
        if len(short.images) < len(whole.images):
            noted.add(remarks.IMAGE_CUT_OFF)
    return cut
