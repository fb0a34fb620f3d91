"""Rendering a chat, and finding the characters in it that the model would have generated.

An answer's span starts where the generation prompt ends, and runs through the end-of-turn token. It is found in the
rendering of the whole chat, so it holds when a template rewrites earlier turns.
"""

import bisect
import re
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from ftkit.data.chat.frame import Closing, learn_frame, shared_start
from ftkit.data.chat.markers import Located, edges, mark, unmark
from ftkit.data.chat.messages import Message, text_of
from ftkit.data.chat.template import Template, Tools
from ftkit.data.rows import BadRow

Span = tuple[int, int]
_REMEMBERED = 512
_THOUGHT = re.compile(r"<think>(.*?)</think>", re.DOTALL)
OTHER_TEMPLATE = "Choose a template that writes it, such as dataset.chat_template=builtin:tools."


class Rendered(NamedTuple):
    """A chat as the template writes it, and where its answers are."""

    text: str
    spans: dict[int, Span]  # by the index of the assistant's message
    lost: dict[int, str]  # likewise, what the template left out of an answer: its `reasoning` or its `text`


@dataclass(frozen=True)
class _Pattern:
    """How a template lays out plain chats with a given run of roles."""

    between: list[str]  # its own text before, between and after the messages' texts
    margins: dict[int, tuple[int, int]]  # how far each span reaches before and after its message's text


