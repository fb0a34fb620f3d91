"""Exact match: whether greedy decoding gives an example's last answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ftkit.data.example import IGNORED, Example
from ftkit.data.images.image import Image
from ftkit.inference.decoding import Request
from ftkit.inference.turns import Stop

# The same text may be spelled in more tokens than the tokenizer would choose.
_SLACK = 8


@dataclass(frozen=True)
class Question:
    """With a `stop`, texts are compared, without the spaces around them. Without, the rows are ids, and so are ids."""

    index: int  # of the example
    prompt: list[int]
    reference: list[int]
    stop: Stop | None
    images: Sequence[Image] = ()  # those in the prompt

    def shown(self, answer: Sequence[int]) -> Any:
        return list(answer) if self.stop is None else self.stop.before(answer).strip()

    def is_right(self, answer: Sequence[int]) -> bool:
        return bool(self.shown(answer) == self.shown(self.reference))

    def request(self, most: int | None, positions: int | None, whole: bool) -> Request:
        """Unless the `whole` answer is wanted, it is given up as soon as it is wrong."""
        stop, expected = self.stop, self.shown(self.reference)
        ends = stop is not None and stop.before(self.reference) != stop.decode(self.reference)
        # A reference that was cut off says nothing about what comes after it.
        limit = (most or 2 * len(self.reference) + _SLACK) if ends else min(len(self.reference), most or 2**31)
        if positions is not None:
            limit = min(limit, positions + 1 - len(self.prompt))

        def done(answer: list[int]) -> bool:
            if stop is None:
                return not whole and answer[-1] != expected[len(answer) - 1]
            return stop.reached(answer) or (not whole and not _may_become(self.shown(answer), expected, stop.text))

        return Request(self.prompt, limit, done, self.images)

    def record(self, answer: Sequence[int], origin: str) -> dict[str, Any]:
        prompt = self.prompt if self.stop is None else self.stop.decode(self.prompt)
        return {"row": origin, "prompt": prompt, "expected": self.shown(self.reference), "answer": self.shown(answer)}


def _may_become(text: str, expected: str, closing: str) -> bool:
    text = text.rstrip("\ufffd").rstrip()  # the first bytes of a character
    return expected.startswith(text) or (
        text.startswith(expected) and closing.startswith(text[len(expected) :].lstrip())
    )


def question_of(example: Example, index: int, stop: Stop | None) -> Question | None:
    """The last run of supervised tokens is the answer, and all before it the prompt."""
    supervised = example.labels != IGNORED
    if not supervised.any():
        return None
    end = int(np.flatnonzero(supervised)[-1]) + 1
    if supervised[:end].all():
        return None
    start = int(np.flatnonzero(~supervised[:end])[-1]) + 1
    images = [image for image in example.images if image.stop <= start]
    return Question(index, example.input_ids[:start].tolist(), example.labels[start:end].tolist(), stop, images)
