"""Rows to examples: the work that runs in parallel."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ftkit.data import remarks
from ftkit.data.chat.messages import IMAGE, Chat, could_be_message, text_of
from ftkit.data.chat.spans import SpanFinder
from ftkit.data.chat.template import Template
from ftkit.data.detect import Layout
from ftkit.data.example import IGNORED, Example
from ftkit.data.formats import Continuation, RowReader, Sample, Unlabelled
from ftkit.data.images.placing import Checked, ImageReader, among_tokens, cut_between_images, expanded
from ftkit.data.images.processor import Processor, Unsupported
from ftkit.data.masked import cut_before_closing, mask_later
from ftkit.data.readers.json_rows import parse_json
from ftkit.data.rows import BadRow, Row, Tally, Transformed, excerpt, place
from ftkit.data.sources import Source
from ftkit.data.store import Block, BlockBuilder
from ftkit.data.text_encoder import TextEncoder
from ftkit.data.transform import Transform
from ftkit.data.values import with_plain_names
from ftkit.errors import UserError

_REMEMBERED_SWITCHES = 64


class NeedsProcessorTemplate(Exception):
    """Images met a tokenizer without a chat template, and the model's processor has one."""


@dataclass(frozen=True)
class Task:
    file_index: int
    file_name: str
    layout: Layout
    rows: list[Row]
    folder: Path = Path()


@dataclass
class Encoded:
    block: Block
    tally: Tally
    has_chats: bool


