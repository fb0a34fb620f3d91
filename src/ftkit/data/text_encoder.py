"""Texts to token ids, and spans of characters to spans of tokens."""

import bisect
import copy
import re
from collections.abc import Collection
from itertools import accumulate
from typing import Any

import numpy as np

from ftkit.data.chat.spans import Span
from ftkit.data.rows import BadRow, excerpt
from ftkit.data.values import shared_length
from ftkit.data.word_cache import WordCache, word_cache_for


class TextEncoder:
    def __init__(self, tokenizer: Any, own_tokens: Collection[str]) -> None:
        self._tokenizer = tokenizer
        # A call through the wrapper also turns off any padding and truncation that tokenizer.json asks for.
        bare, framed = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
        self._backend: Any = _with_true_offsets(tokenizer.backend_tokenizer) if tokenizer.is_fast else None
        self._words = word_cache_for(self._backend) if tokenizer.is_fast else None
        at = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), 0)
        self._opening = framed[:at]
        self._own_closing = framed[at + len(bare) :]
        self._closing = self._own_closing or [tokenizer.eos_token_id] * (tokenizer.eos_token_id is not None)
        added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        special = (added | set(tokenizer.all_special_tokens)) - set(own_tokens)
        self._special = re.compile("|".join(map(re.escape, sorted(special))) or "(?!)")

    def has_special_text(self, text: str) -> bool:
        return bool(self._special.search(text))

    def encode(self, text: str, spans: list[Span]) -> tuple[np.ndarray, np.ndarray]:
        """The ids, with nothing added, and for each whether it overlaps a span."""
        _check_unicode(text)
        spans = [(start, end) for start, end in spans if start < end]
        if self._backend is None:
            ids, ranges = self._without_offsets(text, spans)
        elif self._words is None or not text:
            ids, ranges = self._at_once(text, spans)
        else:
            ids, ranges = self._by_word(text, spans, self._words)
        supervised = np.zeros(len(ids), bool)
        for first, last in ranges:
            supervised[first:last] = True
        return ids, supervised

    def encode_framed(self, text: str) -> np.ndarray:
        """As the tokenizer itself would: between its own special tokens, such as [CLS] and [SEP]."""
        return np.concatenate([self._opening, self.encode(text, [])[0], self._own_closing]).astype(np.int32)

    def encode_document(self, text: str, trained_from: int) -> tuple[np.ndarray, np.ndarray]:
        """Text outside a chat gets the tokenizer's start token and an end token, unless it brings its own."""
        ids, supervised = self.encode(text, [(trained_from, len(text) + 1)])
        opening = [] if ids[: len(self._opening)].tolist() == self._opening else self._opening
        closing = [] if ids[len(ids) - len(self._closing) :].tolist() == self._closing else self._closing
        supervised = np.concatenate([np.full(len(opening), trained_from == 0), supervised, np.ones(len(closing), bool)])
        return np.concatenate([opening, ids, closing]).astype(np.int32), supervised

    def _at_once(self, text: str, spans: list[Span]) -> tuple[np.ndarray, list[Span]]:
        encoding = self._backend.encode(text, add_special_tokens=False)
        return np.array(encoding.ids, np.int32), [_tokens_in(encoding, start, end) for start, end in spans]

    def _by_word(self, text: str, spans: list[Span], cache: WordCache) -> tuple[np.ndarray, list[Span]]:
        words = cache.split(text)
        ids = list(map(cache.__getitem__, words))
        starts = list(accumulate(map(len, words), initial=0))
        sizes = list(accumulate(map(len, ids), initial=0))

        def around(character: int, start: int, end: int) -> Span:
            """The span's tokens, as far as the word that holds the character can tell."""
            index = min(bisect.bisect_right(starts, character), len(words)) - 1
            first, last = _tokens_in(cache.encoding(words[index]), start - starts[index], end - starts[index])
            return sizes[index] // 4 + first, sizes[index] // 4 + last

        ranges = [(around(start, start, end)[0], around(end - 1, start, end)[1]) for start, end in spans]
        return np.frombuffer(b"".join(ids), np.int32), ranges

    def _without_offsets(self, text: str, spans: list[Span]) -> tuple[np.ndarray, list[Span]]:
        """A tokenizer written in Python gives none, so the text before each boundary is encoded too."""

        def ids_until(end: int) -> list[int]:
            return self._tokenizer(text[:end], add_special_tokens=False, verbose=False)["input_ids"]

        ids = ids_until(len(text))
        return np.array(ids, np.int32), [(shared_length(ids_until(a), ids), len(ids_until(b))) for a, b in spans]


def _with_true_offsets(backend: Any) -> Any:
    """A copy without the post-processor, which trims spaces from offsets and so hides which span a space is in."""
    bare = copy.deepcopy(backend)
    bare.post_processor, bare.encode_special_tokens = None, backend.encode_special_tokens
    return bare


def _tokens_in(encoding: Any, start: int, end: int) -> Span:
    tokens, characters = range(len(encoding)), encoding.token_to_chars
    return (
        bisect.bisect_right(tokens, start, key=lambda token: characters(token)[1]),
        bisect.bisect_left(tokens, end, key=lambda token: characters(token)[0]),
    )


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(
            f"the text near {excerpt(text[max(error.start - 20, 0) : error.end + 20])} has a byte that is not valid "
            "in the file's encoding, or half of an escaped character. Mend it, and save the file as UTF-8."
        ) from None
