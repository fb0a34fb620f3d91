"""A row of any format as one of four things: a chat, a prompt with its continuation, a text, or tokens."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from ftkit.data.chat.messages import Chat, Message, could_be_message, make_chat, read_messages
from ftkit.data.detect import Layout
from ftkit.data.example import IGNORED, Example
from ftkit.data.images.files import Reference, references_in
from ftkit.data.rows import BadRow, excerpt
from ftkit.data.values import as_list, as_structure, as_text, is_missing, shared_length

_TRANSCRIPT_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
_SERIALISED_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")


@dataclass
class Continuation:
    """What a base model gets in place of a chat: the two texts, joined as they are."""

    prompt: str
    completion: str


class Unlabelled(Example):
    """Tokens whose row has no `labels`, so that the ids stand in for them."""


Sample = Chat | Continuation | str | Example


class RowReader:
    def __init__(self, layout: Layout, system_prompt: str | None, has_template: bool, pairs: bool) -> None:
        self._layout, self._system_prompt, self._has_template, self._pairs = layout, system_prompt, has_template, pairs

    def read(self, row: dict[str, Any]) -> list[Sample]:
        """One sample, or a pair's chosen and rejected ones."""
        parts = self._parts(row)
        match self._layout.family:
            case "tokens":
                return [_tokens(parts)]
            case "text":
                if self._layout.columns["text"] not in row:
                    raise self._missing("text")
                return [as_text(parts["text"], self._layout.columns["text"])]
            case "messages":
                if not (messages := read_messages(parts["messages"], self._layout.columns["messages"])):
                    raise self._missing("messages")
                return [self._chat(messages, 0, parts)]
            case "preference":
                return self._pair(parts)[: 2 if self._pairs else 1]
        return [self._answered(self._prompt(parts), self._turns(parts, "completion", "assistant"), parts)]

    def images(self, row: dict[str, Any]) -> list[Reference] | None:
        """None where there is no column of them."""
        parts = self._parts(row)
        return (
            references_in(parts["images"], self._layout.columns.get("images", "images")) if "images" in parts else None
        )

    def _parts(self, row: dict[str, Any]) -> dict[str, Any]:
        parts = {part: row.get(column) for part, column in self._layout.columns.items()}
        for name, part in self._layout.latecomers.items():
            if name in row and (part != "images" or is_missing(parts.get(part)) or parts[part] == []):
                parts[part] = row[name]
        return parts

    def _missing(self, part: str) -> BadRow:
        return BadRow(f"the row's {self._layout.columns.get(part, part)} is empty or missing.")

    def _turns(self, parts: dict[str, Any], part: str, role: str) -> list[Message]:
        """A column that holds a text, one message or several."""
        value, column = parts.get(part), self._layout.columns.get(part, part)
        if isinstance(value, str) and _SERIALISED_CHAT.match(value):
            value = as_structure(value, column)
        listed = value.get("messages", [value]) if isinstance(value, dict) else value
        if isinstance(listed, list) and all(map(could_be_message, listed[:1])):
            turns = read_messages(listed, column)
        else:
            text = as_text(value, column)
            turns = [{"role": role, "content": text}] if text.strip() else []
        if not turns and role == "assistant":
            raise self._missing(part)
        return turns

    def _prompt(self, parts: dict[str, Any]) -> list[Message]:
        if isinstance(parts.get("prompt"), dict) and "tools" in parts["prompt"]:
            parts["tools"] = parts["prompt"]["tools"]
        turns = self._turns(parts, "messages" if "messages" in parts else "prompt", "user")
        if (extra := as_text(parts.get("input"), self._layout.columns.get("input", "input"))).strip():
            asked = turns.pop()["content"] if turns and turns[-1]["role"] == "user" else ""
            turns.append({"role": "user", "content": f"{''.join(asked)}\n\n{extra}" if asked else extra})
        return _history(parts.get("history")) + turns

    def _pair(self, parts: dict[str, Any]) -> list[Sample]:
        prompt = self._prompt(parts)
        if not prompt and isinstance(parts["chosen"], str) and isinstance(parts["rejected"], str):
            if all(_TRANSCRIPT_TURN.match(parts[side]) for side in ("chosen", "rejected")):
                parts |= {side: _transcript(parts[side]) for side in ("chosen", "rejected")}
            elif not _SERIALISED_CHAT.match(parts["chosen"]):
                shared = parts["chosen"][: shared_length(parts["chosen"], parts["rejected"])].rpartition(" ")[0]
                prompt = [{"role": "user", "content": shared}] if shared else []
                parts |= {side: parts[side][len(shared) :] for side in ("chosen", "rejected")}
        sides = [self._turns(parts, side, "assistant") for side in ("chosen", "rejected")]
        if all(side[0]["role"] in ("user", "system") for side in sides):  # whole chats, each with the prompt in it
            shared_turns = shared_length(sides[0][:-1], sides[1][:-1])
            prompt, sides = sides[0][:shared_turns], [side[shared_turns:] for side in sides]
        return [self._answered(prompt, side, parts) for side in sides]

    def _answered(self, prompt: list[Message], answer: list[Message], parts: dict[str, Any]) -> Sample:
        if not prompt and not parts.get("images"):
            raise self._missing("prompt")
        prompt = prompt or [{"role": "user", "content": ""}]
        if reasoning := as_text(parts.get("reasoning"), "reasoning"):
            answer[-1]["reasoning_content"] = reasoning
        # Alpaca's history is trained, as its tools do; a prompt given as messages is only context.
        chat = self._chat(prompt + answer, 0 if self._layout.format == "alpaca" else len(prompt), parts)
        written_as_text = not any(isinstance(value, list | dict) for value in parts.values())
        bare = len(chat.messages) == 2 and written_as_text and not (reasoning or chat.tools or "images" in parts)
        if bare and not self._has_template and self._layout.format != "alpaca":
            return Continuation(prompt[0]["content"], answer[0]["content"])
        return chat

    def _chat(self, messages: list[Message], first_trained: int, parts: dict[str, Any]) -> Chat:
        given = len(messages)
        if messages[0]["role"] not in ("system", "developer"):
            own = as_text(parts.get("system"), "system")
            if system := own if own.strip() else self._system_prompt:
                messages, first_trained = [{"role": "system", "content": system}, *messages], first_trained + 1
        chat = make_chat(messages, first_trained, parts.get("tools"), parts.get("switches"))
        if not is_missing(first := parts.get("train_from")):
            if as_text(first, "train_from_message") not in map(str, range(given)):
                raise BadRow(f"train_from_message must be from 0 to {given - 1}, and is {excerpt(first)}.")
            chat.train_from = int(as_text(first, "train_from_message")) + len(messages) - given
        return chat


