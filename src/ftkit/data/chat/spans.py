"""A chat's rendering, and the characters in it that the model would have generated.

An answer's span starts where the generation prompt ends and runs through the end-of-turn token. It is found in the
rendering of the whole chat, so it holds when a template rewrites earlier turns.
"""

import bisect
import re
from dataclasses import dataclass
from itertools import accumulate

from ftkit.data import remarks
from ftkit.data.chat.frame import learn_frame, shared_start
from ftkit.data.chat.markers import Located, edges, mark, unmark
from ftkit.data.chat.messages import Message, text_of
from ftkit.data.chat.template import Template, Tools
from ftkit.data.rows import BadRow

Span = tuple[int, int]
_REMEMBERED = 512
_THOUGHT = re.compile(r"<think>(.*?)</think>", re.DOTALL)
_OTHER_TEMPLATE = "Choose a template that supports it with dataset.chat_template."


@dataclass
class Rendered:
    text: str
    spans: dict[int, Span]  # by the index of the assistant's message
    remarks: set[str]


@dataclass(frozen=True)
class _Pattern:
    """How a template lays out plain chats with a given run of roles."""

    between: list[str]  # its own text before, between and after the messages' texts
    margins: dict[int, tuple[int, int]]  # how far each span reaches before and after its message's text
    remarks: frozenset[str]


class SpanFinder:
    def __init__(self, template: Template, end_token: str | None) -> None:
        self._template, self._frame = template, learn_frame(template, end_token)
        self._patterns: dict[tuple[str, ...], _Pattern | None] = {}
        self._prompts: dict[tuple[str, str, bool], str] = {}

    def render(self, messages: list[Message], tools: Tools) -> Rendered:
        text = self._template.render(messages, tools)
        return (None if tools else self._by_pattern(messages, text)) or self.by_markers(messages, tools, text)

    def opening_of(self, index: int, messages: list[Message], tools: Tools, text: str) -> int:
        """Where a message's turn begins; where its text does, if the template folds it into the one before."""
        if index == 0:
            return 0
        own_text = unmark(self._template.render(mark(messages), tools)).starts.get(index, len(text))
        try:
            before = self._template.render(messages[:index], tools)
        except BadRow:
            return own_text
        holds_earlier = text.startswith(before) and text_of(messages[index - 1]).strip() in before
        return len(before) if holds_earlier else own_text

    def _by_pattern(self, messages: list[Message], text: str) -> Rendered | None:
        """Saves the second rendering when the text is just the messages' texts set into a known pattern."""
        texts = [message["content"] for message in messages]
        if not all(len(message) == 2 for message in messages) or not all(map(_is_plain, texts)):
            return None
        roles = tuple(message["role"] for message in messages)
        if roles not in self._patterns and len(self._patterns) < _REMEMBERED:
            self._patterns[roles] = self._learn_pattern(roles)
        if (pattern := self._patterns.get(roles)) is None:
            return None
        pieces = [piece for pair in zip(pattern.between, [*texts, ""], strict=True) for piece in pair]
        if "".join(pieces) != text:
            return None
        ends = list(accumulate(map(len, pieces)))
        spans = {i: (ends[2 * i] - before, ends[2 * i + 1] + after) for i, (before, after) in pattern.margins.items()}
        return Rendered(text, spans, set(pattern.remarks))

    def _learn_pattern(self, roles: tuple[str, ...]) -> _Pattern | None:
        messages = [{"role": role, "content": "x"} for role in roles]
        try:
            found = unmark(self._template.render(mark(messages)))
            rendered = self.by_markers(messages, None, found.text)
            cuts = [0, *(cut for i in range(len(roles)) for cut in (found.starts[i], found.ends[i])), len(found.text)]
        except (BadRow, KeyError):
            return None
        between = [found.text[start:end] for start, end in zip(cuts[::2], cuts[1::2], strict=True)]
        margins = {i: (found.starts[i] - start, end - found.ends[i]) for i, (start, end) in rendered.spans.items()}
        return _Pattern(between, margins, frozenset(rendered.remarks))

    def by_markers(self, messages: list[Message], tools: Tools, text: str) -> Rendered:
        marked = mark(messages)
        found = unmark(self._template.render(marked, tools))
        if found.text != text:
            raise BadRow(
                "the chat template rewrites this chat's texts in a way that hides where the assistant's turns are. "
                "Choose another dataset.chat_template."
            )
        rendered = Rendered(text, {}, _left_out(messages, marked, tools, found))
        # Where the texts of users and tools begin: no answer reaches across one.
        walls = sorted(
            at - len(edges(text_of(messages[i]))[0].lstrip())
            for i, at in found.starts.items()
            if not _answers(messages[i])
        )
        for index in (index for index, message in enumerate(messages) if _answers(message)):
            start = self._start(index, messages, marked, tools, found, rendered.spans)
            wall = bisect.bisect_left(walls, start)
            limit = walls[wall] if wall < len(walls) else len(text)
            end = self._end(index, messages, found, start, limit)
            if not start <= found.ends.get(index, start) <= limit:
                raise BadRow(f"the chat template moves message {index + 1} out of its place. {_OTHER_TEMPLATE}")
            rendered.spans[index] = (start, end)
            rendered.remarks |= _check_answer(index, messages, text[start:end])
        if _answers(messages[-1]) and not self._frame.answer.last:
            rendered.remarks.add(remarks.NO_END_TOKEN)
        return rendered

    def _start(
        self,
        index: int,
        messages: list[Message],
        marked: list[Message],
        tools: Tools,
        found: Located,
        spans: dict[int, Span],
    ) -> int:
        text, header = found.text, self._frame.header
        own_text = found.starts.get(index, found.ends.get(index))
        if index - 1 in found.ends and index - 1 not in spans:
            prompt = self._prompt_after(index - 1, messages, marked, tools)
            # A template may put the results of several calls in another order.
            first = next((i + 1 for i in range(index - 1, -1, -1) if messages[i]["role"] != "tool"), 0)
            anchor = max(found.ends.get(i, 0) for i in range(min(first, index - 1), index))
            matched = prompt if text.startswith(prompt, anchor) else shared_start(prompt, text[anchor : anchor + 4096])
            quoted = len(edges(text_of(messages[index - 1]))[1].rstrip())
            start, search_from = anchor + len(matched), anchor + quoted
            if header in matched[quoted:]:
                return start
        else:
            start = search_from = spans[index - 1][1] if index - 1 in spans else 0
        following = [at for i, at in found.starts.items() if i > index and at >= start]
        at = text.find(header, search_from, min(following, default=len(text)) if own_text is None else own_text)
        if header and at >= 0:
            return at + len(header)
        if start == 0 and own_text is None:
            raise BadRow(f"the chat template does not show where message {index + 1} starts. {_OTHER_TEMPLATE}")
        return start or found.starts.get(index, 0)

    def _prompt_after(self, index: int, messages: list[Message], marked: list[Message], tools: Tools) -> str:
        """What stands between a message's second marker and the answer when the model is asked to generate."""
        key = (messages[index]["role"], edges(text_of(messages[index]))[1], bool(tools))
        if key not in self._prompts:
            asking = unmark(self._template.render(marked[: index + 1], tools, ask=True))
            if len(self._prompts) >= _REMEMBERED:
                self._prompts.clear()
            self._prompts[key] = asking.text[max(asking.ends.values(), default=len(asking.text)) :]
        return self._prompts[key]

    def _end(self, index: int, messages: list[Message], found: Located, start: int, limit: int) -> int:
        message, text = messages[index], found.text
        calls, is_last = "tool_calls" in message, index == len(messages) - 1
        closings = self._frame.call if calls else self._frame.answer
        written = start
        if index in found.ends:
            trail = edges(text_of(message))[1]
            written = found.ends[index] + len(shared_start(trail, text[found.ends[index] :][: len(trail) + 64]))
        if not is_last and _answers(messages[index + 1]):
            limit = min(limit, found.starts.get(index + 1, limit))
        for closing in (closings.last, closings.within) if is_last else (closings.within, closings.last):
            # Arguments have no markers and may quote the closing, so after a call the last one counts.
            at = text.rfind(closing, written, limit) if calls else text.find(closing.lstrip(), written, limit)
            if closing and at >= 0:
                return at + len(closing.lstrip())
        if is_last and (calls or index not in found.ends):
            return max(written, len(text[:limit].rstrip()))
        if calls and not _answers(messages[index + 1]):
            raise BadRow(
                f"the chat template does not show where the call in message {index + 1} ends. {_OTHER_TEMPLATE}"
            )
        return written


