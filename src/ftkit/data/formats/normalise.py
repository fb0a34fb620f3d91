"""Normalising a row of any format to a `Sample`: a chat, a prompt with its completion, a text, or token ids."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from ftkit.data import remarks
from ftkit.data.chat.messages import Chat, Message, could_be_message, is_message, make_chat, read_messages
from ftkit.data.example import IGNORED, Example
from ftkit.data.formats.detect import Layout
from ftkit.data.formats.other_columns import CHECKED, check_other_columns
from ftkit.data.formats.values import as_list, as_structure, as_text, is_missing, shared_length
from ftkit.data.images.files import Reference, references_in
from ftkit.data.rows import BadRow, LeftOut, excerpt
from ftkit.data.sources.source import Source

_TRANSCRIPT_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
_SERIALISED_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")
_MAY_HOLD_MESSAGES = re.compile(r"""(?s)\s*(\[\s*)?\{.*?["'](role|from)["']\s*:""")


@dataclass
class Continuation:
    """A prompt and its completion for a base model, which gets the two with nothing between them."""

    prompt: str
    completion: str


class Unlabelled(Example):
    """Tokens whose row has no `labels`, so that the ids stand in for them."""


Sample = Chat | Continuation | str | Example


class RowReader:
    """Converts the rows of one layout to samples."""

    def __init__(self, layout: Layout, source: Source, has_template: bool, pairs: bool) -> None:
        self._layout, self._has_template, self._pairs = layout, has_template, pairs
        self._system_prompt, self._ignored = source.system_prompt, source.ignored
        self._prompt_is_named = bool(source.columns.prompt)
        self._checked = CHECKED - {*layout.columns.values(), *layout.latecomers}
        self._unread_images = [] if source.reads_images or source.columns.images == "" else ["images", "image"]

    def read(self, row: dict[str, Any]) -> list[Sample]:
        """Return a row's one sample, or a pair's chosen and rejected ones."""
        parts, family = self._parts(row), self._layout.family
        for part in ("text", "completion", "chosen"):
            if part in self._layout.columns and self._layout.columns[part] not in row:
                raise self._missing(part)
        self._check_other_columns(row, parts)
        if family == "tokens":
            return [read_tokens(parts)]
        if family == "text":
            return [self._document(parts["text"], self._layout.columns["text"])]
        if family == "preference" or self._pairs:
            return self._pair(parts)
        if family == "messages":
            return [self._chat(self._messages(parts), 0, parts)]
        return [self._answered(self._prompt(parts), self._turns(parts, "completion", "assistant"), parts)]

    def _check_other_columns(self, row: dict[str, Any], parts: dict[str, Any]) -> None:
        """Refuse or leave out a row whose unread columns bear on what is trained."""
        family = "preference" if self._pairs else self._layout.family
        if others := {name: value for name, value in row.items() if name in self._checked}:
            check_other_columns(
                others, parts, family, prompt_is_named=self._prompt_is_named, classes=self._layout.classes
            )
        for name in self._unread_images if family != "text" else ():
            if not is_missing(row.get(name)) and row[name] not in ([], "[]"):
                raise BadRow(
                    f"it has the column {name}, and the model has no vision encoder. Choose one that has, such as "
                    "model=smolvlm_256m, or train on the text alone with dataset.columns.images=''."
                )

    def _document(self, value: Any, column: str) -> str:
        """Return a text row's text, and refuse a chat that was saved as one."""
        if isinstance(_structured(text := as_text(value, column), "assistant", column, strict=False), list):
            raise BadRow(f"its {column} holds the messages of a chat. Set dataset.columns.messages={column}.")
        return text

    def _messages(self, parts: dict[str, Any]) -> list[Message]:
        if not (messages := read_messages(parts["messages"], self._layout.columns["messages"], self._ignored)):
            raise self._missing("messages")
        return messages

    def images(self, row: dict[str, Any]) -> list[Reference] | None:
        """Return the row's images, or None where there is no column of them."""
        parts = self._parts(row)
        return (
            references_in(parts["images"], self._layout.columns.get("images", "images")) if "images" in parts else None
        )

    def _parts(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the row's values by the part that they play, such as `prompt`."""
        parts = {part: row.get(column) for part, column in self._layout.columns.items()}
        for name, part in self._layout.latecomers.items():
            if name in row and (part != "images" or is_missing(parts.get(part)) or parts[part] == []):
                parts[part] = row[name]
        return parts

    def _missing(self, part: str) -> BadRow:
        return BadRow(f"the row's {self._layout.columns.get(part, part)} is empty or missing.")

    def _turns(self, parts: dict[str, Any], part: str, role: str) -> list[Message]:
        """Return a column as messages. It may hold a text, which gets the `role`, or one message or several."""
        value, column = parts.get(part), self._layout.columns.get(part, part)
        value = _structured(value, role, column)
        listed = value.get("messages", [value]) if isinstance(value, dict) else value
        if isinstance(listed, list) and all(map(could_be_message, listed[:1])):
            turns = read_messages(listed, column, self._ignored)
        else:
            text = as_text(value, column)
            turns = [{"role": role, "content": text}] if text.strip() else []
        if not turns and role == "assistant":
            raise LeftOut(remarks.EMPTY_ANSWER)
        return turns

    def _prompt(self, parts: dict[str, Any]) -> list[Message]:
        """Return the messages before the answer: the history, then the question with its input."""
        parts["prompt"] = _structured(parts.get("prompt"), "user", self._layout.columns.get("prompt", "prompt"))
        if isinstance(parts["prompt"], dict) and "tools" in parts["prompt"]:
            parts["tools"] = parts["prompt"]["tools"]
        turns = self._turns(parts, "messages" if "messages" in parts else "prompt", "user")
        if (extra := as_text(parts.get("input"), self._layout.columns.get("input", "input"))).strip():
            asked = turns.pop()["content"] if turns and turns[-1]["role"] == "user" else ""
            turns.append({"role": "user", "content": f"{''.join(asked)}\n\n{extra}" if asked else extra})
        return _history(parts.get("history")) + turns

    def _pair(self, parts: dict[str, Any]) -> list[Sample]:
        """Return the chosen side, and for a recipe that takes pairs the rejected one too."""
        if self._layout.family == "messages":
            prompt, chosen = [], self._messages(parts)
        elif self._layout.family == "prompt_completion":
            prompt, chosen = self._prompt(parts), self._turns(parts, "completion", "assistant")
        else:
            prompt = self._prompt(parts) or self._implicit_prompt(parts)
            chosen = self._turns(parts, "chosen", "assistant")
        is_whole_chat = chosen[0]["role"] in ("user", "system", "developer")
        rejected = self._turns(parts, "rejected", "assistant") if self._pairs or is_whole_chat else []
        if is_whole_chat and rejected[0]["role"] != "assistant":
            shared = shared_length(chosen[:-1], rejected[:-1])
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        elif is_whole_chat:  # the rejected answer replaces all that follows the last question
            asked = max((index for index, message in enumerate(chosen) if message["role"] == "user"), default=0) + 1
            prompt, chosen = chosen[:asked], chosen[asked:]
        if not all(any(message["role"] == "assistant" for message in side) for side in (chosen, rejected or chosen)):
            raise BadRow("a side of the pair has no answer of the assistant.")
        if not self._pairs:
            return [self._answered(prompt, chosen, parts)]
        return [self._answered(prompt, chosen, parts), self._answered(prompt, rejected, parts | {"reasoning": None})]

    def _implicit_prompt(self, parts: dict[str, Any]) -> list[Message]:
        """Return the prompt with which both of a pair's texts begin, and take it out of them in `parts`."""
        chosen, rejected = parts["chosen"], parts["rejected"]
        if not isinstance(chosen, str) or not isinstance(rejected, str) or _MAY_HOLD_MESSAGES.match(chosen):
            return []
        if _TRANSCRIPT_TURN.match(chosen) and _TRANSCRIPT_TURN.match(rejected):
            parts |= {"chosen": _transcript(chosen), "rejected": _transcript(rejected)}
            return []
        shared = chosen[: shared_length(chosen, rejected)].rpartition(" ")[0]
        parts |= {"chosen": chosen[len(shared) :], "rejected": rejected[len(shared) :]}
        return [{"role": "user", "content": shared}] if shared else []

    def _answered(self, prompt: list[Message], answer: list[Message], parts: dict[str, Any]) -> Sample:
        """Join a prompt and its answer: as a chat, or as a `Continuation` for bare texts on a base model."""
        if not prompt and not parts.get("images"):
            raise self._missing("prompt")
        prompt = prompt or [{"role": "user", "content": ""}]
        if reasoning := as_text(parts.get("reasoning"), "reasoning"):
            answer[-1]["reasoning_content"] = reasoning
        # Alpaca's history is trained, as its tools do; a prompt given as messages is only context.
        chat = self._chat(
            prompt + answer, 0 if self._layout.format == "alpaca" and not self._pairs else len(prompt), parts
        )
        read = [value for part, value in parts.items() if part != "rejected" or self._pairs]
        written_as_text = not any(isinstance(value, list | dict) for value in read)
        bare = len(chat.messages) == 2 and written_as_text and not (reasoning or chat.tools or "images" in parts)
        if bare and not self._has_template and self._layout.format != "alpaca":
            return Continuation(prompt[0]["content"], answer[0]["content"])
        return chat

    def _chat(self, messages: list[Message], first_trained: int, parts: dict[str, Any]) -> Chat:
        """Build a chat, with the row's or the config's system prompt if it has none."""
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


def _structured(value: Any, role: str, column: str, strict: bool = True) -> Any:
    """Return a cell's messages where it holds them as text, as a table does, and any other value as it is.

    An answer may also be JSON that happens to have a key named `role`, so a lone message must have the `role` that its
    column stands for. With `strict`, text that begins like a chat must be one.
    """
    if not isinstance(value, str):
        return value
    if strict and _SERIALISED_CHAT.match(value):
        return as_structure(value, column)
    if not _MAY_HOLD_MESSAGES.match(value):
        return value
    try:
        parsed = as_structure(value, column)
    except BadRow:
        return value
    listed = parsed.get("messages", [parsed]) if isinstance(parsed, dict) else parsed
    return parsed if isinstance(listed, list) and any(is_message(item, role) for item in listed) else value


def _history(value: Any) -> list[Message]:
    """Return Alpaca's `history`, which holds messages or pairs of a question and an answer, as messages."""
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
    """Split a text with `Human:` and `Assistant:` headings into messages."""
    pieces = _TRANSCRIPT_TURN.split(text)[1:]
    return [{"role": role, "content": content} for role, content in zip(pieces[::2], pieces[1::2], strict=True)]


def read_tokens(parts: dict[str, Any]) -> Example:
    """Return a row's `input_ids` and `labels`, without its padding, and with -100 wherever its masks are 0."""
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
    labels = arrays.get("labels", ids)
    for mask in ("completion_mask", "assistant_masks", "loss_mask"):
        labels = np.where(arrays.get(mask, 1) != 0, labels, IGNORED)
    real = arrays["attention_mask"] != 0 if "attention_mask" in arrays else np.ones(len(ids), bool)
    if not real.any():
        raise BadRow("the row's attention_mask marks every token as padding.")
    return (Example if "labels" in arrays else Unlabelled)(ids[real], labels[real])


def _integers(value: Any, part: str) -> np.ndarray:
    """Return a column of ids, labels or mask values as an int64 array."""
    items = as_list(value, part)
    allowed = {int} if part in ("input_ids", "labels") else {int, bool}
    if not set(map(type, items)) <= allowed or max(map(abs, items), default=0) >= 2**31:
        raise BadRow(f"{part} must be a flat list of whole numbers below 2^31, and is {excerpt(value)}.")
    return np.array(items, np.int64)
