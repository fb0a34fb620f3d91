"""`Scorer`: a built-in scorer or the user's own function, called on a batch of answers."""

import abc
import asyncio
import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from ftkit.data.rows import excerpt
from ftkit.data.user_function import UserFunction
from ftkit.errors import UserError, nearest
from ftkit.runtime.world import World
from ftkit.scorers.builtin import BUILT_IN, applies_to
from ftkit.scorers.questions import Question
from ftkit.scorers.reasoning import opened_by

T = TypeVar("T")
Score = float | None  # None means that the scorer does not apply to the answer
_LONGEST_MARK = 32  # tokens

# The names of the figures that stand beside the scores.
_TAKEN = {
    "loss",
    "perplexity",
    "row",
    "rows",
    "examples",
    "turns",
    "tokens",
    "prompt",
    "expected",
    "answer",
    "step",
    "cut_off",
}


class Answer(NamedTuple):
    """A generated answer to a question."""

    question: Question
    tokens: list[int]  # with the end token, if it was reached
    text: str | None = None  # of a server's answer, whose `tokens` are then only this text's

    @property
    def shown(self) -> Any:
        """Its text without the white space around it, or its ids where there is no tokenizer."""
        return self.question.shown(self.tokens) if self.text is None else self.text.strip()

    def record(self) -> dict[str, Any]:
        """Return it with its question, as a line for a JSON Lines file."""
        asked = self.question
        prompt = asked.prompt if asked.stop is None else asked.stop.decode(asked.prompt)
        return {"row": asked.origin, "prompt": prompt, "expected": asked.expected, "answer": self.shown}


class Scorer(abc.ABC):
    """Gives each answer a score, of which a higher one is better."""

    name: str

    def check(self, questions: Sequence[Question]) -> None:
        """Refuse data that this scorer cannot judge, before anything is generated."""

    @abc.abstractmethod
    def __call__(self, answers: Sequence[Answer], extras: Mapping[str, Any] | None = None) -> list[Score]:
        """Return a score for each answer. `extras` are further keywords for a user's function."""


class BuiltInScorer(Scorer):
    """Compares each answer's text with its reference. Special tokens count, since tool calls are marked with them."""

    def __init__(self, name: str) -> None:
        self.name = name

    def check(self, questions: Sequence[Question]) -> None:
        references = (_as_text(each.expected) for each in questions if each.expected is not None)
        if any(applies_to(self.name, reference) for reference in references):
            return
        if all(each.expected is None for each in questions):
            raise UserError(
                f"{self.name} compares with a reference, and no row has one. Name its column in "
                "dataset.columns.completion, or end each chat with an answer."
            )
        wanted = {"tool_calls": "a tool call", "json_match": "JSON", "final_number": "a number"}[self.name]
        raise UserError(
            f"{self.name} looks for {wanted}, and finds it in no reference. The first, in {questions[0].origin}, is "
            f"{excerpt(questions[0].expected)}."
        )

    def __call__(self, answers: Sequence[Answer], extras: Mapping[str, Any] | None = None) -> list[Score]:
        compare = BUILT_IN[self.name]
        return [
            None if (expected := each.question.expected) is None else compare(self._judged(each), _as_text(expected))
            for each in answers
        ]

    def _judged(self, answer: Answer) -> str:
        """Return an answer's text. One that was cut off gets the mark of any reasoning that its prompt opened."""
        question, stop = answer.question, answer.question.stop
        if stop is None or answer.text is not None or not answer.tokens or self.name == "exact_match":
            return _as_text(answer.shown)
        is_cut_off = question.has_end and not stop.reached(answer.tokens)
        return (opened_by(stop.decode(question.prompt[-_LONGEST_MARK:])) if is_cut_off else "") + answer.shown


