"""Finding the result of a calculation in a text: a number, however it is written, or else a formula."""

import re
from fractions import Fraction

_DIGITS = "[0-9]{1,60}"
_THOUSANDS = re.compile(r"(?<=[0-9])(?:\{,\}|,\\!|\\,|[\u2009\u202f])(?=[0-9]{3})")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\s*(?:\{(-?[0-9]+)\}|([0-9]))\s*(?:\{([0-9]+)\}|([0-9]))")
_POWER = r"\^\{?-?[0-9]\}?"  # of a unit, as in m/s^2 and cm^{3}
_SHORT_UNIT = rf" [mgshlLACJKNVW](?:/[sh])?(?:{_POWER})?"  # a longer one is a word
_NUMBER = re.compile(
    r"(?P<minus>(?<![0-9A-Za-z)\]])[-\u2212\u2013](?:\\?[$€£])?)?"
    rf"(?:(?P<whole>{_DIGITS}) (?=[0-9]{{1,3}}/[1-9]))?"  # of 2 1/2
    rf"(?:(?P<grouped>[1-9][0-9]{{0,2}}(?:,[0-9]{{3}}){{1,20}}(?![0-9])(?:\.{_DIGITS})?)"
    rf"|(?P<plain>{_DIGITS}(?:\.{_DIGITS}|(?<![0-9],[0-9]),[0-9]{{1,2}}(?!,?[0-9]))?|(?<![\w.])\.{_DIGITS}))"
    r"(?:(?:[eE]|\s*(?:\\times|\\cdot|[\u00d7x*])\s*10\^\{?)(?P<exponent>[-+]?[0-9]{1,3})(?![0-9])\}?"
    r"|\^\{?(?P<power>-?[0-9]{1,2})(?![0-9])\}?)?"
    r"(?:/(?P<divisor>[1-9][0-9]{0,60}))?"
)
# Each is followed by the result. A `####` above further lines is a heading in Markdown, unless it has a number alone.
_MARK = re.compile(r"\\boxed\s*\{|<answer>|####(?=[^\n]*\Z|[^\w\n]*[0-9][0-9,./]*[^\w\n]*\n)")
_DECORATION = re.compile(
    rf"\\(?:text|mbox|mathrm)\s*\{{[^{{}}0-9]*\}}(?:{_POWER})?"  # a unit
    r"|\^\{?\\circ\}?|\\(?:left|right|textbf|mathbf|text)(?![a-z])|\\[^A-Za-z{}]|[$%]"
)
_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2}|[^\W\x00-\x7f]{2}")  # and no command of LaTeX's


def final_result(text: str) -> Fraction | str | None:
    """Return the value after the last mark such as GSM8K's `####`, or else the text's last number.

    A formula in its place, such as `2\\sqrt{3}` or `(1, 2)`, is returned as text: one of its numbers is not its value.
    """
    text = _LATEX_FRACTION.sub(_as_quotient, _THOUSANDS.sub(",", text))
    marks = list(_MARK.finditer(text))
    stated = (_marked_by(marks[-1]) if marks else text).rpartition("=")[2]
    if (formula := _as_formula(stated, is_boxed=bool(marks) and "boxed" in marks[-1][0])) is not None:
        return formula
    if marks and (first := _NUMBER.search(stated)):
        return _value(first)
    numbers = list(_NUMBER.finditer(re.sub(rf"(?<=[A-Za-z}}]){_POWER}", "", text)))
    return _value(numbers[-1]) if numbers else None


def _as_quotient(fraction: re.Match[str]) -> str:
    """Write LaTeX's fraction with a slash, and apart from a whole number before it."""
    follows_digit = fraction.string[: fraction.start()][-1:].isdecimal()
    return " " * follows_digit + "/".join(filter(None, fraction.groups()))


def _marked_by(mark: re.Match[str]) -> str:
    """Return the text from a mark to its closing brace, its closing tag or the end of its line."""
    rest = mark.string[mark.end() :]
    if "boxed" not in mark[0]:
        return rest.partition("\n" if mark[0] == "####" else "</answer>")[0]
    depth = 1
    for place, character in enumerate(rest):
        if not (depth := depth + (character == "{") - (character == "}")):
            return rest[:place]
    return rest


def _as_formula(text: str, is_boxed: bool) -> str | None:
    """Return a formula without its spaces and units. None for a number, for words, and for a text with no number."""
    bare = _DECORATION.sub("", text).strip()
    is_mathematics = is_boxed or re.search(r"[\\^]|\A[(\[].*,", bare)
    if not is_mathematics or _WORD.search(bare) or not re.search("[0-9]", bare):
        return None
    if re.fullmatch(rf"[{{\s]*(?:{_NUMBER.pattern})(?:{_SHORT_UNIT})?[^\w\\^]*", bare):
        return None
    return re.sub(r"[\s{}]", "", re.sub(r"\\[dt]frac", r"\\frac", bare).replace("}{", "/"))


def _value(number: re.Match[str]) -> Fraction:
    """Return the value of a match of `_NUMBER`. A comma that cannot part thousands is a decimal comma."""
    digits = number["grouped"].replace(",", "") if number["grouped"] else number["plain"].replace(",", ".")
    value = Fraction(f"{digits}e{number['exponent'] or 0}")
    value = (value and value ** int(number["power"] or 1)) / int(number["divisor"] or 1) + int(number["whole"] or 0)
    return -value if number["minus"] else value
