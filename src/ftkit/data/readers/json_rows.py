"""JSON Lines, JSON arrays and objects spread over several lines, told apart by their content."""

import json
import re
from collections.abc import Collection, Iterator
from typing import IO, Any

from ftkit.data.readers.opened import OpenedFile
from ftkit.data.rows import FENCE, MAX_NESTING, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, BadRow, Row, plain_name
from ftkit.errors import UserError

_BLOCK = 1 << 18
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_SCALAR = r'"(?:[^"\\]|\\.)*"|[\w.+-]+'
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
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, list | dict)]
        if not containers:
            return
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
    raise BadRow(TOO_DEEP)


def _cause(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 1]
    if found in ("'", "“", "”"):
        return f"it has {found} where JSON needs a straight double quote"
    if error.doc.startswith("```", error.pos):
        return FENCE
    if found in ("/", "#"):
        return "JSON has no comments"
    if found in ("}", "]") and error.doc[: error.pos].rstrip().endswith(","):
        return f"a comma stands before {found}"
    return error.msg.removesuffix(" at").removesuffix(" starting").lower() if found else "it ends too early"


def read_json(file: OpenedFile, known: Collection[str]) -> Iterator[Row]:
    head = file.text().read(_BLOCK).lstrip("\ufeff \t\n")
    return _lines(file) if _is_one_row_a_line(head) else _Document(file, known).rows()


def _is_one_row_a_line(head: str) -> bool:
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
    for number, line in enumerate(file.lines(), 1):
        # Joining files leaves byte-order marks between them; copying from an array leaves commas.
        if text := line if isinstance(line, BadRow) else line.strip().strip("\ufeff\x1a").removesuffix(","):
            yield Row(number, 0, text)


class _Document:
    """Values one after the other, or the items of an array, without holding the whole file in memory."""

    def __init__(self, file: OpenedFile, known: Collection[str]) -> None:
        self._file, self._known = file, known
        self._stream: IO[str] = file.text()
        self._buffer, self._at, self._line = "", 0, 1

    def rows(self) -> Iterator[Row]:
        self._peek()
        wrapper = _WRAPPER.match(self._buffer, self._at)
        if wrapper and plain_name(wrapper[1]) not in self._known:
            self._file.note(f'the rows are taken from its list "{wrapper[1]}"')
            self._advance(wrapper.end())
            yield from self._items()
            rest = self._buffer[self._at :] + self._stream.read(MAX_ROW_CHARACTERS)
            if re.search(r"\[\s*\{", rest):
                raise self._broken("another list of rows follows. Save each list as a file of its own")
            return
        while start := self._peek():
            if start == "[":
                yield from self._items()
            elif start == ",":
                self._advance(self._at + 1)
            else:
                yield Row(self._line, 0, self._value())

    def _items(self) -> Iterator[Row]:
        self._advance(self._at + 1)
        item = 0
        while self._peek() != "]":
            item += 1
            yield Row(self._line, item, self._value())
            if (following := self._peek()) == ",":
                self._advance(self._at + 1)
            elif following != "]":
                raise self._broken("a comma is missing between two rows" if following else "the file ends before its ]")
        self._advance(self._at + 1)

    def _value(self) -> str:
        while True:
            try:
                end = _DECODER.raw_decode(self._buffer, self._at)[1]
            except RecursionError:
                raise self._broken(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if unfinished and len(self._buffer) - self._at > MAX_ROW_CHARACTERS:
                    raise self._broken(TOO_LARGE) from None
                if unfinished and self._fill():
                    continue
                self._advance(error.pos)
                raise self._broken(f"this is not valid JSON: {_cause(error)}") from None
            except ValueError as error:
                raise self._broken(f"this is not valid JSON: {error}") from None
            if end - self._at > MAX_ROW_CHARACTERS:
                raise self._broken(TOO_LARGE)
            text = self._buffer[self._at : end]
            self._advance(end)
            return text

    def _peek(self) -> str:
        """The next character that is not space; nothing at the end of the file."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def _fill(self) -> bool:
        more = self._stream.read(max(_BLOCK, len(self._buffer) - self._at))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _broken(self, cause: str) -> UserError:
        """Past a fault in a document nobody knows where the next row starts, so this cannot be skipped."""
        return UserError(f"{self._file.name}:{self._line}: {cause.rstrip('.')}.")
