"""Short excerpts of a long chat, in which a chat template writes a turn as it does in the whole.

Where each answer is an example of its own, rendering and tokenising every example from the chat's start is quadratic.
But a template writes a turn by the system prompt and the turns around it. So an example's last turns come from an
excerpt, and the tokens before those from the one tokenisation of the whole chat.
"""

import bisect
from itertools import pairwise
from typing import NamedTuple

from ftkit.data.chat.messages import Message


class Excerpt(NamedTuple):
    """A chat's first exchange, two exchanges of context, and the messages that are wanted."""

    messages: list[Message]
    skipped: int  # what to subtract from an index in the chat, for any message after the first exchange
    joint: int  # the index, in the chat, of the answer that ends the first exchange of context


class Exchanges:
    """A chat as exchanges, each of which runs from a question through its final answer."""

    def __init__(self, messages: list[Message]) -> None:
        self._messages = messages
        self._starts = [  # of every exchange but the first
            index
            for index, (before, message) in enumerate(pairwise(messages), 1)
            if message["role"] == "user" and before["role"] == "assistant" and "tool_calls" not in before
        ]

    def excerpt(self, first: int, stop: int) -> Excerpt:
        """Return an excerpt that ends with `messages[first:stop]`. Near the chat's start, it skips nothing."""
        own = bisect.bisect_right(self._starts, first) - 1
        if own < 3:
            return Excerpt(self._messages[:stop], 0, 0)
        head, context = self._starts[0], self._starts[own - 2]
        return Excerpt(self._messages[:head] + self._messages[context:stop], context - head, self._starts[own - 1] - 1)

    def horizon(self, index: int) -> int:
        """Return the end of the second exchange after a message's own. Later ones do not change how it is written."""
        later = bisect.bisect_right(self._starts, index) + 2
        return self._starts[later] if later < len(self._starts) else len(self._messages)
