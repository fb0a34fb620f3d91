"""An image of an example, and the images of a micro-batch. Pixels exist only while a micro-batch needs them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import PIL.Image

from ftkit.data.images.files import content_digest, decode, look_at
from ftkit.data.images.processor import Processor, blank
from ftkit.data.rows import BadRow
from ftkit.errors import UserError


@dataclass(frozen=True)
class Image:
    """Where an image's tokens lie in its example, and how to get its pixels."""

    start: int  # of its tokens in the example, with those that frame it
    stop: int
    digest: int  # of its file's content
    source: str | bytes | memoryview  # the file's path, or its content
    processor: Processor
    origin: str = ""
    grid_width: int = 0  # under M-RoPE, the tokens in each row of its grid

    def open(self) -> PIL.Image.Image:
        """Decode the image, unless its file has changed since it was tokenised."""
        content = look_at(self.source)[1] if isinstance(self.source, str) else bytes(self.source)
        if isinstance(content, BadRow) or content_digest(content) != self.digest:
            name = self.source if isinstance(self.source, str) else "in the data cache"
            raise UserError(
                f"{self.origin}: the image {name} changed or vanished during the run. Restore it, and resume."
            )
        return decode(content, "the image")

    @property
    def rope_lag(self) -> int:
        """By how much the positions of later tokens fall behind their indices.

        Under M-RoPE, an image takes up only as many positions as its grid's longer side has tokens.
        """
        tokens = self.stop - self.start
        return tokens - max(self.grid_width, tokens // self.grid_width) if self.grid_width else 0


def model_inputs(images: Sequence[Image], ids: Any) -> dict[str, Any]:
    """Return what a transformers model takes beside `ids`, the `input_ids` [1, tokens] of a text with these images."""
    if not images:
        return {}
    processor = images[0].processor
    return processor.inputs([image.open() for image in images]) | processor.token_types(ids)


def rope_offsets(images: Sequence[Image], length: int) -> np.ndarray:
    """Return M-RoPE's positions in time, height and width, less each token's index: [3, length].

    An image's tokens share one time and count its rows and columns from there.
    """
    offsets = np.zeros((3, length), np.int64)
    for image in images:
        index = np.arange(image.stop - image.start)
        offsets[:, image.start : image.stop] += np.stack([0 * index, *np.divmod(index, image.grid_width)]) - index
        offsets[:, image.stop :] -= image.rope_lag
    return offsets


@dataclass(frozen=True)
class PackedImages:
    """The images of a micro-batch, in order. It implements `ftkit.batch.Images`."""

    processor: Processor
    placed: tuple[tuple[Image, np.ndarray], ...] = ()  # each with the places of the tokens that its features replace
    rope_offsets: np.ndarray | None = None

    @cached_property
    def runs(self) -> list[range]:
        parts = (part for _, at in self.placed for part in np.split(at, np.flatnonzero(np.diff(at) != 1) + 1))
        return [range(int(part[0]), int(part[-1]) + 1) for part in parts]

    def inputs(self, tokens: np.ndarray) -> tuple[dict[str, Any], np.ndarray]:
        """Return the encoder's inputs for the images that reach into `tokens`, and each feature's place.

        Where no image reaches into `tokens`, it processes a blank one, whose features have the place -1.
        """
        wanted = [(image, at) for image, at in self.placed if np.isin(at, tokens).any()]
        if wanted:
            pixels = self.processor.inputs([image.open() for image, _ in wanted])
            return pixels, np.concatenate([at for _, at in wanted])
        features = np.count_nonzero(self.processor.tokens(blank()) == self.processor.placeholder)
        return self.processor.inputs([blank()]), np.full(features, -1)

    def inputs_of_sequence(self, ids: Any, start: int) -> dict[str, Any]:
        """Return the model's own arguments for the sequence `ids`, which lies at `start`.

        A sequence without an image gets a blank one after its end, so that all ranks run the vision encoder.
        """
        pictures = [image.open() for image, at in self.placed if start <= at[0] < start + len(ids)]
        if not pictures:
            pictures, ids = [blank()], ids.new_tensor(ids.tolist() + self.processor.tokens(blank()).tolist())
        return {"input_ids": ids[None]} | self.processor.inputs(pictures) | self.processor.token_types(ids[None])


def pack_images(
    sequences: Sequence[tuple[Sequence[Image], np.ndarray, np.ndarray]], tokens: int
) -> PackedImages | None:
    """Gather the images of a micro-batch of `tokens` tokens. One in a shared prefix is held once.

    Each sequence is given as its images, its ids, and their places in the micro-batch.
    """
    placed, offsets = {}, None
    for images, ids, places in sequences:
        for image in images:
            own = slice(image.start, image.stop)
            placed[int(places[image.start])] = (image, places[own][ids[own] == image.processor.placeholder])
        if images and images[0].grid_width:
            offsets = np.zeros((3, tokens), np.int64) if offsets is None else offsets
            offsets[:, places] = rope_offsets(images, len(ids))
    in_order = tuple(placed[start] for start in sorted(placed))
    return PackedImages(in_order[0][0].processor, in_order, offsets) if placed else None
