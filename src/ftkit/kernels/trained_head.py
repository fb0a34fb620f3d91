"""The chunked cross-entropy for an output head that is trained or has an adapter.

Its weights' gradient needs the logits again, so each slice of the vocabulary is recomputed in the backward pass.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from ftkit.kernels.log_sum_exp import NOTHING, LogitRule, slice_width
from ftkit.runtime.device import matmul_dtype


class Inputs(NamedTuple):
    """The head's inputs, [tokens, ...] each. They are float32, so that the slices' gradients add up in float32."""

    hidden: Tensor
    dropped: Tensor | None = None  # what the adapter reads, if not `hidden`
    low: Tensor | None = None  # after the adapter's A and its scale


class Columns(NamedTuple):
    """The head's weights, [vocabulary, ...] each: the base weight and bias, LoRA's B, and DoRA's scale minus 1."""

    weight: Tensor
    bias: Tensor | None
    b: Tensor | None = None
    growth: Tensor | None = None  # DoRA's


def logits_of(inputs: Inputs, columns: Columns, rule: LogitRule) -> Tensor:
    """Return the logits [tokens, columns] in float32, with the adapter and the model's scaling applied."""
    dtype = matmul_dtype(columns.weight)

    def product(rows: Tensor, matrix: Tensor) -> Tensor:
        return linear(rows.to(dtype), matrix.to(dtype)).float()

    raw = product(inputs.hidden, columns.weight)
    if inputs.low is not None and columns.b is not None:
        added = product(inputs.low, columns.b)
        raw = raw + added
        if columns.growth is not None:
            adapted = raw if inputs.dropped is None else product(inputs.dropped, columns.weight) + added
            raw = raw + columns.growth * adapted
    return rule.apply(raw if columns.bias is None else raw + columns.bias)


def others_and_own(inputs: Inputs, columns: Columns, own: Tensor, rule: LogitRule) -> Tensor:
    """Return [2, tokens]: the log-sum-exp of all logits but the label's, and the label's logit.

    `own` [tokens] is each token's label among these columns. Where it is -1, the second row is 0.
    """
    width = slice_width(inputs.hidden)
    count = len(columns.weight.split(width))
    slices: list[Any] = [[None] * count if each is None else each.split(width) for each in columns]
    parts = [
        checkpoint(_of_a_slice, inputs, Columns(*part), own - index * width, rule, use_reentrant=False)
        for index, part in enumerate(zip(*slices, strict=True))
    ]
    others, label = torch.stack(parts).unbind(1)
    return torch.stack([others.logsumexp(0), label.sum(0)])


def _of_a_slice(inputs: Inputs, columns: Columns, own: Tensor, rule: LogitRule) -> Tensor:
    """Compute `others_and_own` for one slice of the vocabulary."""
    logits = logits_of(inputs, columns, rule)
    is_own = own[:, None] == torch.arange(logits.shape[1], device=own.device)
    return torch.stack([logits.masked_fill(is_own, NOTHING).logsumexp(1), logits.masked_fill(~is_own, 0).sum(1)])