class SpanFinder:
    """Renders chats with one template, and finds each answer's span of characters.

    With `as_sent`, a chat's last answer follows the template's generation prompt even where the template's own
    rendering of the finished chat lacks part of that prompt.
    """

    def __init__(self, template: Template, end_token: str | None, as_sent: bool = False) -> None:
        self.template, self._frame, self._end_token = template, learn_frame(template, end_token), end_token or ""
        self._restores_prompt = as_sent and self._frame.prompt_goes_on
        self._patterns: dict[tuple[str, ...], _Pattern | None] = {}
        self._prompts: dict[tuple[str, str, bool], str] = {}
        self._keeps_history: dict[tuple[str, ...], bool] = {}

    def render(self, messages: list[Message], tools: Tools) -> Rendered:
        """Render a chat. An end token is added if it ends in an answer that the template leaves open."""
        text = self.template.render(messages, tools)
        rendered = (None if tools else self._by_pattern(messages, text)) or self.by_markers(messages, tools, text)
        if not _answers(messages[-1]):
            return rendered
        if not (closings := self._closings(messages[-1])).last:
            # GLM ends an answer by opening the next turn, with <|user|> or <|observation|>.
            start, end = rendered.spans[len(messages) - 1]
            text = text[:end] + (closings.within or self._end_token)
            rendered = Rendered(text, rendered.spans | {len(messages) - 1: (start, len(text))}, rendered.lost)
        return self._after_whole_prompt(messages, tools, rendered) if self._restores_prompt else rendered

    def _after_whole_prompt(self, messages: list[Message], tools: Tools, rendered: Rendered) -> Rendered:
        """Put back what the generation prompt has, and the rendering lacks, before a last answer without reasoning.

        DeepSeek-R1's prompt opens the reasoning, which the answer must then close, and Gemma 4's holds an empty one.
        """
        (start, end), text = rendered.spans[len(messages) - 1], rendered.text
        try:
            prompt = self.template.render(messages[:-1], tools, ask=True)
        except BadRow:  # the chat opens with this answer
            return rendered
        if text.startswith(prompt) or not prompt.startswith(text[:start]) or _reasoning_of(messages[-1]):
            return rendered
        answer = text[start:end]
        if prompt.rstrip().endswith("<think>"):
            answer = answer.lstrip().removeprefix("<think>").lstrip()
            if not answer.startswith("</think>"):
                answer = ("\n</think>\n\n" if prompt.endswith("\n") else "</think>") + answer
        spans = rendered.spans | {len(messages) - 1: (len(prompt), len(prompt) + len(answer))}
        return Rendered(prompt + answer + text[end:], spans, rendered.lost)

    def rendering_if_rewritten(self, messages: list[Message], tools: Tools, longer: Rendered) -> Rendered | None:
        """Render a chat that ends in an answer. None if `longer`, a continuation of it, begins with the same text."""
        try:
            is_templates_own = self._closings(messages[-1]).last and not self._restores_prompt
            if is_templates_own and longer.text.startswith(self.template.render(messages, tools)):
                return None
            own = self.render(messages, tools)
        except BadRow:  # some templates write a turn only once the next is there
            return None
        return None if longer.text.startswith(own.text[: own.spans[len(messages) - 1][1]]) else own

    def keeps_history(self, messages: list[Message], tools: Tools) -> bool:
        """Return whether a probe shows that in plain chats like this one, no turn changes when others follow it.

        That saves rendering the chat once for each answer.
        """
        roles = [message["role"] for message in messages]
        lead = tuple(roles[: len(roles) % 2])
        if tools or not _all_plain(messages) or roles[len(lead) :] != ["user", "assistant"] * (len(roles) // 2):
            return False
        if lead not in self._keeps_history:
            probe = [{"role": role, "content": "x"} for role in (*lead, *("user", "assistant") * 3)]
            whole = self.render(probe, None)
            rewritten = (self.rendering_if_rewritten(probe[:stop], None, whole) for stop in (-2, -4))
            self._keeps_history[lead] = not any(rewritten)
        return self._keeps_history[lead]

    def _closings(self, answer: Message) -> Closing:
        return self._frame.call if "tool_calls" in answer else self._frame.answer

    def opening_of(self, index: int, messages: list[Message], tools: Tools, text: str) -> int:
        """Return where a message's turn begins, or its text if the template folds it into the turn before."""
        if index == 0:
            return 0
        own_text = unmark(self.template.render(mark(messages), tools)).starts.get(index, len(text))
        try:
            before = self.template.render(messages[:index], tools)
        except BadRow:
            return own_text
        holds_earlier = text.startswith(before) and text_of(messages[index - 1]).strip() in before
        return len(before) if holds_earlier else own_text

    def _by_pattern(self, messages: list[Message], text: str) -> Rendered | None:
        """Find the spans without a second rendering, where the text is the messages set into a known pattern."""
        if not _all_plain(messages):
            return None
        texts = [message["content"] for message in messages]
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
        return Rendered(text, spans, {})

    def _learn_pattern(self, roles: tuple[str, ...]) -> _Pattern | None:
        """Render a probe chat with these roles, and keep what the template writes around its texts."""
        messages = [{"role": role, "content": "x"} for role in roles]
        try:
            found = unmark(self.template.render(mark(messages)))
            rendered = self.by_markers(messages, None, found.text)
            cuts = [0, *(cut for i in range(len(roles)) for cut in (found.starts[i], found.ends[i])), len(found.text)]
        except (BadRow, KeyError):
            return None
        between = [found.text[start:end] for start, end in zip(cuts[::2], cuts[1::2], strict=True)]
        margins = {i: (found.starts[i] - start, end - found.ends[i]) for i, (start, end) in rendered.spans.items()}
        return _Pattern(between, margins)

    def by_markers(self, messages: list[Message], tools: Tools, text: str) -> Rendered:
        """Find the spans by rendering the chat again with markers, and check that the template has lost nothing."""
        marked = mark(messages)
        found = unmark(self.template.render(marked, tools))
        if found.text != text:
            raise BadRow(
                "the chat template rewrites this chat's texts in a way that hides where the assistant's turns are. "
                "Choose another dataset.chat_template."
            )
        if tools and not self._writes_tools(messages, tools, text):
            raise BadRow(
                f"the chat template leaves out the definitions of the tools. {OTHER_TEMPLATE} To train without them, "
                "set dataset.ignore_columns=[tools]."
            )
        rendered = Rendered(text, {}, _texts_left_out(messages, marked, found))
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
                raise BadRow(f"the chat template moves message {index + 1} out of its place. {OTHER_TEMPLATE}")
            rendered.spans[index] = (start, end)
            self._check_calls(index, messages[index], text[start:end])
            if _reasoning_of(messages[index]) not in text[start:end]:
                rendered.lost[index] = "reasoning"
        return rendered

    def _writes_tools(self, messages: list[Message], tools: Tools, text: str) -> bool:
        """Return whether the tools' definitions make a difference to the rendering."""
        try:
            return self.template.render(messages) != text
        except BadRow:
            return True

    def _check_calls(self, index: int, message: Message, written: str) -> None:
        """Raise `BadRow` if an answer's `written` text lacks one of its tool calls, or their arguments."""
        calls = message.get("tool_calls", ())
        for name, count in Counter(call["function"]["name"] for call in calls).items():
            if written.count(name) < count:
                raise BadRow(
                    f"the chat template leaves out the call of {name} in message {index + 1}. {OTHER_TEMPLATE}"
                )
        if len(calls) > 1 and not self.template.writes_parallel_calls:
            raise BadRow(f"the chat template writes only one of the calls in message {index + 1}. {OTHER_TEMPLATE}")
        if calls and not self.template.writes_arguments and any(call["function"]["arguments"] for call in calls):
            raise BadRow(f"the chat template leaves out a call's arguments in message {index + 1}. {OTHER_TEMPLATE}")

    def _start(
        self,
        index: int,
        messages: list[Message],
        marked: list[Message],
        tools: Tools,
        found: Located,
        spans: dict[int, Span],
    ) -> int:
        """Return where an answer starts: after the generation prompt, or else after the assistant's header."""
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
            raise BadRow(f"the chat template does not show where message {index + 1} starts. {OTHER_TEMPLATE}")
        return start or found.starts.get(index, 0)

    def _prompt_after(self, index: int, messages: list[Message], marked: list[Message], tools: Tools) -> str:
        """Return what the template writes between a message's text and the answer, when asked to generate."""
        key = (messages[index]["role"], edges(text_of(messages[index]))[1], bool(tools))
        if key not in self._prompts:
            asking = unmark(self.template.render(marked[: index + 1], tools, ask=True))
            if len(self._prompts) >= _REMEMBERED:
                self._prompts.clear()
            self._prompts[key] = asking.text[max(asking.ends.values(), default=len(asking.text)) :]
        return self._prompts[key]

    def _end(self, index: int, messages: list[Message], found: Located, start: int, limit: int) -> int:
        """Return where an answer ends: after its end-of-turn token, which lies before `limit`."""
        message, text = messages[index], found.text
        calls, is_last = "tool_calls" in message, index == len(messages) - 1
        closings = self._closings(message)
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
                f"the chat template does not show where the call in message {index + 1} ends. {OTHER_TEMPLATE}"
            )
        return written


