"""Questions: each answer of an example, with all that comes before it as its prompt."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ftkit.data.example import IGNORED, Example, Examples
from ftkit.data.images.image import Image
from ftkit.data.row_values import RowValues
from ftkit.generation.requests import Request
from ftkit.generation.stopping import Stop

OPEN_ANSWER = 512  # the default limit where an answer may be right and yet much longer than its reference
_SLACK = 8  # the same text may be spelled in more tokens than the tokenizer would choose


@dataclass(frozen=True)
class Question:
    """One prompt and its reference. With a `stop` they are compared as texts. Without, the rows are ids."""

    index: int  # of the example
    prompt: list[int]
    reference: list[int] | None  # None where the row is a prompt, whose reference is in `row`, if it has one
    stop: Stop | None
    images: Sequence[Image] = ()  # those in the prompt
    origin: str = ""  # the row's file and line
    row: RowValues | None = None  # where the data was read with its rows
    turn: int = 0  # how many answers of its row come before it

    @property
    def columns(self) -> Mapping[str, Any]:
        return {} if self.row is None else self.row.columns

    @property
    def expected(self) -> Any:
        """The reference as it is shown, or None if there is none."""
        if self.reference is None:
            return self.row and self.row.reference
        return self.shown(self.reference)

    @property
    def has_end(self) -> bool:
        """Whether an answer is to end by itself. A reference without an end token says nothing of what follows."""
        stop, reference = self.stop, self.reference
        return reference is None or (stop is not None and stop.before(reference) != stop.decode(reference))

    def shown(self, answer: Sequence[int]) -> Any:
        """Return an answer's text up to its end token, or its ids where there is no tokenizer."""
        return list(answer) if self.stop is None else self.stop.before(answer).strip()

    def request(self, most: int | None, positions: int | None, *, is_open: bool, whole: bool = True) -> Request:
        """Return what to ask the engine. `most` is the user's limit on new tokens, and `positions` the model's.

        An answer `is_open` if more than exact match judges it. Unless it is wanted `whole`, it is given up as soon as
        it differs from the reference.
        """
        stop, expected, reference = self.stop, self.expected, self.reference
        if reference is None:
            limit = most or OPEN_ANSWER
        elif self.has_end:
            limit = most or max(2 * len(reference) + _SLACK, OPEN_ANSWER * is_open)
        else:
            limit = min(len(reference), most or len(reference))
        if positions is not None:
            limit = max(1, min(limit, positions + 1 - len(self.prompt)))

        def is_finished(answer: list[int]) -> bool:
            if stop is None:
                return not whole and answer[-1] != expected[len(answer) - 1]
            return stop.reached(answer) or (not whole and not _may_become(self.shown(answer), expected, stop.text))

        return Request(self.prompt, limit, is_finished, self.images, row=self.index)


def questions_in(examples: Examples, stop: Stop | None) -> list[Question]:
    """Return the questions of a whole data set, in order."""
    questions, turns = [], Counter[str]()
    for index in range(len(examples)):
        origin = examples.origin(index)
        for question in questions_of(examples[index], index, stop):
            questions.append(replace(question, origin=origin, turn=turns[origin]))
            turns[origin] += 1
    return questions


def questions_of(example: Example, index: int, stop: Stop | None) -> Iterator[Question]:
    """Yield a question for each run of supervised tokens. Its prompt is all that precedes it, earlier answers included.

    Generation ends at an end token, so a run that goes on past one is asked as several questions. An example that is
    only a prompt gives one question.
    """
    if example.row is not None and example.row.is_prompt:
        yield Question(index, example.input_ids.tolist(), None, stop, example.images, example.row.origin, example.row)
        return
    supervised = np.concatenate([[False], example.labels != IGNORED, [False]])
    edges = np.flatnonzero(supervised[1:] != supervised[:-1]).tolist()
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        if not start:  # a document, which has no prompt
            continue
        ends = np.flatnonzero(np.isin(example.labels[start : end - 1], list(stop.tokens if stop else ())))
        for first, last in itertools.pairwise([start, *(start + 1 + ends).tolist(), end]):
            images = [image for image in example.images if image.stop <= first]
            prompt, reference = example.input_ids[:first].tolist(), example.labels[first:last].tolist()
            question = Question(index, prompt, reference, stop, images, row=example.row)
            if first == start or question.expected:  # a line feed after the end token is no answer
                yield question


def _may_become(text: str, expected: str, closing: str) -> bool:
    """Return whether the start of an answer can still turn out to be the expected one, and then its closing text."""
    text = text.rstrip("\ufffd").rstrip()  # the first bytes of a character
    return expected.startswith(text) or (
        text.startswith(expected) and closing.startswith(text[len(expected) :].lstrip())
    )
