"""JSON Lines and JSON documents."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from ftkit.data.readers.opened import OpenedFile
from ftkit.data.rows import (
    FENCE,
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    BadRow,
    Row,
    plain_name,
    size_of,
)
from ftkit.errors import UserError

_HEAD = 1 << 18  # the characters that decide between JSON Lines and a document
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")
_SCALAR = r'"(?:[^"\\]|\\.)*"|[\w.+-]+'
# An object whose first list holds objects, such as {"version": 1, "data": [{...
_WRAPPER = re.compile(rf'\{{\s*(?:"[^"]*"\s*:\s*(?:{_SCALAR})\s*,\s*)*"([^"]*)"\s*:\s*(?=\[\s*\{{)')


class TypedFloat(float):
    """A number that remembers its spelling: as an answer, `1.50` is not `1.5`."""

    spelling: str


def _typed_float(spelling: str) -> float:
    number = TypedFloat(spelling)
    number.spelling = spelling
    return number


# Not strict: a raw tab inside a string can only mean a tab.
_DECODER = json.JSONDecoder(parse_float=_typed_float, strict=False)


def parse_json(text: str, subject: str = "the line") -> Any:
    """Parse one JSON value, or raise a `BadRow` that names the `subject` and the cause."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise BadRow(f"{subject} is not valid JSON at character {error.pos + 1}: {_cause(error)}.") from None
    except ValueError as error:
        raise BadRow(f"{subject} is not valid JSON: {error}.") from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        check_nesting(value)
    return value


def check_nesting(value: Any) -> None:
    """Raise `BadRow` for a value that is nested too deeply for the recursive code that reads it."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, list | dict)]
        if not containers:
            return
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
    raise BadRow(TOO_DEEP)


def _cause(error: json.JSONDecodeError) -> str:
    """Describe a syntax error, in plainer words for the mistakes that editing by hand leaves."""
    found = error.doc[error.pos : error.pos + 1]
    before = error.doc[max(error.pos - 200, 0) : error.pos].rstrip()
    if found in ("'", "“", "”"):
        return f"it has {found} where JSON needs a straight double quote"
    if error.doc.startswith("```", error.pos):
        return FENCE
    if found in ("/", "#"):
        return "JSON has no comments"
    if found in ("}", "]") and before.endswith(","):
        return f"a comma stands before {found}"
    if found in ("{", '"') and before.endswith(("}", '"')):
        return f"a comma is missing before {found}"
    return error.msg.removesuffix(" at").removesuffix(" starting").lower() if found else "it ends too early"


def read_json(file: OpenedFile, known: Collection[str]) -> Iterator[Row]:
    """Yield the rows of JSON Lines or of a JSON document. People give either one the other's suffix."""
    head = file.text().read(_HEAD).lstrip("\ufeff \t\n")
    if _is_one_row_a_line(head):
        return _lines(file)
    wrapper = _WRAPPER.match(head)
    return _document(file, is_wrapped=wrapper is not None and plain_name(wrapper[1]) not in known)


def _is_one_row_a_line(head: str) -> bool:
    """Return whether a file that begins with `head` is JSON Lines."""
    first, _, rest = head.partition("\n")
    second = rest.lstrip().partition("\n")[0]
    if not second:
        return not head.startswith("[") and not _WRAPPER.match(head)
    if head.startswith("["):  # an array, unless each line is a whole list of messages
        return first.rstrip().endswith("]") and second.startswith("[")
    # The first line alone cannot decide, since it may be a broken row.
    whole_row_follows = second.startswith("{") and not first.rstrip().endswith("[")
    return whole_row_follows or first.rstrip().endswith("}") or not head.startswith("{")


def _lines(file: OpenedFile) -> Iterator[Row]:
    """Yield each line that is not blank, as text for a worker to parse."""
    for number, line in enumerate(file.lines(), 1):
        # Joining files leaves byte-order marks between them; copying from an array leaves commas.
        if text := line if isinstance(line, BadRow) else line.strip().strip("\ufeff\x1a").removesuffix(","):
            yield Row(number, 0, text)


def _document(file: OpenedFile, is_wrapped: bool) -> Iterator[Row]:
    """Yield the items of an array, or those of the one array that an object wraps, or else the values themselves."""
    item = 0
    for line, value in _values(file):
        if is_wrapped and isinstance(value, dict):
            value = _wrapped_rows(value, file)
        if not isinstance(value, list):
            yield Row(line, 0, _checked(value))
            continue
        for number, row in enumerate(value, 1):
            item, file.share = item + 1, number / len(value)
            yield Row(0, item, _checked(row))


def _values(file: OpenedFile) -> Iterator[tuple[int, Any]]:
    """Parse each top-level value whole, and yield it with its first line. `jq` writes several, one after the other."""
    file.check_size("Save it as JSON Lines, which may have any size: jq -c '.[]' FILE.json > FILE.jsonl")
    text, end, line, counted = file.text().read(), 0, 1, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except RecursionError:
            raise UserError(f"{file.name}:{line}: {TOO_DEEP}") from None
        except json.JSONDecodeError as error:
            raise UserError(f"{file.name}:{error.lineno}: this is not valid JSON: {_cause(error)}.") from None
        except ValueError as error:
            raise UserError(f"{file.name}:{line}: this is not valid JSON: {error}.") from None
        yield line, value


def _wrapped_rows(wrapper: dict[str, Any], file: OpenedFile) -> list[Any]:
    """Return the one list of rows in an object such as `{"version": 1, "data": [...]}`."""
    names = [
        name for name, value in wrapper.items() if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if len(names) != 1:
        raise UserError(f"{file.name} holds {len(names)} lists of rows. Save each list as a file of its own.")
    file.note(f'the rows are taken from its list "{names[0]}"')
    return list(wrapper[names[0]])


def _checked(value: Any) -> Any:
    """Return a parsed row as `Row.value` takes it, or a `BadRow` for one that is past a limit."""
    try:
        check_nesting(value)
    except BadRow as fault:
        return fault
    if size_of(value) > MAX_ROW_CHARACTERS:
        return BadRow(TOO_LARGE)
    return value if isinstance(value, dict) else json.dumps(value)
