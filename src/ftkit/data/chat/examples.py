"""Encoding a chat as examples in which each answer follows the prompt that the model will be sent."""

import bisect
import dataclasses
import json
from typing import Any, NamedTuple

import numpy as np

from ftkit.data import remarks
from ftkit.data.chat.excerpts import Excerpt, Exchanges
from ftkit.data.chat.messages import IMAGE, Chat, Message, text_of
from ftkit.data.chat.spans import OTHER_TEMPLATE, Rendered, Span, SpanFinder
from ftkit.data.chat.template import Template
from ftkit.data.encoding.text_encoder import TextEncoder
from ftkit.data.example import Continued, Example, labelled
from ftkit.data.images.placing import Checked, expanded
from ftkit.data.images.processor import Processor
from ftkit.data.rows import BadRow, LeftOut
from ftkit.data.sources.source import Source

LONG_CHAT = 32  # with more answers than this, excerpts are quicker than rendering each example whole
_OVERLAP = 4  # the tokens on each side of a joint in which an excerpt must agree with the whole chat
_REMEMBERED_SWITCHES = 64
_STAND_IN = "58203946172"  # for an answer. Only digits, which a template leaves alone


class _Part(NamedTuple):
    """One example of a chat: its first `length` messages, of which it trains the `answers`."""

    length: int
    answers: list[int]
    rendered: Rendered | None = None  # where splitting has rendered it already
    first_new: int = 0  # the first message that no earlier part has trained


