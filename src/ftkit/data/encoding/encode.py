"""Encoding rows as examples. This is the work that runs in parallel."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ftkit.data import remarks
from ftkit.data.chat.examples import ChatEncoder
from ftkit.data.chat.messages import IMAGE, Chat, could_be_message, text_of
from ftkit.data.encoding.overflow import apply_on_overflow, cut_after_last_answer, is_supervised, windows
from ftkit.data.encoding.text_encoder import TextEncoder
from ftkit.data.example import IGNORED, MASK_LATER, Example, labelled
from ftkit.data.formats.detect import Layout
from ftkit.data.formats.normalise import Continuation, RowReader, Sample, Unlabelled
from ftkit.data.formats.prompts import PromptReader, without_answer
from ftkit.data.formats.values import with_plain_names
from ftkit.data.images.files import Reference
from ftkit.data.images.placing import Checked, ImageReader, among_tokens
from ftkit.data.images.processor import Processor, Unsupported
from ftkit.data.readers.json_rows import parse_json
from ftkit.data.row_values import RowValues
from ftkit.data.rows import BadRow, LeftOut, Row, Transformed, excerpt, place
from ftkit.data.sources.files import HubFile
from ftkit.data.sources.source import Source
from ftkit.data.sources.transform import Transform
from ftkit.data.store import Block, BlockBuilder, Manifest
from ftkit.errors import MissingTokenizer, UserError


class NeedsProcessorTemplate(Exception):
    """Images met a tokenizer without a chat template, and the model's processor has one."""


@dataclass(frozen=True)
class Task:
    """Consecutive rows of one file, for one worker to encode."""

    file_index: int
    file_name: str
    layout: Layout
    rows: list[Row]
    folder: Path = Path()  # from which relative paths of images count
    on_hub: HubFile | None = None


class Encoded(NamedTuple):
    """A task's examples, and what was found in its rows."""

    block: Block
    found: Manifest


class _Read(NamedTuple):
    """A row's one sample or a pair's two, and its column of images."""

    samples: list[Sample]
    images: list[Reference] | None
    columns: dict[str, Any]


