"""`RowValues`: what an example's row held before it was tokenised. Scorers and objectives can ask to have it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class RowValues:
    """A row's columns, after any `dataset.transform`, and its prompts as text or messages."""

    columns: Mapping[str, Any] = field(default_factory=dict)
    text: str | None = None  # the prompt, where the row gave it as a text
    messages: list[dict[str, Any]] | None = None  # the chat that was tokenised, with its system prompt
    answers: list[int] = field(default_factory=list)  # the places of the trained answers in `messages`
    tools: list[dict[str, Any]] | None = None
    switches: dict[str, Any] = field(default_factory=dict)  # of the chat template
    is_prompt: bool = False  # the example is only a prompt, and ends where its answer is to begin
    reference: str | None = None  # of such a prompt
    origin: str = ""  # the row's file and line

    def messages_before(self, turn: int) -> list[dict[str, Any]] | None:
        """Return the messages before the row's trained answer number `turn`. None if the row is no chat."""
        if self.messages is None or not self.answers:
            return self.messages
        return self.messages[: self.answers[min(turn, len(self.answers) - 1)]]

    def prompt_of(self, turn: int) -> str | list[dict[str, Any]] | None:
        """Return the prompt of that answer in the row's own form. None for a document or a row of ids."""
        return self.messages_before(turn) if self.text is None else self.text

    def to_bytes(self) -> bytes:
        """Return it as JSON. A date or a decimal becomes its text, and bytes, such as an image's, become null."""
        return json.dumps(vars(self), default=lambda value: None if isinstance(value, bytes) else str(value)).encode()
