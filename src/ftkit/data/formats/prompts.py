"""Reading rows as prompts, for a recipe that generates the answers. A row's own answer is only its reference."""

import dataclasses
import json
from typing import Any, NamedTuple

import numpy as np

from ftkit.data.chat.messages import Chat, Message, could_be_message, read_messages, text_of
from ftkit.data.example import IGNORED, Example
from ftkit.data.formats.normalise import Continuation, RowReader, Sample
from ftkit.data.formats.values import as_text, is_missing
from ftkit.data.rows import BadRow


class PromptReader(RowReader):
    """Gives each row as a sample that ends with an answer, which may be empty. Other columns are for the scorers."""

    def read(self, row: dict[str, Any]) -> list[Sample]:
        """Return a row's sample, in which a completion is optional and is only the reference answer."""
        self._checked = frozenset()
        if self._layout.family != "prompt_completion":
            return super().read(row)
        parts = self._parts(row) | {"reasoning": None}
        self._check_other_columns(row, parts)
        reference = self._reference(parts.pop("completion", None))
        return [self._answered(self._prompt(parts), [{"role": "assistant", "content": reference}], parts)]

    def _reference(self, value: Any) -> str:
        """Return an answer of any type as text. A list or an object that is no message becomes JSON."""
        listed = value if isinstance(value, list) else [value]
        if listed and all(map(could_be_message, listed)):
            return _answer_text(read_messages(listed, self._layout.columns["completion"])[-1])
        if isinstance(value, list | dict) and not is_missing(value):
            return json.dumps(value, ensure_ascii=False, default=str)
        return as_text(value, "the reference")


class Asked(NamedTuple):
    """A sample without its last answer, and that answer."""

    prompt: Chat | str | Example
    reference: str | list[int] | None


def without_answer(sample: Sample) -> Asked:
    """Take a sample's last answer off. A chat that ends with a question, or ids without labels, have none."""
    if isinstance(sample, Continuation):
        return Asked(sample.prompt, sample.completion.strip() or None)
    if isinstance(sample, Example):
        ids, supervised = sample.input_ids, sample.labels != IGNORED
        starts = np.flatnonzero(supervised[1:] & ~supervised[:-1]) + 1
        start = int(starts[-1]) if len(starts) else len(ids)
        return Asked(Example(ids[:start], ids[:start]), ids[start:][supervised[start:]].tolist() or None)
    assert isinstance(sample, Chat)
    has_answer = sample.messages[-1]["role"] == "assistant"
    messages = sample.messages[:-1] if has_answer else sample.messages
    if all(each["role"] in ("system", "developer") for each in messages):
        raise BadRow("the chat has no question to answer.")
    reference = _answer_text(sample.messages[-1]) if has_answer else ""
    return Asked(dataclasses.replace(sample, messages=messages, trained=[]), reference.strip() or None)


def _answer_text(message: Message) -> str:
    """Return an answer's text, with its tool calls as JSON, which the scorer `tool_calls` reads."""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    return "\n".join([text_of(message), *calls])
