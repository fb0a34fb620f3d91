"""Texts to token ids, and spans of characters to spans of tokens."""

import bisect
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from ftkit.data.chat.spans import Span
from ftkit.data.rows import BadRow, excerpt
from ftkit.data.values import shared_length


class TextEncoder:
    def __init__(self, tokenizer: Any, own_tokens: Collection[str]) -> None:
        self._tokenizer = tokenizer
        # A call through the wrapper also turns off any padding and truncation that tokenizer.json asks for.
        bare, framed = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
        self._backend = tokenizer.backend_tokenizer if tokenizer.is_fast else None
        at = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), 0)
        self._opening = framed[:at]
        self._closing = framed[at + len(bare) :] or [tokenizer.eos_token_id] * (tokenizer.eos_token_id is not None)
        added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        special = (added | set(tokenizer.all_special_tokens)) - set(own_tokens)
        self._special = re.compile("|".join(map(re.escape, sorted(special))) or "(?!)")

    def has_special_text(self, text: str) -> bool:
        return bool(self._special.search(text))

    def encode(self, text: str, spans: list[Span]) -> tuple[np.ndarray, np.ndarray]:
        """The ids, with nothing added, and for each whether it overlaps a span."""
        _check_unicode(text)
        if self._backend is None:
            ids = self._slow_ids(text)
            ranges = [(self._shared(text[:start], ids), len(self._slow_ids(text[:end]))) for start, end in spans]
        else:
            encoding = self._backend.encode(text, add_special_tokens=False)
            ids, tokens, chars = encoding.ids, range(len(encoding)), encoding.token_to_chars
            ranges = [
                (
                    bisect.bisect_right(tokens, start, key=lambda token: chars(token)[1]),
                    bisect.bisect_left(tokens, end, key=lambda token: chars(token)[0]),
                )
                for start, end in spans
                if start < end
            ]
        supervised = np.zeros(len(ids), bool)
        for first, last in ranges:
            supervised[first:last] = True
        return np.array(ids, np.int32), supervised

    def encode_document(self, text: str, trained_from: int) -> tuple[np.ndarray, np.ndarray]:
        """Text outside a chat gets the tokenizer's start token and an end token, unless it brings its own."""
        ids, supervised = self.encode(text, [(trained_from, len(text) + 1)])
        opening = [] if ids[: len(self._opening)].tolist() == self._opening else self._opening
        closing = [] if ids[len(ids) - len(self._closing) :].tolist() == self._closing else self._closing
        supervised = np.concatenate([np.full(len(opening), trained_from == 0), supervised, np.ones(len(closing), bool)])
        return np.concatenate([opening, ids, closing]).astype(np.int32), supervised

    def _slow_ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _shared(self, prefix: str, ids: list[int]) -> int:
        """A tokenizer written in Python gives no offsets."""
        return shared_length(self._slow_ids(prefix), ids)


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(
            f"the text near {excerpt(text[max(error.start - 20, 0) : error.end + 20])} has a byte that is not valid "
            "in the file's encoding, or half of an escaped character. Mend it, and save the file as UTF-8."
        ) from None