def _answers(message: Message) -> bool:
    return message["role"] == "assistant"


def _is_plain(text: str | list[str]) -> bool:
    """A text that starts with a tag or a space may continue the generation prompt, as `<think>` does."""
    return isinstance(text, str) and text[:1] not in "<[ \t\n" and "</think>" not in text


def _left_out(messages: list[Message], marked: list[Message], tools: Tools, found: Located) -> set[str]:
    noted = set()
    for index, message in enumerate(messages):
        if index in found.ends or index in found.starts or marked[index] is message:
            continue
        if message["role"] in ("system", "developer"):
            noted.add(remarks.SYSTEM_LEFT_OUT)
        elif "tool_calls" in message:
            noted.add(remarks.TEXT_LEFT_OUT)
        elif not (_answers(message) and text_of(message).rstrip().endswith("</think>")):
            raise BadRow(f"the chat template leaves out message {index + 1} ({message['role']}). {_OTHER_TEMPLATE}")
    for tool in tools or ():
        name = tool["function"].get("name") if isinstance(tool.get("function"), dict) else tool.get("name")
        calls = sum(call["function"]["name"] == name for message in messages for call in message.get("tool_calls", ()))
        if isinstance(name, str) and found.text.count(name) <= calls:
            noted.add(remarks.TOOLS_LEFT_OUT)
    return noted


def _check_answer(index: int, messages: list[Message], written: str) -> set[str]:
    message, noted = messages[index], set()
    for call in message.get("tool_calls", ()):
        if (name := call["function"]["name"]) not in written:
            raise BadRow(f"the chat template leaves out the call of {name} in message {index + 1}. {_OTHER_TEMPLATE}")
    inline = _THOUGHT.search(text_of(message)) if "</think>" in text_of(message) else None
    reasoning = message.get("reasoning_content") or (inline[1] if inline else "")
    if reasoning.strip() not in written:
        noted.add(remarks.ALL_REASONING if index == len(messages) - 1 else remarks.EARLIER_REASONING)
    return noted