@dataclass
class Encoder:
    """Turns the rows of one data set into examples. With `pairs`, a row gives its chosen and its rejected side."""

    source: Source
    tokenizer: Any
    vocabulary: int
    added_tokens: tuple[str, ...]
    pairs: bool
    special_ids: tuple[int, ...]
    transform: Transform | None
    processor: Processor

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the caches, which a worker that is spawned and not forked fills itself."""
        return {name: value for name, value in vars(self).items() if name not in ("_text", "_chats")}

    def encode(self, task: Task) -> Encoded:
        """Encode a task's rows. A bad one raises a `UserError`, or is counted under `dataset.on_error=skip`."""
        self._check_layout(task)
        block, found = BlockBuilder(0 if self.source.masked else 1), Manifest(rows=len(task.rows))
        pictures = ImageReader(self.processor, task.folder)
        chats: list[Example] = []
        for row, read in zip(task.rows, self._read(task), strict=True):
            noted: set[str] = set()
            where = place(task.file_name, row.line, row.item)
            try:
                if isinstance(read, Exception):
                    raise read
                samples = [pictures.read(sample, read.images) for sample in read.samples]
                groups = (
                    [[self._prompt(*samples[0], where)]] if self.source.prompts else self._groups(samples, noted, where)
                )
            except LeftOut as reason:
                found.tally.add(reason.remark, where)
                continue
            except (BadRow, Unsupported) as fault:
                if self.source.on_error == "error":
                    raise UserError(f"{where}: {fault} dataset.on_error=skip leaves such rows out.") from None
                found.tally.add(remarks.SKIPPED, f"{where}: {fault}".rstrip("."))
                continue
            if self.pairs and any(np.array_equal(chosen.keys, rejected.keys) for chosen, rejected in groups):
                noted.add(remarks.SAME_ANSWERS)
            if isinstance(first := samples[0][0], Chat):
                found.note_chat(text_of(first.messages[0]) if first.messages[0]["role"] == "system" else None)
                chats += [example for group in groups for example in group]
            found.has_raw_prompts |= isinstance(first, Continuation)
            prompt = self._prompt_digest(*samples[0])
            values = self._row_values(first, read.columns, task.layout).to_bytes() if self.source.keeps_rows else b""
            for number, group in enumerate(groups):
                block.add(group, prompt, task.file_index, row.line, row.item, b"" if number else values)
            for remark in sorted(noted):
                found.tally.add(remark, where)
        found.chat_tokens = self._added_tokens_in([example.keys for example in chats])
        found.written_chat_tokens = self._added_tokens_in([example.labels[1:] for example in chats])
        return Encoded(block.finish(pictures.seen.values()), found)

    def _read(self, task: Task) -> list[_Read | BadRow | LeftOut]:
        """Normalise each row, or keep the reason why not. The images that they name on the hub are fetched together."""
        has_template = self.tokenizer is not None and bool(self.tokenizer.chat_template)
        reader = (PromptReader if self.source.prompts else RowReader)(
            task.layout, self.source, has_template, self.pairs
        )
        results: list[_Read | BadRow | LeftOut] = []
        for row in task.rows:
            try:
                if (columns := self.columns(row)) is None:
                    raise LeftOut(remarks.FILTERED)
                read = with_plain_names(self.source.without_ignored(columns))
                results.append(_Read(reader.read(read), reader.images(read), columns))
            except (BadRow, LeftOut) as reason:
                results.append(reason)
        if task.on_hub and self.source.model_sees:
            _download_images([each for each in results if isinstance(each, _Read)], task.on_hub)
        return results

    def _added_tokens_in(self, sequences: list[np.ndarray]) -> list[int]:
        """Return the ids of the tokenizer's added tokens that occur in these sequences."""
        if not sequences:
            return []
        ids = np.concatenate(sequences)
        counts = np.bincount(ids[(ids >= 0) & (ids < self.vocabulary)], minlength=self.vocabulary)
        return [token for token in self._added_ids if counts[token]]

    @cached_property
    def _added_ids(self) -> list[int]:
        return [token for token in self.tokenizer.added_tokens_decoder if token < self.vocabulary]

    def columns(self, row: Row) -> dict[str, Any] | None:
        """Return a row's columns after the user's transform, or None if that drops it."""
        if isinstance(row.value, Transformed):
            return row.value.columns
        return self.transform(columns_of(row)) if self.transform else columns_of(row)

    def _check_layout(self, task: Task) -> None:
        """Refuse a file whose format does not suit the recipe or the model."""
        subject = f"{task.file_name} holds {task.layout.format} rows"
        if self.pairs and not task.layout.has_pairs:
            raise UserError(
                f"{subject}, and pairs are needed. Name the column of worse answers in dataset.columns.rejected, and "
                "any column of better ones in dataset.columns.chosen."
            )
        if self.source.masked and task.layout.family not in ("text", "tokens"):
            raise UserError(
                f"{subject}, and masked-language modelling takes text or input_ids. "
                f"Name a column of text in {self.source.key('columns.text')}."
            )
        if self.source.prompts and task.layout.family == "text":
            raise UserError(
                f"{subject}, and prompts are needed. Name their column in {self.source.key('columns.prompt')}."
            )
        if self.tokenizer is None and task.layout.family != "tokens":
            raise MissingTokenizer(
                f"{subject}, and model.path has no tokenizer files. Add them, or give rows of input_ids."
            )

    def _groups(self, samples: list[tuple[Sample, list[Checked]]], noted: set[str], where: str) -> list[list[Example]]:
        """Return a row's examples, in the groups that are held out together: one, or one for each window of a text."""
        source, (first, images) = self.source, samples[0]
        examples = [example for sample, images in samples for example in self._examples(sample, images, noted)]
        for example in examples:
            self._check_vocabulary(example, given=isinstance(first, Example))
        if source.masked and (isinstance(first, str | Unlabelled) or source.train_on == "all"):
            examples = [_mask_later(example, self.special_ids) for example in examples]
        if not isinstance(first, Chat) and (source.system_prompt or source.chat_template_kwargs or source.split_turns):
            noted.add(remarks.NO_CHAT)
        if not all(is_supervised(example, source.masked) for example in examples):
            noted.add(remarks.NO_ANSWER)

        if size := self._window(first, examples[0]) if not images else None:
            pieces = windows(examples[0], size, self.special_ids if source.masked else ())
            noted.update([remarks.WINDOWED] * (len(pieces) > 1))
            return [[piece] for piece in pieces]
        too_long = len(examples[0].input_ids) > source.max_seq_len
        if isinstance(first, Example) and too_long and source.on_overflow == "auto":
            examples = [cut_after_last_answer(examples[0], source.max_seq_len) or examples[0]]
            noted.add(remarks.SHORTENED)
        kept = apply_on_overflow(examples, source, self.pairs, self.special_ids, noted, where)
        return [kept] if kept else []

    def _prompt(self, sample: Sample, images: list[Checked], where: str) -> Example:
        """Return a row's prompt as an example without labels. One that is too long is never cut."""
        asked = without_answer(sample).prompt
        if isinstance(asked, Chat):
            if images and not self.tokenizer.chat_template and self.processor.own_template:
                raise NeedsProcessorTemplate
            example = self._chats.prompt(asked, images)
        elif isinstance(asked, str):
            example = Example(ids := self._text.encode_opening(asked), ids)
        else:
            example = among_tokens(asked, images, self.processor) if images else asked
        self._check_vocabulary(example, given=isinstance(asked, Example))
        if (length := len(example.input_ids)) >= (limit := self.source.max_seq_len):
            if self.source.on_overflow in ("error", "truncate"):
                raise UserError(
                    f"{where}: the prompt has {length:,} tokens, which leaves no room for an answer in "
                    f"dataset.max_seq_len={limit}, and is never cut. Raise that, or set dataset.on_overflow=drop."
                )
            raise LeftOut(remarks.TOO_LONG if self.source.on_overflow == "auto" else remarks.DROPPED)
        return replace(example, labels=np.full(length, IGNORED))

    def _row_values(self, sample: Sample, columns: dict[str, Any], layout: Layout) -> RowValues:
        """Gather what a scorer may ask of a row: its columns, its prompts as it gave them, and its reference."""
        values = RowValues({str(name): value for name, value in columns.items()})
        asked = sample.prompt if isinstance(sample, Continuation) else sample if isinstance(sample, Chat) else None
        if self.source.prompts:
            asked, reference = without_answer(sample)  # type: ignore[assignment]
            if isinstance(reference, list):
                reference = self.tokenizer.decode(reference, True) if self.tokenizer else " ".join(map(str, reference))
            values = replace(values, is_prompt=True, reference=reference)
        if not isinstance(asked, Chat):
            return replace(values, text=asked if isinstance(asked, str) else None)
        messages = [each | {"content": text_of(each).replace(IMAGE, "<image>")} for each in asked.messages]
        questions = [each["content"] for each in messages if each["role"] == "user"]
        given = with_plain_names(columns).get(layout.columns.get("prompt", ""))
        is_text = isinstance(given, str) and len(questions) == 1 and given.strip() in questions[0]
        chat: dict[str, Any] = {"messages": messages, "answers": self._chats.answers(asked), "tools": asked.tools}
        return replace(values, **chat, switches=asked.switches, text=questions[0] if is_text else None)

    def _window(self, sample: Sample, example: Example) -> int | None:
        """Return the size of the windows for a row that is a document. None for one with answers, which stay whole."""
        source = self.source
        if isinstance(sample, str) and (source.on_overflow == "auto" or not source.masked):
            return source.window
        if isinstance(sample, Example) and source.on_overflow == "auto":
            all_trained = isinstance(sample, Unlabelled) and (example.labels != IGNORED).all()
            return source.max_seq_len if source.masked or all_trained else None
        return None

    def _examples(self, sample: Sample, images: list[Checked], noted: set[str]) -> list[Example]:
        """Tokenise and label one sample."""
        everything = self.source.train_on == "all"
        if isinstance(sample, Example):
            example = Example(sample.input_ids, sample.input_ids) if everything else sample
            return [among_tokens(example, images, self.processor) if images else example]
        if isinstance(sample, Chat):
            if images and not self.tokenizer.chat_template and self.processor.own_template:
                raise NeedsProcessorTemplate
            return self._chats.examples(sample, images, noted)
        if isinstance(sample, Continuation):
            return [labelled(*self._text.encode_continuation(sample.prompt, sample.completion, everything))]
        if not sample.strip():
            raise LeftOut(remarks.BLANK)
        if self.source.masked:
            ids = self._text.encode_framed(sample)
            return [Example(ids, ids)]
        return [labelled(*self._text.encode_document(sample))]

    def _prompt_digest(self, sample: Sample, images: list[Checked]) -> int:
        """Hash what comes before the row's first answer, images included, or its whole document."""
        if isinstance(sample, Chat):
            # A greeting that opens the chat answers nothing.
            asked = next((index for index, message in enumerate(sample.messages) if message["role"] == "user"), 0)
            first = next((index for index in self._chats.answers(sample) if index > asked), len(sample.messages))
            text = "\0".join([str(sample.tools), *map(text_of, sample.messages[:first])])
            prompt, images = text.encode(errors="replace"), images[: text.count(IMAGE)]
        elif isinstance(sample, Example):
            first = 0 if self.source.masked else int((sample.labels != IGNORED).argmax())
            prompt = sample.input_ids[: first if first > 1 else None].tobytes()
        else:
            prompt = (sample.prompt if isinstance(sample, Continuation) else sample).encode()
        return xxhash.xxh3_64_intdigest(prompt + b"".join(image.digest.to_bytes(8, "little") for image in images))

    @cached_property
    def _text(self) -> TextEncoder:
        return TextEncoder(self.tokenizer, self.added_tokens)

    @cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder(self.source, self.tokenizer, self._text, self.processor, self.pairs)

    def _check_vocabulary(self, example: Example, given: bool) -> None:
        """Raise `BadRow` for an id that the model has no embedding for. Ids that are `given` may be negative too."""
        if not given and example.input_ids.max(initial=0) < self.vocabulary:
            return
        for name, values in (("input_ids", example.input_ids), ("labels", example.labels[example.labels != IGNORED])):
            if len(outside := values[(values < 0) | (values >= self.vocabulary)]):
                raise BadRow(
                    f"{name} holds {outside[0]}, which is outside the model's vocabulary of {self.vocabulary:,}. "
                    "Use the model's own tokenizer, and name new tokens in dataset.added_tokens."
                )