def _answers(message: Message) -> bool:
    return message["role"] == "assistant"


def _all_plain(messages: list[Message]) -> bool:
    """Return whether every message is only a role and an ordinary text."""
    return all(len(message) == 2 and _is_plain(message["content"]) for message in messages)


def _is_plain(text: str | list[str]) -> bool:
    """Return whether a text cannot continue the generation prompt, as a leading `<think>` or space might."""
    return isinstance(text, str) and text[:1] not in "<[ \t\n" and "</think>" not in text


def _texts_left_out(messages: list[Message], marked: list[Message], found: Located) -> dict[int, str]:
    """Return the answers whose text beside a tool call is not rendered. Any other missing message is a `BadRow`."""
    lost = {}
    for index, message in enumerate(messages):
        if index in found.ends or index in found.starts or marked[index] is message:
            continue
        if "tool_calls" in message:
            lost[index] = "text"
        elif not (_answers(message) and text_of(message).rstrip().endswith("</think>")):
            raise BadRow(f"the chat template leaves out message {index + 1} ({message['role']}). {OTHER_TEMPLATE}")
    return lost


def _reasoning_of(message: Message) -> str:
    """Return an answer's reasoning, from its own field or from `<think>` tags in its text."""
    inline = _THOUGHT.search(text_of(message)) if "</think>" in text_of(message) else None
    return str(message.get("reasoning_content") or (inline[1] if inline else "")).strip()
