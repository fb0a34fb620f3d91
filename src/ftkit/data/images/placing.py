"""Where a row's images stand in its chat, and their tokens in its example."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ftkit.data.chat.messages import IMAGE, Chat, text_of
from ftkit.data.example import IGNORED, Example
from ftkit.data.formats.normalise import Sample
from ftkit.data.images.files import Reference, SeenFile, content_digest, decode, look_at, resolve
from ftkit.data.images.image import Image
from ftkit.data.images.processor import Processor
from ftkit.data.rows import BadRow

_USUAL_TAG = "<image>"  # as in LLaVA's data, whatever the model


class Checked(NamedTuple):
    """An image that has been decoded once, with the tokens that the processor writes for it."""

    digest: int
    source: Reference
    tokens: np.ndarray
    grid_width: int  # as in `Image`


def _with_column(chat: Chat, column: list[Reference], token: str) -> Chat:
    """The column's images go to the image parts that name none; else to tags; else before the first question."""
    messages, images = list(chat.messages), list(chat.images)
    if not images:
        for index, message in enumerate(messages):
            text = text_of(message).replace(token, IMAGE).replace(_USUAL_TAG, IMAGE)
            if message["role"] != "assistant" and IMAGE in text:
                messages[index] = message | {"content": text}
                images += [None] * text.count(IMAGE)
    if not images and column:
        if (first := next((i for i, message in enumerate(messages) if message["role"] == "user"), None)) is None:
            raise BadRow("the chat has no user message to put its images in.")
        messages[first] = messages[first] | {"content": IMAGE * len(column) + text_of(messages[first])}
        images = [None] * len(column)
    if images.count(None) != len(column):
        raise BadRow(
            f"the chat has {images.count(None)} places for an image (image parts without a path, or {_USUAL_TAG} "
            f"tags), and the row's column of images holds {len(column)}."
        )
    waiting = iter(column)
    filled: list[Reference | None] = [next(waiting) if image is None else image for image in images]
    return dataclasses.replace(chat, messages=messages, images=filled)


class ImageReader:
    """Finds and checks the images of one task's rows. It notes every file that it looks at, readable or not."""

    def __init__(self, processor: Processor, folder: Path) -> None:
        self._processor, self._folder = processor, folder
        self._checked: dict[str, Checked] = {}
        self.seen: dict[str, SeenFile] = {}

    def read(self, sample: Sample, column: list[Reference] | None) -> tuple[Sample, list[Checked]]:
        """The sample with a place for each of its images, and those in order."""
        if isinstance(sample, Chat) and (sample.images or column is not None):
            sample = _with_column(sample, column or [], self._processor.token if column else _USUAL_TAG)
        return sample, [self._check(each) for each in (sample.images if isinstance(sample, Chat) else column or ())]

    def _check(self, reference: Reference | None) -> Checked:
        """Decodes the whole image, so that a broken one shows now and not hours into the run."""
        assert reference is not None
        self._processor.check()
        if isinstance(reference, bytes):
            tokens = self._processor.expansion(decode(reference, "an image of the row"))
            return Checked(content_digest(reference), reference, *tokens)
        if (path := resolve(reference, self._folder)) not in self._checked:
            self.seen[path], content = look_at(path)
            if isinstance(content, BadRow):
                raise content
            tokens = self._processor.expansion(decode(content, f"the image {path}"))
            self._checked[path] = Checked(content_digest(content), path, *tokens)
        return self._checked[path]


def expanded(example: Example, images: Sequence[Checked], processor: Processor) -> Example:
    """Put each image's tokens in the place of the one that the template wrote. They are never supervised."""
    places = np.flatnonzero(example.input_ids == processor.token_id)
    if len(places) != len(images):
        raise BadRow(
            f"the chat has {len(images)} images, and its rendering has {len(places)} {processor.token} tokens. Take "
            "that token out of the texts, and put images only in messages where the chat template writes them."
        )
    ids: list[int] = []
    labels: list[int] = []

    def append(tokens: np.ndarray, of_tokens: np.ndarray, touches_text: bool) -> None:
        """Where an image's own text touches the chat's, the tokenizer may make one token of the two at the seam."""
        is_open = touches_text and ids and len(tokens) and labels[-1] == of_tokens[0] == IGNORED
        if is_open and (joined := processor.joined(ids[-1], int(tokens[0]))) is not None:
            ids[-1], tokens, of_tokens = joined, tokens[1:], of_tokens[1:]
        ids.extend(tokens.tolist())
        labels.extend(of_tokens.tolist())

    found, done, ends_in_text = [], 0, False
    for place, image in zip(places.tolist(), images, strict=True):
        append(example.input_ids[done:place], example.labels[done:place], ends_in_text)
        own = processor.without_text_around(image.tokens)
        append(image.tokens, np.full(len(image.tokens), IGNORED), own.start > 0)
        found.append(_image_at(len(ids) - len(image.tokens) + own.start, own.stop - own.start, image, processor))
        done, ends_in_text = place + 1, own.stop < len(image.tokens)
    append(example.input_ids[done:], example.labels[done:], ends_in_text)
    return Example(np.array(ids, example.input_ids.dtype), np.array(labels, example.labels.dtype), images=tuple(found))


def among_tokens(example: Example, images: Sequence[Checked], processor: Processor) -> Example:
    """Find the images in a row whose ids came from the processor already. A label on their tokens is taken off."""
    found, haystack, at = [], example.input_ids.astype(np.int32).tobytes(), 0
    for image in images:
        tokens = image.tokens[processor.without_text_around(image.tokens)]
        if (at := haystack.find(tokens.tobytes(), at)) < 0 or at % 4:
            break
        found.append(_image_at(at // 4, len(tokens), image, processor))
        at += tokens.nbytes
    else:
        features = sum(np.count_nonzero(image.tokens == processor.placeholder) for image in images)
        if features == np.count_nonzero(example.input_ids == processor.placeholder):
            labels = example.labels.copy()
            for each in found:
                labels[each.start : each.stop] = IGNORED
            return Example(example.input_ids, labels, images=tuple(found))
    raise BadRow("input_ids does not hold the tokens that the processor writes for the row's images.")


def _image_at(start: int, tokens: int, image: Checked, processor: Processor) -> Image:
    return Image(start, start + tokens, image.digest, image.source, processor, grid_width=image.grid_width)


def cut_between_images(example: Example, limit: int) -> Example:
    """An image that the limit would cut through is left out whole, with all that follows it."""
    stop = min([limit, *(image.start for image in example.images if image.stop > limit)])
    if not stop:
        raise BadRow(f"its first image alone has {example.images[0].stop:,} tokens. Raise dataset.max_seq_len.")
    kept = tuple(image for image in example.images if image.stop <= stop)
    return Example(example.input_ids[:stop], example.labels[:stop], images=kept)