@dataclass
class Encoder:
    source: Source
    tokenizer: Any
    vocabulary: int
    added_tokens: tuple[str, ...]
    pairs: bool
    special_ids: tuple[int, ...]
    transform: Transform | None
    processor: Processor
    _finders: dict[str, SpanFinder] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is spawned rather than forked fills its own caches."""
        return {name: value for name, value in vars(self).items() if name != "_text"}

    def encode(self, task: Task) -> Encoded:
        self._check_layout(task)
        has_template = self.tokenizer is not None and bool(self.tokenizer.chat_template)
        reader = RowReader(task.layout, self.source.system_prompt, has_template, self.pairs)
        block, tally, has_chats = BlockBuilder(0 if self.source.masked else 1), Tally(), False
        pictures = ImageReader(self.processor, task.folder)
        for row in task.rows:
            noted: set[str] = set()
            try:
                if (columns := self.columns(row)) is None:
                    tally.add(remarks.FILTERED, place(task.file_name, row.line, row.item))
                    continue
                columns = with_plain_names(columns)
                samples = [pictures.read(sample, reader.images(columns)) for sample in reader.read(columns)]
                groups = self._groups(samples, noted, place(task.file_name, row.line, row.item))
            except (BadRow, Unsupported) as fault:
                message = f"{place(task.file_name, row.line, row.item)}: {fault}"
                if self.source.on_error == "error":
                    raise UserError(f"{message} dataset.on_error=skip leaves such rows out.") from None
                tally.add(remarks.SKIPPED, message.rstrip("."))
                continue
            if self.pairs and any(np.array_equal(chosen.keys, rejected.keys) for chosen, rejected in groups):
                noted.add(remarks.SAME_ANSWERS)
            if self.source.masked and _has_token_types(columns):
                noted.add(remarks.TOKEN_TYPES)
            has_chats |= isinstance(samples[0][0], Chat)
            for group in groups:
                block.add(group, task.file_index, row.line, row.item)
            for remark in sorted(noted):
                tally.add(remark, place(task.file_name, row.line, row.item))
        return Encoded(block.finish(pictures.seen.values()), tally, has_chats)

    def columns(self, row: Row) -> dict[str, Any] | None:
        """None for a row that the transform drops."""
        if isinstance(row.value, Transformed):
            return row.value.columns
        return self.transform(columns_of(row)) if self.transform else columns_of(row)

    def _check_layout(self, task: Task) -> None:
        subject = f"{task.file_name} holds {task.layout.format} rows"
        if self.pairs and task.layout.family != "preference":
            raise UserError(
                f"{subject}, and pairs are needed. Set dataset.columns.chosen and dataset.columns.rejected."
            )
        if self.source.masked and task.layout.family not in ("text", "tokens"):
            raise UserError(
                f"{subject}, and masked-language modelling takes text or input_ids. "
                f"Name a column of text in {self.source.key('columns.text')}."
            )
        if self.tokenizer is None and task.layout.family != "tokens":
            raise UserError(f"{subject}, and model.path has no tokenizer files. Add them, or give rows of input_ids.")

    def _groups(self, samples: list[tuple[Sample, list[Checked]]], noted: set[str], where: str) -> list[list[Example]]:
        """A group stays together when rows are held out for validation."""
        source, first = self.source, samples[0][0]
        examples = [example for sample, images in samples for example in self._examples(sample, images, noted)]
        for example in examples:
            self._check_vocabulary(example, given=isinstance(first, Example))
        if source.masked and (isinstance(first, str | Unlabelled) or source.train_on == "all"):
            examples = [mask_later(example, self.special_ids) for example in examples]
        if not isinstance(first, Chat) and (source.system_prompt or source.chat_template_kwargs or source.split_turns):
            noted.add(remarks.NO_CHAT)
        limit = source.max_seq_len
        if isinstance(first, str) and not source.masked:
            windows = [[_cut(whole, at, at + limit)] for whole in examples for at in range(0, len(whole.labels), limit)]
            noted.update([remarks.WINDOWED] * (len(windows) > 1))
            return windows
        if not all(map(self._is_supervised, examples)):
            noted.add(remarks.NO_ANSWER)
        longest = max((len(example.input_ids) for example in examples), default=0)
        if longest <= limit:
            return [examples]
        if source.on_overflow == "error":
            raise UserError(
                f"{where}: the example has {longest:,} tokens, and dataset.max_seq_len is {limit:,}. "
                "Raise it, or set dataset.on_overflow to truncate or drop."
            )
        if source.on_overflow == "drop":
            noted.add(remarks.DROPPED)
            return [] if self.pairs else [[example for example in examples if len(example.input_ids) <= limit]]
        noted.add(remarks.TRUNCATED)
        cut = [self._truncated(example, limit) for example in examples]
        if sum(map(self._is_supervised, cut)) < sum(map(self._is_supervised, examples)):
            noted.add(remarks.ANSWER_CUT_OFF)
        if any(len(short.images) < len(whole.images) for short, whole in zip(cut, examples, strict=True)):
            noted.add(remarks.IMAGE_CUT_OFF)
        return [cut]

    def _truncated(self, example: Example, limit: int) -> Example:
        if self.source.masked:
            return cut_before_closing(example, limit, self.special_ids)
        return cut_between_images(example, limit)

    def _is_supervised(self, example: Example) -> bool:
        return bool(example.labels[0 if self.source.masked else 1 :].max(initial=IGNORED) != IGNORED)

    def _examples(self, sample: Sample, images: list[Checked], noted: set[str]) -> list[Example]:
        everything = self.source.train_on == "all"
        if isinstance(sample, Example):
            example = Example(sample.input_ids, sample.input_ids) if everything else sample
            return [among_tokens(example, images, self.processor) if images else example]
        if isinstance(sample, Chat):
            return self._chat_examples(sample, images, noted)
        if isinstance(sample, Continuation):
            noted.update([remarks.SPECIAL_TEXT] * self._text.has_special_text(sample.prompt))
            trained_from = 0 if everything else len(sample.prompt)
            return [_labelled(*self._text.encode_document(sample.prompt + sample.completion, trained_from))]
        if not sample.strip():
            noted.add(remarks.BLANK)
            return []
        if self.source.masked:
            ids = self._text.encode_framed(sample)
            return [Example(ids, ids)]
        return [_labelled(*self._text.encode_document(sample, 0))]

    def _chat_examples(self, chat: Chat, images: list[Checked], noted: set[str]) -> list[Example]:
        if images and not self.tokenizer.chat_template and self.processor.own_template:
            raise NeedsProcessorTemplate
        messages, source = chat.messages, self.source
        trained = chat.trained[-1:] if source.train_on == "last" else chat.trained
        if any(self._text.has_special_text(text_of(message)) for message in messages if message["role"] != "assistant"):
            noted.add(remarks.SPECIAL_TEXT)
        if any(len(messages[index]) == 2 and not text_of(messages[index]).strip() for index in trained):
            noted.add(remarks.EMPTY_ANSWER)
        if any(message["role"] == "user" and not text_of(message).strip() for message in messages):
            noted.add(remarks.EMPTY_QUESTION)
        apart = source.split_turns and trained and not self.pairs
        examples = []
        for turns, answers in ((messages[: i + 1], [i]) for i in trained) if apart else [(messages, trained)]:
            finder = self._finder(chat.switches, self.processor.token if images else None)
            rendered = finder.render(turns, chat.tools)
            noted |= rendered.remarks - ({remarks.EARLIER_REASONING} if apart else set())
            spans = [(0, len(rendered.text) + 1)] if source.train_on == "all" else [rendered.spans[i] for i in answers]
            if chat.train_from is not None and source.train_on == "assistant" and not apart:
                spans = [(finder.opening_of(chat.train_from, turns, chat.tools, rendered.text), len(rendered.text) + 1)]
            ids, supervised = self._text.encode(rendered.text, spans)
            if not len(ids):
                raise BadRow("the chat template writes nothing for this chat.")
            example = _labelled(ids, supervised)
            shown = images[: sum(text_of(turn).count(IMAGE) for turn in turns)] if images else []
            examples.append(expanded(example, shown, self.processor) if shown else example)
        return examples

    def _finder(self, switches: dict[str, Any], image_token: str | None) -> SpanFinder:
        key = json.dumps([switches, image_token], sort_keys=True, default=str) if switches or image_token else ""
        if key not in self._finders:
            if len(self._finders) >= _REMEMBERED_SWITCHES:
                self._finders.clear()
            template = Template(self.tokenizer, self.source.chat_template_kwargs | switches, image_token)
            self._finders[key] = SpanFinder(template, self.tokenizer.eos_token)
        return self._finders[key]

    @cached_property
    def _text(self) -> TextEncoder:
        return TextEncoder(self.tokenizer, self.added_tokens)

    def _check_vocabulary(self, example: Example, given: bool) -> None:
        if not given and example.input_ids.max(initial=0) < self.vocabulary:
            return
        for name, values in (("input_ids", example.input_ids), ("labels", example.labels[example.labels != IGNORED])):
            if len(outside := values[(values < 0) | (values >= self.vocabulary)]):
                raise BadRow(
                    f"{name} holds {outside[0]}, which is outside the model's vocabulary of {self.vocabulary:,}. "
                    "Use the model's own tokenizer, and name new tokens in dataset.added_tokens."
                )


def columns_of(row: Row) -> dict[str, Any]:
    if isinstance(row.value, BadRow):
        raise row.value
    value = parse_json(row.value) if isinstance(row.value, str) else row.value
    if isinstance(value, list) and value and could_be_message(value[0]):
        return {"messages": value}
    if not isinstance(value, dict):
        raise BadRow(f"a row must be an object with named columns, and this is {excerpt(value)}.")
    return value


def _has_token_types(columns: dict[str, Any]) -> bool:
    types = columns.get("token_type_ids")
    return "1" in types if isinstance(types, str) else isinstance(types, list) and any(types)


def _labelled(ids: np.ndarray, supervised: np.ndarray) -> Example:
    return Example(ids, np.where(supervised, ids, IGNORED))


def _cut(example: Example, start: int, stop: int) -> Example:
    return Example(example.input_ids[start:stop], example.labels[start:stop])
