"""Tokenising texts, and mapping spans of characters to spans of tokens."""

import bisect
import copy
import re
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from ftkit.data.chat.markers import TAG
from ftkit.data.chat.spans import Span
from ftkit.data.encoding.special_text import QUOTE, SpecialText, reading_quotes
from ftkit.data.encoding.word_cache import WordCache, word_cache_for
from ftkit.data.formats.values import shared_length
from ftkit.data.rows import MAX_TEXT_BYTES, BadRow, excerpt

_TAG = re.compile(TAG)


class _Tokens(NamedTuple):
    """A text's token ids, and how they lie on its characters."""

    ids: np.ndarray
    ranges: list[Span]  # for each span of characters, the tokens that overlap it
    straddles: Callable[[int], bool]  # whether one token holds both this character and the one before


class TextEncoder:
    """Tokenises texts for one tokenizer. Its methods return int32 ids and a boolean loss mask, both [length]."""

    def __init__(self, tokenizer: Any, own_tokens: Collection[str]) -> None:
        """Learn which tokens the tokenizer puts around a text. `own_tokens` are those of `dataset.added_tokens`."""
        self._tokenizer, self.special = tokenizer, SpecialText(tokenizer, own_tokens)
        # A call through the wrapper also turns off any padding and truncation that tokenizer.json asks for.
        bare, framed = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
        self._backend: Any = _with_true_offsets(tokenizer.backend_tokenizer) if tokenizer.is_fast else None
        self._words = word_cache_for(self._backend) if tokenizer.is_fast else None
        at = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), 0)
        self._opening = framed[:at]
        self._own_closing = framed[at + len(bare) :]
        self._closing = self._own_closing or [tokenizer.eos_token_id] * (tokenizer.eos_token_id is not None)

    def encode(self, text: str, spans: list[Span], prompt_ends: Sequence[int] = ()) -> tuple[np.ndarray, np.ndarray]:
        """Return a text's ids, with nothing added, and for each whether it overlaps one of the `spans` of characters.

        No token reaches across one of the `prompt_ends`, since the model is sent the prompt's own tokens and must go on
        from those. An answer that begins with a tag is the template's text, and is left as it is.
        """
        check_text(text)
        tokens = self._tokens(text, spans)
        cuts = [at for at in prompt_ends if 0 < at < len(text) and tokens.straddles(at) and not _TAG.match(text, at)]
        return self._in_pieces(text, spans, cuts) if cuts else (tokens.ids, _supervised(tokens))

    def tokens_until(self, text: str, ends: Sequence[int]) -> list[int]:
        """Return, for each of these positions in the text, the number of tokens that begin before it."""
        return [last for _, last in self._tokens(text, [(0, end) for end in ends]).ranges]

    def encode_framed(self, text: str) -> np.ndarray:
        """Return a text's ids between the tokenizer's own special tokens, such as [CLS] and [SEP]."""
        return np.concatenate([self._opening, self.encode(text, [])[0], self._own_closing]).astype(np.int32)

    def encode_document(self, text: str, trained_from: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Encode text outside a chat. It gets the tokenizer's start token and an end token, unless it has them."""
        return self._as_document(*self.encode(text, [(trained_from, len(text) + 1)]), trained_from == 0)

    def encode_opening(self, text: str) -> np.ndarray:
        """Return the ids of a text that is to be continued: with what opens a document, and without what closes it."""
        bare, framed = self.encode(text, [])[0].tolist(), self.encode_document(text)[0].tolist()
        start = next(place for place in range(len(framed)) if framed[place : place + len(bare)] == bare)
        return np.array(framed[: start + len(bare)], np.int32)

    def encode_continuation(self, prompt: str, completion: str, train_prompt: bool) -> tuple[np.ndarray, np.ndarray]:
        """Encode a document that is made of the prompt's own tokens and then the completion's."""
        text = prompt + self.special.quote_completion(completion)
        spans = [(0 if train_prompt else len(prompt), len(text) + 1)]
        (ids, supervised), sent = self.encode(text, spans), self.encode(prompt, [])[0]
        if not np.array_equal(ids[: len(sent)], sent):
            ids, supervised = self._in_pieces(text, spans, [len(prompt)])
        return self._as_document(ids, supervised, train_prompt)

    def _as_document(self, ids: np.ndarray, supervised: np.ndarray, whole: bool) -> tuple[np.ndarray, np.ndarray]:
        """Add the start and end tokens that are missing. The start token is trained only if the `whole` is."""
        opening = [] if ids[: len(self._opening)].tolist() == self._opening else self._opening
        closing = [] if ids[len(ids) - len(self._closing) :].tolist() == self._closing else self._closing
        supervised = np.concatenate([np.full(len(opening), whole), supervised, np.ones(len(closing), bool)])
        return np.concatenate([opening, ids, closing]).astype(np.int32), supervised

    def _in_pieces(self, text: str, spans: list[Span], cuts: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Encode the text between the `cuts` piece by piece."""
        ids, supervised = [], []
        for start, stop in pairwise([0, *cuts, len(text)]):
            piece = text[start:stop]
            lead, skipped = self._lead_for(piece) if start else ("", 0)
            inside = [(max(a, start) - start + len(lead), min(b, stop) - start + len(lead)) for a, b in spans]
            tokens = self._tokens(lead + piece, inside)
            ids.append(tokens.ids[skipped:])
            supervised.append(_supervised(tokens)[skipped:])
        return np.concatenate(ids), np.concatenate(supervised)

    def _lead_for(self, piece: str) -> tuple[str, int]:
        """Return a text to put before a piece that continues another, and its number of tokens, which are dropped.

        SentencePiece puts a space before the first word of whatever it is given. Here the lead gets that space.
        """
        if self._tokenizer.decode(self._tokens("a", []).ids.tolist() * 2) != "aa":
            for lead in ("\n", "0", "|"):
                alone, together = self._tokens(lead, []).ids, self._tokens(lead + piece, []).ids
                if len(alone) and np.array_equal(together[: len(alone)], alone):
                    return lead, len(alone)
        return "", 0

    def _tokens(self, text: str, spans: list[Span]) -> _Tokens:
        """Tokenise a text in the quickest way that this tokenizer allows."""
        spans = [(start, end) for start, end in spans if start < end]
        if QUOTE in text:
            tokens = (
                _at_once(self._quoting_backend, text, spans) if self._backend else self._without_offsets(text, spans)
            )
            self.special.check_stayed_text(text, tokens.ids)
            return tokens
        if self._backend is None:
            return self._without_offsets(text, spans)
        return (
            _by_word(self._words, text, spans)
            if self._words is not None and text
            else _at_once(self._backend, text, spans)
        )

    @cached_property
    def _quoting_backend(self) -> Any:
        return reading_quotes(self._backend)

    def _without_offsets(self, text: str, spans: list[Span]) -> _Tokens:
        """Tokenise with a Python tokenizer, which gives no offsets: the text before each boundary is encoded too."""

        def ids_until(end: int) -> list[int]:
            pieces = self._tokenizer(text[:end].split(QUOTE), add_special_tokens=False, verbose=False)["input_ids"]
            return [token for piece in pieces for token in piece]

        def straddles(character: int) -> bool:
            before = ids_until(character)
            return before != ids[: len(before)]

        ids = ids_until(len(text))
        ranges = [(shared_length(ids_until(start), ids), len(ids_until(end))) for start, end in spans]
        return _Tokens(np.array(ids, np.int32), ranges, straddles)


def _at_once(backend: Any, text: str, spans: list[Span]) -> _Tokens:
    """Tokenise a text in one call of the `tokenizers` backend."""
    encoding = backend.encode(text, add_special_tokens=False)
    ranges = [_tokens_in(encoding, start, end) for start, end in spans]
    return _Tokens(np.array(encoding.ids, np.int32), ranges, lambda character: _straddles(encoding, character))


def _by_word(cache: WordCache, text: str, spans: list[Span]) -> _Tokens:
    """Tokenise a text from the word cache. Offsets are computed only for the words in which a span starts or ends."""
    words = cache.split(text)
    ids = list(map(cache.__getitem__, words))
    starts = list(accumulate(map(len, words), initial=0))
    sizes = list(accumulate(map(len, ids), initial=0))

    def word_at(character: int) -> int:
        return min(bisect.bisect_right(starts, character), len(words)) - 1

    def around(character: int, start: int, end: int) -> Span:
        """Return the span's tokens, as far as the word that holds the character can tell."""
        index = word_at(character)
        first, last = _tokens_in(cache.encoding(words[index]), start - starts[index], end - starts[index])
        return sizes[index] // 4 + first, sizes[index] // 4 + last

    def straddles(character: int) -> bool:
        index = word_at(character)
        return character > starts[index] and _straddles(cache.encoding(words[index]), character - starts[index])

    ranges = [(around(start, start, end)[0], around(end - 1, start, end)[1]) for start, end in spans]
    return _Tokens(np.frombuffer(b"".join(ids), np.int32), ranges, straddles)


def _straddles(encoding: Any, character: int) -> bool:
    token = encoding.char_to_token(character)
    return token is not None and encoding.token_to_chars(token)[0] < character


def _supervised(tokens: _Tokens) -> np.ndarray:
    supervised = np.zeros(len(tokens.ids), bool)
    for first, last in tokens.ranges:
        supervised[first:last] = True
    return supervised


def _with_true_offsets(backend: Any) -> Any:
    """Copy a backend without its post-processor, which trims spaces from offsets and so hides their span."""
    bare = copy.deepcopy(backend)
    bare.post_processor, bare.encode_special_tokens = None, backend.encode_special_tokens
    return bare


def _tokens_in(encoding: Any, start: int, end: int) -> Span:
    """Return the range of the tokens that overlap a span of characters."""
    tokens, characters = range(len(encoding)), encoding.token_to_chars
    return (
        bisect.bisect_right(tokens, start, key=lambda token: characters(token)[1]),
        bisect.bisect_left(tokens, end, key=lambda token: characters(token)[0]),
    )


def check_text(text: str) -> None:
    """Raise `BadRow` for a text that is not valid Unicode, or too large to tokenise."""
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        raise BadRow(
            f"the text near {excerpt(text[max(error.start - 20, 0) : error.end + 20])} has half of an escaped "
            "character, or a byte that is no character. Mend it."
        ) from None
    if size > MAX_TEXT_BYTES:
        raise BadRow(f"the row's text is longer than {MAX_TEXT_BYTES >> 20} MiB in UTF-8. Split it.")