class ChatEncoder:
    """Encodes the chats of one data set. With `pairs`, each chat is one side of a pair, and stays one example."""

    def __init__(self, source: Source, tokenizer: Any, text: TextEncoder, processor: Processor, pairs: bool) -> None:
        self._source, self._tokenizer, self._text, self._processor = source, tokenizer, text, processor
        self._pairs = pairs
        self._finders: dict[str, SpanFinder] = {}

    def answers(self, chat: Chat) -> list[int]:
        """Return the indices of the assistant's messages that are trained."""
        return chat.trained[-1:] if self._source.train_on == "last" else chat.trained

    def examples(self, chat: Chat, images: list[Checked], noted: set[str]) -> list[Example]:
        """Return the chat's examples. What the summary should say about the row is added to `noted`."""
        answers = self.answers(chat)
        if any(says_nothing(chat.messages[index]) for index in answers):
            raise LeftOut(remarks.EMPTY_ANSWER)
        if chat.trains_prompts and self._source.train_on != "all":
            raise BadRow("a prompt is marked to be trained. To train every prompt, set dataset.train_on=all.")
        if any(message["role"] == "user" and not text_of(message).strip() for message in chat.messages):
            noted.add(remarks.EMPTY_QUESTION)
        finder = self._finder(chat.switches, self._processor.token if images else None)
        if (quoted := self._text.special.quote_chat(chat)) is not chat:
            finder.template.render(chat.messages, chat.tools)  # a template may refuse its own tokens in a message
            chat = quoted
            noted.add(remarks.SPECIAL_TEXT)

        wanted = self._source.split_turns
        is_one = wanted is False or self._pairs or answers in ([], [len(chat.messages) - 1])
        if is_one or (not wanted and finder.keeps_history(chat.messages, chat.tools)):
            parts = [_Part(len(chat.messages), answers)]
        else:
            is_long = len(answers) > LONG_CHAT and not images and self._first_trained_message(chat) is None
            if is_long and (examples := self._from_excerpts(chat, answers, finder, noted)):
                return examples
            parts = self._split(chat, answers, finder, None)
        if len(parts) > 1 and not wanted:
            noted.add(remarks.SPLIT)
        return [self._fitted(chat, part, finder, images, noted) for part in parts]

    def prompt(self, chat: Chat, images: list[Checked]) -> Example:
        """Encode a chat that ends with a question, up to where the model's answer begins."""
        template = self._finder(chat.switches, self._processor.token if images else None).template
        chat = self._text.special.quote_chat(chat)
        ids = self._text.encode(template.render(chat.messages, chat.tools, ask=True), [])[0]
        return expanded(Example(ids, ids), images, self._processor) if images else Example(ids, ids)

    def with_answer_verbatim(self, chat: Chat) -> np.ndarray:
        """Return the ids of a chat without images, whose last answer's text the template has had no say in."""
        *asked, answer = (chat := self._text.special.quote_chat(chat)).messages
        rendered = self._finder(chat.switches, None).render([*asked, answer | {"content": _STAND_IN}], chat.tools)
        before, _, after = rendered.text.rpartition(_STAND_IN)
        return self._text.encode(before + text_of(answer) + after, [])[0]

    def _split(self, chat: Chat, answers: list[int], finder: SpanFinder, exchanges: Exchanges | None) -> list[_Part]:
        """Group the answers into examples: one each under `split_turns=true`, else as few as the template allows.

        An answer can share an example with later ones only if the template writes the chat up to that answer the same
        way once they follow. Qwen3's, for one, drops the reasoning of earlier turns. With `exchanges`, that is judged
        on excerpts.
        """
        if self._source.split_turns:
            return [_Part(index + 1, [index]) for index in answers]
        messages, tools = chat.messages, chat.tools
        parts = [_Part(len(messages), [], None if exchanges else finder.render(messages, tools))]
        for index in reversed(answers):
            latest, own = parts[-1], None
            if index + 1 < latest.length and latest.rendered:
                own = finder.rendering_if_rewritten(messages[: index + 1], tools, latest.rendered)
            elif index + 1 < latest.length and exchanges:
                longer, skipped, _ = exchanges.excerpt(index, min(latest.length, exchanges.horizon(index)))
                own = finder.rendering_if_rewritten(longer[: index + 1 - skipped], tools, finder.render(longer, tools))
            if own:
                parts[-1] = latest._replace(first_new=index + 1)
                parts.append(_Part(index + 1, [], None if exchanges else own))
            parts[-1].answers.append(index)
        return [part._replace(answers=part.answers[::-1]) for part in reversed(parts) if part.answers]

    def _fitted(self, chat: Chat, part: _Part, finder: SpanFinder, images: list[Checked], noted: set[str]) -> Example:
        """Encode a part. Under `on_overflow=auto`, one that is too long is cut after its last answer that fits."""
        rendered = part.rendered or finder.render(chat.messages[: part.length], chat.tools)
        self._check_nothing_is_lost(part.answers, rendered, noted)
        example = self._example(chat, part, rendered, finder, images)
        too_long = len(example.input_ids) > self._source.max_seq_len
        if too_long and self._source.on_overflow == "auto" and not self._pairs:
            noted.add(remarks.SHORTENED)
            return self._shortened(chat, part, finder, images) or example
        return example

    def _from_excerpts(self, chat: Chat, answers: list[int], finder: SpanFinder, noted: set[str]) -> list[Example]:
        """Encode a long chat in linear time. Returns nothing if its template writes excerpts differently."""
        exchanges, limit = Exchanges(chat.messages), self._source.max_seq_len
        examples: list[Example] = []
        try:
            *earlier, last = self._split(chat, answers, finder, exchanges)
            whole = finder.render(chat.messages[: last.length], chat.tools)
            history = self._example(chat, last, whole, finder, []).input_ids
            ends = self._text.tokens_until(whole.text, [end for _, end in whole.spans.values()]) if earlier else []
            tokens_through, is_checked = dict(zip(whole.spans, ends, strict=False)), False
            for number, part in enumerate(earlier):
                excerpt = exchanges.excerpt(part.answers[0], part.length)
                if not excerpt.skipped:
                    examples.append(self._fitted(chat, part, finder, [], noted))
                    continue
                shared = tokens_through[excerpt.joint]
                if (example := self._continued(chat, part, excerpt, history, shared, finder)) is None:
                    return []
                if not is_checked or number == len(earlier) // 2:  # a template may number its turns, for one
                    rendered, is_checked = finder.render(chat.messages[: part.length], chat.tools), True
                    if not _same(example.whole(), self._example(chat, part, rendered, finder, [])):
                        return []
                if shared + len(example.input_ids) <= limit:
                    examples.append(example)
                elif shared < limit:
                    examples.append(self._fitted(chat, part, finder, [], noted))
                elif self._source.on_overflow == "truncate":  # any other rule drops it, as it does the last part
                    examples.append(dataclasses.replace(example, history=history[:limit]).whole())
        except BadRow:  # the error would count the excerpt's messages
            return []
        if earlier and not self._source.split_turns:
            noted.add(remarks.SPLIT)
        return [*examples, self._fitted(chat, last._replace(rendered=whole), finder, [], noted)]

    def _continued(
        self, chat: Chat, part: _Part, excerpt: Excerpt, history: np.ndarray, shared: int, finder: SpanFinder
    ) -> Continued | None:
        """Join the first `shared` tokens of the whole chat with the rest of the excerpt. None if they do not meet."""
        own = _Part(len(excerpt.messages), [index - excerpt.skipped for index in part.answers])
        rendered = finder.render(excerpt.messages, chat.tools)
        self._check_nothing_is_lost(own.answers, rendered, set())
        example = self._example(dataclasses.replace(chat, messages=excerpt.messages), own, rendered, finder, [])
        (at,) = self._text.tokens_until(rendered.text, [rendered.spans[excerpt.joint - excerpt.skipped][1]])
        ours, theirs = example.input_ids[at - _OVERLAP : at + _OVERLAP], history[shared - _OVERLAP : shared + _OVERLAP]
        if not np.array_equal(ours, theirs):
            return None
        return Continued(example.input_ids[at:], example.labels[at:], history=history[:shared])

    def _check_nothing_is_lost(self, answers: list[int], rendered: Rendered, noted: set[str]) -> None:
        """Raise `BadRow` if the template has left out the reasoning or the text of a trained answer."""
        for index in answers:
            if (lost := rendered.lost.get(index)) is None:
                continue
            if self._source.split_turns is False and index != answers[-1]:
                noted.add(remarks.EARLIER_CONTENT)
                continue
            without = " To train without it, set dataset.ignore_columns=[reasoning]." if lost == "reasoning" else ""
            raise BadRow(f"the chat template leaves out the {lost} of message {index + 1}. {OTHER_TEMPLATE}{without}")

    def _example(
        self, chat: Chat, part: _Part, rendered: Rendered, finder: SpanFinder, images: list[Checked]
    ) -> Example:
        """Tokenise a part's rendering, label its trained spans, and expand its images."""
        messages = chat.messages[: part.length]
        answer_spans = [rendered.spans[index] for index in part.answers]
        spans = answer_spans
        if (first := self._first_trained_message(chat)) is not None and first < part.length:
            start = finder.opening_of(max(first, part.first_new), messages, chat.tools, rendered.text)
            untrained = [rendered.spans[index] for index in chat.untrained if index < part.length]
            spans = _around((start, len(rendered.text) + 1), untrained)
        ids, supervised = self._text.encode(rendered.text, spans, prompt_ends=[start for start, _ in answer_spans])
        if not len(ids):
            raise BadRow("the chat template writes nothing for this chat.")
        example = labelled(ids, supervised)
        shown = images[: sum(text_of(message).count(IMAGE) for message in messages)] if images else []
        return expanded(example, shown, self._processor) if shown else example

    def _first_trained_message(self, chat: Chat) -> int | None:
        """Return the message from which prompts are trained too, or None where only answers are."""
        if self._source.train_on == "all":
            return 0
        return chat.train_from if self._source.train_on == "assistant" and not self._source.split_turns else None

    def _shortened(self, chat: Chat, part: _Part, finder: SpanFinder, images: list[Checked]) -> Example | None:
        """Encode the part up to its last answer that fits whole. None if not even its first one does."""
        limit, fitting = self._source.max_seq_len, {}

        def is_too_long(count: int) -> bool:
            """Encode the part up to its first `count` answers, and keep that example if it fits."""
            length = part.answers[count - 1] + 1
            shorter = _Part(length, part.answers[:count], first_new=part.first_new)
            rendered = finder.render(chat.messages[:length], chat.tools)
            # What a template writes after the end-of-turn token, such as a line feed, need not fit.
            for text in (rendered.text, rendered.text[: rendered.spans[length - 1][1]]):
                example = self._example(chat, shorter, rendered._replace(text=text), finder, images)
                if len(example.input_ids) <= limit:
                    fitting[count] = example
                    return False
            return True

        return fitting.get(bisect.bisect_left(range(1, len(part.answers) + 1), True, key=is_too_long))

    def _finder(self, switches: dict[str, Any], image_token: str | None) -> SpanFinder:
        """Return the span finder for a row's template switches. Each probes the template, so they are kept."""
        key = json.dumps([switches, image_token], sort_keys=True, default=str) if switches or image_token else ""
        if key not in self._finders:
            if len(self._finders) >= _REMEMBERED_SWITCHES:
                self._finders.clear()
            template = Template(self._tokenizer, self._source.chat_template_kwargs | switches, image_token)
            self._finders[key] = SpanFinder(template, self._tokenizer.eos_token, self._source.split_turns is not False)
        return self._finders[key]


def _same(one: Example, other: Example) -> bool:
    return np.array_equal(one.input_ids, other.input_ids) and np.array_equal(one.labels, other.labels)


def says_nothing(answer: Message) -> bool:
    """Return whether an answer is empty. Reasoning alone is no answer, and a tool call alone is one."""
    return "tool_calls" not in answer and not text_of(answer).rpartition("</think>")[2].strip()


def _around(whole: Span, holes: list[Span]) -> list[Span]:
    """Return the pieces of `whole` that lie outside `holes`, which are in order."""
    edges = [whole[0], *(max(edge, whole[0]) for hole in holes for edge in hole), whole[1]]
    return list(zip(edges[::2], edges[1::2], strict=True))