def _history(value: Any) -> list[Message]:
    items = as_list(value, "history")
    if all(isinstance(item, dict) for item in items):
        return read_messages(items, "history")
    if not all(isinstance(item, list | tuple) and len(item) == 2 for item in items):
        raise BadRow(f"history must be a list of [question, answer] pairs, and is {excerpt(value)}.")
    turns = [
        {"role": role, "content": text}
        for item in items
        for role, text in zip(("user", "assistant"), item, strict=True)
    ]
    return read_messages(turns, "history")


def _transcript(text: str) -> list[Message]:
    pieces = _TRANSCRIPT_TURN.split(text)[1:]
    return [{"role": role, "content": content} for role, content in zip(pieces[::2], pieces[1::2], strict=True)]


def _tokens(parts: dict[str, Any]) -> Example:
    arrays = {
        part: _integers(value, part) for part, value in parts.items() if part != "images" and not is_missing(value)
    }
    if not len(ids := arrays.get("input_ids", np.empty(0))):
        raise BadRow("the row's input_ids is empty or missing.")
    if "labels" in parts and "labels" not in arrays:
        raise BadRow("the row has no labels, and other rows of the file do.")
    for part, array in arrays.items():
        if len(array) != len(ids):
            raise BadRow(f"the row has {len(ids)} input_ids and {len(array)} {part}. They must be equally many.")
    labels = np.where(arrays.get("loss_mask", 1) != 0, arrays.get("labels", ids), IGNORED)
    real = arrays["attention_mask"] != 0 if "attention_mask" in arrays else np.ones(len(ids), bool)
    if not real.any():
        raise BadRow("the row's attention_mask marks every token as padding.")
    return (Example if "labels" in arrays else Unlabelled)(ids[real], labels[real])


def _integers(value: Any, part: str) -> np.ndarray:
    items = as_list(value, part)
    allowed = {int} if part in ("input_ids", "labels") else {int, bool}
    if not set(map(type, items)) <= allowed or max(map(abs, items), default=0) >= 2**31:
        raise BadRow(f"{part} must be a flat list of whole numbers below 2^31, and is {excerpt(value)}.")
    return np.array(items, np.int64)
