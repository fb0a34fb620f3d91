"""An image of an example. Its pixels exist only while a micro-batch needs them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image

from ftkit.data.images.files import content_digest, decode, look_at
from ftkit.data.images.processor import Processor, blank
from ftkit.data.rows import BadRow
from ftkit.errors import UserError


@dataclass(frozen=True)
class Image:
    start: int  # of its tokens in the example, with those that frame it
    stop: int
    digest: int  # of its file's content
    source: str | bytes | memoryview  # the file's path, or its content
    processor: Processor
    origin: str = ""

    def open(self) -> PIL.Image.Image:
        content = look_at(self.source)[1] if isinstance(self.source, str) else bytes(self.source)
        if isinstance(content, BadRow) or content_digest(content) != self.digest:
            name = self.source if isinstance(self.source, str) else "in the data cache"
            raise UserError(
                f"{self.origin}: the image {name} changed or vanished during the run. Restore it, and resume."
            )
        return decode(content, "the image")


def model_inputs(images: Sequence[Image]) -> dict[str, Any]:
    """What a transformers model takes beside the `input_ids` of an example with these images."""
    return images[0].processor.inputs([image.open() for image in images]) if images else {}


@dataclass(frozen=True)
class PackedImages:
    """The images of a micro-batch, each with the places there of the tokens that its features replace."""

    processor: Processor
    placed: tuple[tuple[Image, np.ndarray], ...] = ()

    def inputs(self, tokens: range) -> tuple[dict[str, Any], np.ndarray]:
        wanted = [(image, at) for image, at in self.placed if at[0] < tokens.stop and at[-1] >= tokens.start]
        if wanted:
            return model_inputs([image for image, _ in wanted]), np.concatenate([at for _, at in wanted])
        features = np.count_nonzero(self.processor.tokens(blank()) == self.processor.placeholder)
        return self.processor.inputs([blank()]), np.full(features, -1)


def pack_images(images: Sequence[tuple[Image, np.ndarray, np.ndarray]]) -> PackedImages | None:
    """Each comes with its example's ids and their places in the micro-batch. One in a shared prefix is held once."""
    placed = {}
    for image, ids, places in images:
        own = slice(image.start, image.stop)
        placed[int(places[image.start])] = (image, places[own][ids[own] == image.processor.placeholder])
    return PackedImages(images[0][0].processor, tuple(placed.values())) if placed else None
