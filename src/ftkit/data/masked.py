"""Examples for masked-language modelling: an encoder's special tokens, and labels that are drawn during training."""

from collections.abc import Collection

import numpy as np

from ftkit.data.example import IGNORED, MASK_LATER, Example


def mask_later(example: Example, special: Collection[int]) -> Example:
    """Every token that has a label, and is not special, may be drawn."""
    candidates = (example.labels != IGNORED) & ~np.isin(example.input_ids, list(special))
    return Example(example.input_ids, np.where(candidates, MASK_LATER, IGNORED))


def cut_before_closing(example: Example, limit: int, special: Collection[int]) -> Example:
    """An encoder has never seen a text without its closing token."""
    kept = np.arange(min(limit, len(example.input_ids)))
    if int(example.input_ids[-1]) in special:
        kept[-1] = len(example.input_ids) - 1
    return Example(example.input_ids[kept], example.labels[kept])
