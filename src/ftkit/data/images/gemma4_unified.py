"""Gemma 4 12B's image processor on Pillow. transformers has only one that needs torchvision."""

from typing import Any

from transformers import BatchFeature, Gemma4ImageProcessorPil


class Gemma4UnifiedImageProcessorPil(Gemma4ImageProcessorPil):
    """Resizes as Gemma 4 does, and returns one large patch for each token, since this model has no encoder to pool.

    It is saved without the name's ending, and so loads as transformers' own.
    """

    def _preprocess(self, *args: Any, patch_size: int, pooling_kernel_size: int, **options: Any) -> BatchFeature:
        options |= {"patch_size": patch_size * pooling_kernel_size, "pooling_kernel_size": 1}
        return super()._preprocess(*args, **options)
