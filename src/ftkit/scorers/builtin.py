"""The built-in scorers. Each compares an answer with its reference, and gives 0 to 1, or None if it does not apply."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable

from ftkit.scorers.final_result import final_result
from ftkit.scorers.reasoning import after_reasoning
from ftkit.scorers.tool_calls import find_calls, frozen_json

# Thai, Lao, Burmese, Khmer, kana and Han, which are written without spaces.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:(?<![^\s])-)?\d+(?:[.,]\d+)*(?![^\s.,\-{_UNSPACED}])|[^\s.,\-{_UNSPACED}]+")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_FENCED = re.compile(r"```[a-zA-Z]*\s(.*)```", re.DOTALL)


def exact_match(answer: str, reference: str) -> float | None:
    """1 if the two texts are equal, apart from the white space around them."""
    return float(answer.strip() == reference.strip())


def token_f1(answer: str, reference: str) -> float | None:
    """The F1 score of the two texts' words, whatever their case, order and punctuation."""
    ours, theirs = (Counter(_words(after_reasoning(text))) for text in (answer, reference))
    if not theirs:
        return exact_match(after_reasoning(answer), after_reasoning(reference))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def json_match(answer: str, reference: str) -> float | None:
    """1 if the answer is JSON with the reference's value, whatever its spacing and the order of its keys."""
    expected = _json_value(reference)
    return None if expected is None else float(_json_value(answer) == expected)


def tool_calls(answer: str, reference: str) -> float | None:
    """1 if the answer makes the reference's tool calls, in any order, and no others."""
    ours, theirs = (Counter(find_calls(after_reasoning(text))) for text in (answer, reference))
    says_nothing = bool(after_reasoning(reference)) and not after_reasoning(answer)
    return float(ours == theirs and not says_nothing)


def final_number(answer: str, reference: str) -> float | None:
    """1 if the two texts end on the same number, or on the same formula."""
    expected = final_result(after_reasoning(reference))
    return None if expected is None else float(final_result(after_reasoning(answer)) == expected)


BUILT_IN: dict[str, Callable[[str, str], float | None]] = {
    function.__name__: function for function in (exact_match, token_f1, json_match, tool_calls, final_number)
}


def applies_to(name: str, reference: str) -> bool:
    """Return whether a reference has what a scorer looks for. A scorer that finds it in none would say nothing."""
    if name == "tool_calls":
        return bool(find_calls(after_reasoning(reference)))
    return BUILT_IN[name](reference, reference) is not None


def _words(text: str) -> list[str]:
    """Split a text into words and numbers, or into characters where its script has no spaces.

    `\\w` would not do: it leaves out combining marks, and so the vowels of Hindi or Tamil.
    """
    text = _THOUSANDS.sub("", unicodedata.normalize("NFKC", text).casefold())
    return _WORD.findall(
        "".join(each if unicodedata.category(each)[0] in "LMN" or each in "_.,-" else " " for each in text)
    )


def _json_value(text: str) -> object | None:
    """Return the value of a text that is JSON, bare or in a Markdown code block, in a form that compares strictly."""
    text = after_reasoning(text)
    fenced = _FENCED.fullmatch(text)
    try:
        return frozen_json(json.loads(fenced[1] if fenced else text))
    except (ValueError, RecursionError):
        return None
