"""Keeping the name of a special token inside a message, such as `</s>` in an answer about HTML, as ordinary text.

Before the chat template runs, each such name is broken up with `QUOTE`. The tokenizer finds special tokens first and
normalises the rest afterwards. So one that removes `QUOTE` while normalising reads those names as text, in their
context, and still reads the template's own as tokens.
"""

import dataclasses
import json
import re
from collections.abc import Collection
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from ftkit.data.chat.messages import Chat
from ftkit.data.rows import BadRow

# Only digits, so that a template's escaping and changes of case leave it alone.
QUOTE = "73610582946051738204"
# People write these into messages on purpose: the tags around reasoning and tool calls, and an image's placeholder.
_MEANT = re.compile(r"think|thought|image|img|^<\|channel>$|^<channel\|>$|^</?tool_(call|response)>$", re.IGNORECASE)


class SpecialText:
    """Quotes the names of one tokenizer's special tokens."""

    def __init__(self, tokenizer: Any, own_tokens: Collection[str]) -> None:
        """Collect the special tokens to quote. `own_tokens`, which the user added, stay tokens everywhere."""
        added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        special = (added | set(tokenizer.all_special_tokens)) - set(own_tokens)
        names = sorted((name for name in special if len(name) > 1 and not _MEANT.search(name)), key=len, reverse=True)
        # Any unknown character gives the unknown token, so its id proves nothing.
        checked = [name for name in names if name != tokenizer.unk_token]
        self._ids = dict(zip(checked, tokenizer.convert_tokens_to_ids(checked), strict=True))
        any_name = "|".join(map(re.escape, names)) or "(?!)"
        self._name = re.compile(any_name)
        self._first_character = re.compile(f"(?s)(?={any_name}).")

    def quote(self, value: Any) -> Any:
        """Quote the names in a text, or in every text inside lists and dicts."""
        if isinstance(value, dict):
            return {self.quote(key): self.quote(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.quote, value))
        if isinstance(value, str) and self._name.search(value):
            return self._first_character.sub(rf"\g<0>{QUOTE}", value)
        return value

    def quote_chat(self, chat: Chat) -> Chat:
        """Quote the names in a chat's messages and tools. Returns the same object if it holds none."""
        plain = not chat.tools and all(len(each) == 2 and isinstance(each["content"], str) for each in chat.messages)
        if plain and not any(self._name.search(message["content"]) for message in chat.messages):
            return chat
        messages, tools = self.quote(chat.messages), self.quote(chat.tools)
        unchanged = messages == chat.messages and tools == chat.tools
        return chat if unchanged else dataclasses.replace(chat, messages=messages, tools=tools)

    def quote_completion(self, text: str) -> str:
        """Quote the names in a raw completion, but not the model's own end tokens with which it may close."""
        end = len(text)
        for found in reversed(list(self._name.finditer(text))):
            if text[found.end() : end].strip():
                break
            end = found.start()
        return str(self.quote(text[:end])) + text[end:]

    def check_stayed_text(self, quoted: str, ids: np.ndarray) -> None:
        """Raise `BadRow` if a quoted name has become its token, as where the vocabulary has no other spelling."""
        for name in set(self._name.findall(quoted.replace(QUOTE, ""))) & self._ids.keys():
            if np.count_nonzero(ids == self._ids[name]) > quoted.count(name):
                raise BadRow(f"a message holds {name}, which this tokenizer can only read as its special token.")


def reading_quotes(backend: Any) -> Any:
    """Return a copy of a `tokenizers.Tokenizer` that reads quoted names as text."""
    state = json.loads(backend.to_str())
    unquote = {"type": "Replace", "pattern": {"String": QUOTE}, "content": ""}
    state["normalizer"] = {"type": "Sequence", "normalizers": [unquote, *filter(None, [state["normalizer"]])]}
    for token in state["added_tokens"]:
        token["normalized"] = token["normalized"] and not token["special"]
    return Tokenizer.from_str(json.dumps(state))
