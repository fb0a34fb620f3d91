"""The built-in scorers. Each compares an answer with its reference, and gives 0 to 1, or None if it does not apply."""

import json
import re
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

from ftkit.scorers.tool_calls import find_calls, frozen_json

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han, which are written without spaces
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_FENCED = re.compile(r"```[a-zA-Z]*\s(.*)```", re.DOTALL)
_NUMBER = re.compile(
    r"(?P<minus>(?<![0-9A-Za-z)\]])[-\u2212]\\?[$€£]?)?"
    r"(?P<value>[0-9]{1,3}(?:,[0-9]{3}){1,20}(?![0-9])(?:\.[0-9]{1,60})?|[0-9]{1,60}(?:\.[0-9]{1,60})?|(?<![\w.])\.[0-9]{1,60})"
    r"(?:[eE](?P<exponent>[-+]?[0-9]{1,3})(?![0-9]))?(?:/(?P<divisor>[1-9][0-9]{0,60}))?"
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?[0-9]+)\}\{([0-9]+)\}")
_MARKS_OF_THE_RESULT = ("####", "\\boxed", "<answer>")


def exact_match(answer: str, reference: str) -> float | None:
    """1 if the two texts are equal, apart from the white space around them."""
    return float(answer.strip() == reference.strip())


def token_f1(answer: str, reference: str) -> float | None:
    """The F1 score of the two texts' words, whatever their case, order and punctuation."""
    ours, theirs = (Counter(_WORD.findall(_after_reasoning(text).casefold())) for text in (answer, reference))
    if not theirs:
        return exact_match(answer, reference)
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def json_match(answer: str, reference: str) -> float | None:
    """1 if the answer is JSON with the reference's value, whatever its spacing and the order of its keys."""
    expected = _json_value(reference)
    return None if expected is None else float(_json_value(answer) == expected)


def tool_calls(answer: str, reference: str) -> float | None:
    """1 if the answer makes the reference's tool calls, in any order, and no others."""
    ours, theirs = (Counter(find_calls(_after_reasoning(text))) for text in (answer, reference))
    return float(ours == theirs)


def final_number(answer: str, reference: str) -> float | None:
    """1 if the two texts end on the same number."""
    expected = _final_number(reference)
    return None if expected is None else float(_final_number(answer) == expected)


BUILT_IN: dict[str, Callable[[str, str], float | None]] = {
    function.__name__: function for function in (exact_match, token_f1, json_match, tool_calls, final_number)
}


def applies_to(name: str, reference: str) -> bool:
    """Return whether a reference has what a scorer looks for. A scorer that finds it in none would say nothing."""
    if name == "tool_calls":
        return bool(find_calls(_after_reasoning(reference)))
    return BUILT_IN[name](reference, reference) is not None


def _after_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


def _json_value(text: str) -> object | None:
    """Return the value of a text that is JSON, bare or in a Markdown code block, in a form that compares strictly."""
    text = _after_reasoning(text)
    fenced = _FENCED.fullmatch(text)
    try:
        return frozen_json(json.loads(fenced[1] if fenced else text))
    except (ValueError, RecursionError):
        return None


def _final_number(text: str) -> Fraction | None:
    """Return the first number after a mark such as GSM8K's `####`, or else the text's last number."""
    text = _LATEX_FRACTION.sub(r"\1/\2", _after_reasoning(text)).replace("{,}", ",")
    marked = max(map(text.rfind, _MARKS_OF_THE_RESULT))
    is_heading = marked >= 0 and text.startswith("####", marked) and "\n" in text[marked:]  # in Markdown
    found = _NUMBER.search(text, marked) if marked >= 0 and not is_heading else None
    if found is None and not (numbers := list(_NUMBER.finditer(text))):
        return None
    found = found or numbers[-1]
    value = Fraction(Decimal(f"{found['value'].replace(',', '')}e{found['exponent'] or 0}"))
    return (-value if found["minus"] else value) / int(found["divisor"] or 1)
