"""Llama 4's image processor on Pillow. transformers has only one that needs torchvision."""

import math
from typing import Any

import numpy as np
from transformers import BatchFeature
from transformers.image_processing_backends import PilBackend
from transformers.image_utils import PILImageResampling, SizeDict
from transformers.processing_utils import ImagesKwargs


class Switches(ImagesKwargs, total=False):  # type: ignore[call-arg]
    """The settings that Llama 4's image processor adds to the usual ones."""

    max_patches: int
    resize_to_max_canvas: bool


class Llama4ImageProcessorPil(PilBackend):
    """Cuts an image into Llama 4's tiles. It is saved without the name's ending, and so loads as transformers' own."""

    valid_kwargs = Switches
    resample, size = PILImageResampling.BILINEAR, {"height": 336, "width": 336}
    image_mean = image_std = (0.5, 0.5, 0.5)
    do_resize = do_rescale = do_normalize = do_convert_rgb = True
    max_patches, resize_to_max_canvas = 16, False

    def _preprocess(self, images: list[np.ndarray], return_tensors: str | None, **_: Any) -> BatchFeature:
        """Return `pixel_values` [tiles, 3, side, side] of all the images, and each one's rows and columns."""
        side: int = self.size["height"]
        tiles, grids = [], []
        for image in images:
            height, width = image.shape[1:]
            rows, columns = self._grid(height, width, side)
            height, width = self._fitted(height, width, rows * side, columns * side, side)
            canvas = np.zeros((3, rows * side, columns * side), np.uint8)
            canvas[:, :height, :width] = self.resize(image, SizeDict(height=height, width=width), self.resample)
            tiles += [tile for strip in np.split(canvas, rows, 1) for tile in np.split(strip, columns, 2)]
            if rows * columns > 1:  # then the whole image follows, in one tile
                tiles.append(self.resize(image, SizeDict(height=side, width=side), self.resample))
            grids.append((rows, columns))
        pixels = self._levels()[np.arange(3)[:, None, None], np.stack(tiles)]
        return BatchFeature({"pixel_values": pixels, "aspect_ratios": grids}, tensor_type=return_tensors)

    def _grid(self, height: int, width: int, side: int) -> tuple[int, int]:
        """Choose the canvas that enlarges the image least, or failing that shrinks it least; of those, the smallest."""
        scales = {
            (rows, columns): min(rows * side / height, columns * side / width)
            for rows in range(1, self.max_patches + 1)
            for columns in range(1, self.max_patches // rows + 1)
        }
        enlarging = [scale for scale in scales.values() if scale >= 1]
        best = min(enlarging) if enlarging and not self.resize_to_max_canvas else max(scales.values())
        return min((grid for grid, scale in scales.items() if scale == best), key=math.prod)

    def _fitted(self, height: int, width: int, most_height: int, most_width: int, side: int) -> tuple[int, int]:
        """Return the image's size on the canvas, in proportion.

        Unless it is to fill it, it grows to one tile at most.
        """
        if not self.resize_to_max_canvas:
            most_height, most_width = min(most_height, max(height, side)), min(most_width, max(width, side))
        if most_width / width < most_height / height:
            return max(1, min(most_height, int(height * (most_width / width)))), most_width
        return most_height, max(1, min(most_width, int(width * (most_height / height))))

    def _levels(self) -> np.ndarray:
        """Return a table [channel, byte] of the model's inputs.

        Llama 4 was trained on values worked out in bfloat16.
        """
        rounded: Any = _as_bfloat16 if self.do_rescale and self.do_normalize else np.float32
        levels = np.tile(np.arange(256, dtype=np.float32), (3, 1))
        if self.do_rescale:
            levels = rounded(levels * np.float32(self.rescale_factor))
        if self.do_normalize:
            mean, deviation = (rounded(np.reshape(each, (-1, 1))) for each in (self.image_mean, self.image_std))
            levels = rounded(rounded(levels - mean) / deviation)
        return levels


def _as_bfloat16(values: Any) -> Any:
    """Round to bfloat16 in numpy, since torch's threads do not survive the fork of a tokenising process."""
    bits = np.asarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
