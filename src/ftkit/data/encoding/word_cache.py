"""A cache of token ids by word, for tokenizers that treat every word alike wherever it stands.

A byte-level tokenizer spends most of its time finding words and tracking their offsets, and most words recur. So the
text is cut where the tokenizer would cut it too, and the tokenizer sees each distinct word once. The ids are the same
as for the whole text.
"""

import json
import re
import string
from array import array
from functools import lru_cache
from typing import Any

_MAX_WORDS, _MAX_WORD_LENGTH = 200_000, 100
_FOLLOWERS = ("a", "A", "1", ".", "'s", " a", "\n", "é", "字", "")
_PROBE = "".join(
    [f"{end}{end} {after}" for end in map(chr, range(33, 127)) for after in _FOLLOWERS]
    + [f"{end}{mark}{after}" for end in "sA1" for mark in string.punctuation for after in _FOLLOWERS]
)


class WordCache(dict[str, bytes]):
    """Maps a word to its ids, as the bytes of int32 values. It is a dict, so that a hit runs no Python code."""

    def __init__(self, backend: Any) -> None:
        super().__init__()
        self._backend = backend
        # A cut goes before a space that follows visible ASCII, and before punctuation that follows a letter or digit,
        # unless it could fall inside an added token or a contraction.
        added = " ".join(token.content for token in backend.get_added_tokens_decoder().values())
        binding = {"'", *re.findall(r"(?<=[0-9A-Za-z]).", added)}
        marks = re.escape("".join(mark for mark in string.punctuation if mark not in binding) or " ")
        self.split = re.compile(
            rf"(?s).[^ {marks}]*+(?:(?:(?<![!-~]) |(?<![0-9A-Za-z])[{marks}])[^ {marks}]*+)*+"
        ).findall
        self._short_encoding = lru_cache(maxsize=4096)(self._encode)

    def __missing__(self, word: str) -> bytes:
        """Tokenise a word that is not in the cache. A full cache is emptied, which bounds its memory."""
        ids = array("i", self._encode(word).ids).tobytes()
        if len(self) >= _MAX_WORDS:
            self.clear()
        if len(word) <= _MAX_WORD_LENGTH:
            self[word] = ids
        return ids

    def encoding(self, word: str) -> Any:
        """Return a word's encoding with offsets, for the few words in which a span starts or ends."""
        return self._short_encoding(word) if len(word) <= _MAX_WORD_LENGTH else self._encode(word)

    def _encode(self, word: str) -> Any:
        return self._backend.encode(word, add_special_tokens=False)


def word_cache_for(backend: Any) -> WordCache | None:
    """Return a cache for a `tokenizers` backend. None for one that may look across a cut, as SentencePiece does."""
    if type(backend.model).__name__ != "BPE" or backend.model.dropout or backend.pre_tokenizer is None:
        return None
    if backend.normalizer is not None and type(backend.normalizer).__name__ != "NFC":
        return None
    state = json.loads(backend.pre_tokenizer.__getstate__())
    if not all(map(_ignores_context, state.get("pretokenizers", [state]))):
        return None
    cache = WordCache(backend)
    for token in backend.get_added_tokens_decoder().values():
        if token.rstrip or token.single_word or len(cache.split(token.content)) > 1:
            return None

    def pieces(text: str) -> list[str]:
        return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)]

    return cache if pieces(_PROBE) == [piece for word in cache.split(_PROBE) for piece in pieces(word)] else None


def _ignores_context(step: dict[str, Any]) -> bool:
    """Return whether a step of the pre-tokenizer splits a word alike wherever it stands."""
    if step["type"] == "Split":
        # The usual patterns look ahead only after white space, where no cut falls.
        pattern = step["pattern"].get("Regex", "^").replace(r"\s+(?!\S)", "")
        return step["behavior"] == "Isolated" and not re.search(r"\(\?[<=!]|(?<![\[\\])[\^$]|\\[AZzbBG]", pattern)
    return step["type"] == "Digits" or (step["type"] == "ByteLevel" and not step["add_prefix_space"])
