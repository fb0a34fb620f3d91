"""The causal depthwise conv1d of recurrent layers, over packed sequences. No token sees another example's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ftkit.batch import Segment
from ftkit.runtime.device import to_device


class Windows(NamedTuple):
    """The segments laid end to end, each after the `width - 1` rows that precede it in its own sequence.

    Rows are numbered through the tokens, and then through the history of each root.
    """

    rows: Tensor  # [tokens + segments * (width - 1)]
    starts: Tensor  # [tokens]: where in `rows` each token's window begins
    tails: Tensor  # [segments, width - 1]: the last rows of each segment's sequence


def prepare(segments: Sequence[Segment], width: int, device: torch.device) -> Windows:
    """Lay out a micro-batch's segments for convolutions with a kernel of `width` tokens."""
    tokens, past = segments[-1].stop, width - 1
    rows, starts, tails = [], [], np.empty((len(segments), past), np.int64)
    history = tokens  # the first row of the next root's
    for index, (start, stop, parent) in enumerate(segments):
        before = np.arange(history, history + past) if parent is None else tails[parent]
        history += past * (parent is None)
        rows.append(np.concatenate([before, np.arange(start, stop)]))
        starts.append(np.arange(start, stop) + index * past)
        tails[index] = rows[-1][stop - start :]
    parts = (np.concatenate(rows), np.concatenate(starts), tails)
    return Windows(*(to_device(torch.from_numpy(part), device) for part in parts))


def single_tokens(count: int, width: int, device: torch.device) -> Windows:
    """Lay out a decode step of `count` sequences, one token each. It is built on the device, for CUDA graphs."""
    tokens = torch.arange(count, device=device)
    history = torch.arange(count, count * width, device=device).view(count, width - 1)
    rows = torch.cat([history, tokens[:, None]], 1)
    return Windows(rows.flatten(), tokens * width, rows[:, 1:])


def convolve(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, windows: Windows, history: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Convolve `inputs` [tokens, channels] with `weight` [channels, width].

    `history` [roots, width - 1, channels] holds the inputs before each root, and defaults to zeros. If it is given,
    the second result is the history that each segment leaves.
    """
    channels, width = weight.shape
    if history is None:  # then one row of zeros stands for all of it
        known, sources = torch.cat([inputs, inputs.new_zeros(1, channels)]), windows.rows.clamp(max=inputs.shape[0])
    else:
        known, sources = torch.cat([inputs, history.flatten(0, 1)]), windows.rows
    rows, taps = known.index_select(0, sources), weight.t().contiguous()
    # Shifted products, since cuDNN would make a plan for each new length. Windows across two segments are dropped.
    count = rows.shape[0] - width + 1
    output = rows[:count] * taps[0] if bias is None else torch.addcmul(bias, rows[:count], taps[0])
    for shift in range(1, width):
        output = torch.addcmul(output, rows[shift : shift + count], taps[shift])
    return output.index_select(0, windows.starts), None if history is None else known[windows.tails]
