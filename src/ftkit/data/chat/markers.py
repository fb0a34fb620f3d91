"""Finding where each message's text lands in a chat template's rendering.

The chat is rendered with markers around each text, which are then taken out. Searching the rendering instead would let
a message that quotes the template's own tokens move the spans.
"""

import re
from dataclasses import dataclass

from ftkit.data.chat.messages import Message, text_of

TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{1,40}\]"
# Only digits, so that changes of case and escaping leave them alone.
_STEM = "90417736258"
_MARKER = re.compile(rf"{_STEM}(\d{{5}})([01])")
_EMPTY = re.compile(r"\s*(?:<think>\s*)?(?:</think>\s*)?")
# Templates trim a text and test its ends for tags and commands such as /nothink, so markers stay inside those.
_LEAD = re.compile(rf"(?:\s|{TAG})*")
_TRAIL_REVERSED = re.compile(r"(?:\s|>[^<>\s]{1,60}<|\][A-Z_]{1,40}/?\[|kniht(?:_?on)?/)*")


@dataclass
class Located:
    """A rendering without its markers, and the characters at which they stood."""

    text: str
    starts: dict[int, int]  # by message; one whose marker the template dropped is absent
    ends: dict[int, int]


def edges(text: str) -> tuple[str, str]:
    """Return what stands before a text's first marker and after its second: white space, tags and commands."""
    lead = _LEAD.match(text)
    before = lead[0] if lead else ""
    if before == text:
        before = text.rstrip()
    trail = _TRAIL_REVERSED.match(text[len(before) :][::-1])
    return before, trail[0][::-1] if trail else ""


def mark(messages: list[Message]) -> list[Message]:
    """Return copies of the messages, with markers at the start and the end of each text."""
    return [_marked(message, index) for index, message in enumerate(messages)]


def _marked(message: Message, index: int) -> Message:
    """Return a message with a numbered marker at each end of its text."""
    # Templates write other things for an empty answer or system message, so a marker would change the rendering.
    if message["role"] not in ("user", "tool") and _EMPTY.fullmatch(text_of(message)):
        return message
    parts = [message["content"]] if isinstance(message["content"], str) else list(message["content"])
    end = len(parts[-1]) - len(edges(parts[-1])[1])
    parts[-1] = f"{parts[-1][:end]}{_STEM}{index:05}1{parts[-1][end:]}"
    start = len(edges(parts[0])[0])
    parts[0] = f"{parts[0][:start]}{_STEM}{index:05}0{parts[0][start:]}"
    return message | {"content": parts if len(parts) > 1 else parts[0]}


def unmark(marked: str) -> Located:
    """Remove the markers from a rendering, and note their positions."""
    pieces = _MARKER.split(marked)
    located, position = Located("".join(pieces[::3]), {}, {}), 0
    for text, index, is_end in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
        position += len(text)
        (located.ends if is_end == "1" else located.starts).setdefault(int(index), position)
    return located