class FunctionScorer(Scorer):
    """Calls `FILE.py:function` as TRL calls a reward function: with keywords, each a list with an item per answer."""

    def __init__(self, name: str, key: str) -> None:
        self._function = UserFunction(name, key)
        self.name = name.rpartition(":")[2]
        self._parameters = inspect.signature(self._function.function).parameters
        self._columns: list[str] = []

    def check(self, questions: Sequence[Question]) -> None:
        self._columns = list(dict.fromkeys(name for each in questions for name in each.columns))
        given = {*self._columns, *_KEYWORDS, *_OF_A_TRAINER}
        for name, parameter in self._parameters.items():
            is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if is_named and parameter.default is parameter.empty and name not in given:
                raise UserError(
                    f"{self._function.subject} takes {name}, and the rows have no such column. A scorer gets "
                    f"{', '.join([*_KEYWORDS, *self._columns])}."
                )

    def __call__(self, answers: Sequence[Answer], extras: Mapping[str, Any] | None = None) -> list[Score]:
        try:
            scores = self._call(answers, extras)
        except (Exception, SystemExit) as error:
            raise self._blame(answers, extras, error) from error
        scores = scores.tolist() if hasattr(scores, "tolist") else scores
        if not isinstance(scores, list | tuple) or len(scores) != len(answers):
            raise UserError(
                f"{self._function.subject} must return a list with a number or None for each of its {len(answers):,} "
                f"completions, and returned {excerpt(scores)} (first: {answers[0].question.origin})."
            )
        return [self._checked(score, answer) for score, answer in zip(scores, answers, strict=True)]

    def _call(self, answers: Sequence[Answer], extras: Mapping[str, Any] | None) -> Any:
        names = dict.fromkeys([*self._columns, *(name for each in answers for name in each.question.columns)])
        keywords: dict[str, Any] = {name: [each.question.columns.get(name) for each in answers] for name in names}
        keywords |= {name: [value_of(each) for each in answers] for name, value_of in _KEYWORDS.items()}
        keywords = copy.deepcopy(keywords) | _OF_A_TRAINER | dict(extras or {})  # the function may change its lists
        if not any(each.kind is each.VAR_KEYWORD for each in self._parameters.values()):
            keywords = {name: value for name, value in keywords.items() if name in self._parameters}
        with contextlib.redirect_stdout(sys.stderr):  # stdout belongs to `ftkit eval --json`
            result = self._function.function(**keywords)
            if not inspect.iscoroutine(result):
                return result
            with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already runs an event loop
                return thread.submit(asyncio.run, result).result()

    def _blame(self, answers: Sequence[Answer], extras: Mapping[str, Any] | None, error: BaseException) -> UserError:
        """Return an error that names the row at fault. The answers are halved until one that raises is left."""

        def raised_by(some: Sequence[Answer]) -> BaseException | None:
            try:
                self._call(some, extras)
            except (Exception, SystemExit) as again:
                return again
            return None

        while len(answers) > 1:
            halves = (answers[: len(answers) // 2], answers[len(answers) // 2 :])
            if (found := next(((half, own) for half in halves if (own := raised_by(half))), None)) is None:
                break
            answers, error = found
        rows = ", ".join(list(dict.fromkeys(each.question.origin for each in answers))[:8])
        return UserError(f"{rows}: {self._function.subject} raised {self._function.describe(error)}.")

    def _checked(self, score: Any, answer: Answer) -> Score:
        score = score.item() if getattr(score, "shape", None) == () else score  # of numpy or torch
        if score is None or (isinstance(score, int | float) and abs(score) < 1e30):
            return None if score is None else float(score)
        raise UserError(
            f"{answer.question.origin}: {self._function.subject} gave {excerpt(score)}. A score is a finite number, "
            "or None where it does not apply."
        )


def load_scorers(names: Sequence[str], key: str) -> list[Scorer]:
    """Load each scorer. `key` is the config key or the flag that named them."""
    scorers = [load_scorer(name, key) for name in names]
    check_names([each.name for each in scorers], key)
    return scorers


def load_scorer(name: str, key: str) -> Scorer:
    """Load a built-in scorer by its name, or `FILE.py:function`."""
    if name in BUILT_IN:
        return BuiltInScorer(name)
    if ":" not in name:
        raise UserError(f"{key}={name} is no scorer. {nearest(name, BUILT_IN)} Your own is FILE.py:function.")
    return FunctionScorer(name, key)


def check_names(names: Sequence[str], key: str) -> None:
    """Refuse scorers whose figures would take each other's place, or that of another figure."""
    for place, name in enumerate(names):
        if name in _TAKEN or name in names[:place]:
            raise UserError(f"{key} has a scorer named {name}, and another figure has that name. Rename it.")


def on_first_rank(world: World, compute: Callable[[], T]) -> T:
    """Run `compute` on rank 0, and give every rank its result, which must be plain data, or its `UserError`.

    A user's function may be slow, keep state or draw random numbers, and the ranks must agree on what it said.
    """
    result, fault = None, None
    try:
        result = compute() if world.rank == 0 else None
    except UserError as error:
        if world.size == 1:
            raise
        fault = str(error)
    result, fault = world.all_gather((result, fault))[0]
    if fault is not None:
        raise UserError(fault)
    return result  # type: ignore[return-value]


def _as_text(shown: Any) -> str:
    """Rows of ids have no text, so their numbers stand for words."""
    return shown if isinstance(shown, str) else " ".join(map(str, shown))


def _readable(question: Question, tokens: Sequence[int]) -> str:
    return _as_text(tokens) if question.stop is None else question.stop.readable(tokens)


def prompt_of(answer: Answer) -> Any:
    """Return the prompt as its row gave it: a text, or the messages before the answer."""
    question = answer.question
    given = None if question.row is None else question.row.prompt_of(question.turn)
    if given is None:
        return _as_text(question.prompt) if question.stop is None else question.stop.decode(question.prompt)
    return given


def completion_of(answer: Answer) -> Any:
    """Return the answer in the form of its prompt: a text, or a list of one message."""
    text = _readable(answer.question, answer.tokens) if answer.text is None else answer.text
    return text if isinstance(prompt_of(answer), str) else [{"role": "assistant", "content": text}]


def _reference_of(answer: Answer) -> str | None:
    question = answer.question
    return question.expected if question.reference is None else _readable(question, question.reference).strip()


_KEYWORDS: dict[str, Callable[[Answer], Any]] = {
    "prompts": prompt_of,
    "completions": completion_of,
    "completion_ids": lambda answer: answer.tokens,
    "references": _reference_of,
}
# TRL passes these too. Outside training there is no state, and nowhere to log to.
_OF_A_TRAINER: dict[str, Any] = {"trainer_state": None, "log_metric": lambda *_: None, "log_extra": lambda *_: None}