def _download_images(rows: list[_Read], file: HubFile) -> None:
    """Download the images that the rows name inside their repository, and point the rows at the local files."""
    lists: list[list[Any]] = [row.images for row in rows if row.images]
    lists += [sample.images for row in rows for sample in row.samples if isinstance(sample, Chat)]
    local = file.download_images(image for own in lists for image in own if isinstance(image, str))
    for own in lists:
        own[:] = [local.get(image, image) if isinstance(image, str) else image for image in own]


def _mask_later(example: Example, special_ids: tuple[int, ...]) -> Example:
    """Label every token that masked-LM training may draw: those that have a label, and are not special."""
    candidates = (example.labels != IGNORED) & ~np.isin(example.input_ids, special_ids)
    return Example(example.input_ids, np.where(candidates, MASK_LATER, IGNORED))


def columns_of(row: Row) -> dict[str, Any]:
    """Return a row's columns, parsed if it is JSON text. A bare list of messages is a chat."""
    if isinstance(row.value, BadRow):
        raise row.value
    value = parse_json(row.value) if isinstance(row.value, str) else row.value
    if isinstance(value, list) and value and could_be_message(value[0]):
        return {"messages": value}
    if not isinstance(value, dict):
        raise BadRow(f"a row must be an object with named columns, and this is {excerpt(value)}.")
    return value
