"""Quantising to NF4 for QLoRA: bitsandbytes' blocks of 64, with one float32 scale each and no double quantisation."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ftkit.adapters.quantisation.formats import BITSANDBYTES_BLOCK as BLOCK
from ftkit.adapters.quantisation.formats import bitsandbytes_functional, decode, unpack_codes
from ftkit.runtime.shards import Box

_AT_A_TIME = 2**22  # elements; quantising takes several float32 copies of them


def round_trip(weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Quantise and dequantise `weight`, giving the values that training computes with, in `dtype` or the weight's own.

    Give it a whole matrix, or whole experts, as the model's files hold them: rounding it first changes some codes.
    """
    if weight.ndim == 3:
        return torch.stack([round_trip(expert, dtype) for expert in weight])
    values = decode("nf4", *encode(weight), 1, dtype or weight.dtype)
    return values.flatten()[: weight.numel()].view(weight.shape)


def encode(values: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise to packed codes [blocks, 32] and scales [blocks, 1]. Zeros fill the last block, and change no scale."""
    flat = values.detach().flatten()
    flat = torch.nn.functional.pad(flat, (0, -len(flat) % BLOCK))
    quantise = bitsandbytes_functional().quantize_4bit
    parts = [quantise(part.float(), blocksize=BLOCK, quant_type="nf4") for part in flat.split(_AT_A_TIME)]
    codes, scales = torch.cat([codes for codes, _ in parts]), torch.cat([state.absmax for _, state in parts])
    return codes.view(-1, BLOCK // 2), scales.view(-1, 1)


def encode_box(read: Callable[[Box], Tensor], width: int, box: Box, step: int) -> tuple[Tensor, Tensor]:
    """Quantise a part of a matrix of `width` columns, with the blocks of the whole matrix.

    Returns the code of each value in `box`, and the scale of every `step`-th column. `box` may begin with one expert.
    """
    *expert, rows, columns = box
    down = whole_blocks(rows, width)
    across = _widened(columns, BLOCK) if width % BLOCK == 0 else slice(0, width)
    values = read((*expert, down, across))
    packed, block_scales = encode(values)
    codes = unpack_codes("nf4", packed).flatten()[: values.numel()].view(values.shape)
    scales = block_scales.expand(-1, BLOCK // step).flatten()[: values.numel() // step].view(*values.shape[:-1], -1)
    own_rows = slice(rows.start - down.start, rows.stop - down.start)
    left, right = columns.start - across.start, columns.stop - across.start
    return codes[..., own_rows, left:right], scales[..., own_rows, left // step : right // step]


def whole_blocks(rows: slice, width: int) -> slice:
    """Widen some rows of a matrix of `width` columns until they begin and end with a block. They may pass its end."""
    return _widened(rows, BLOCK // math.gcd(BLOCK, width))


def _widened(span: slice, multiple: int) -> slice:
    return slice(span.start // multiple * multiple, -(-span.stop // multiple) * multiple)
