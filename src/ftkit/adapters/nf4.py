"""Four-bit weights: bitsandbytes' NF4 in blocks of 64, with one float32 scale a block and no double quantisation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ftkit.adapters.targets import Candidates, quantised_layers, require_bitsandbytes

BLOCK = 64
_AT_A_TIME = 2**22  # elements; quantising takes several float32 copies of them
_MOST_BLOCKS = 2**25 - 2**10  # in one call of a GPU kernel, which counts elements in 32 bits


def _functional() -> Any:
    """Not bitsandbytes' layers: on a CPU they repack their weight in `eval()`, and then pass no gradient."""
    require_bitsandbytes()
    import bitsandbytes.functional

    return bitsandbytes.functional


def quantised_names(found: Candidates, modules_to_save: Sequence[str] = ()) -> list[str]:
    """The parameters that `model.quantization=nf4` holds in four bits, by their names in the transformers model."""
    layers = quantised_layers(found, modules_to_save)
    return [
        f"{path}.{leaf}"
        for path in layers
        for leaf in (("gate_up_proj", "down_proj") if path in found.experts else ("weight",))
    ]


def round_trip(weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The values that training computes with, in `dtype` or the weight's own.

    Give it a whole matrix, or whole experts, as the model's files hold them: rounding it first changes some codes.
    """
    if weight.ndim == 3:
        return torch.stack([round_trip(expert, dtype) for expert in weight])
    values = decode(*encode(weight), dtype or weight.dtype)
    return values.flatten()[: weight.numel()].view(weight.shape)


def encode(values: Tensor) -> tuple[Tensor, Tensor]:
    """Codes [blocks, 32], two a byte, and scales [blocks, 1]. Zeros fill the last block, and change no scale."""
    flat = values.detach().flatten()
    flat = torch.nn.functional.pad(flat, (0, -len(flat) % BLOCK))
    quantise = _functional().quantize_4bit
    parts = [quantise(part.float(), blocksize=BLOCK, quant_type="nf4") for part in flat.split(_AT_A_TIME)]
    codes, scales = torch.cat([codes for codes, _ in parts]), torch.cat([state.absmax for _, state in parts])
    return codes.view(-1, BLOCK // 2), scales.view(-1, 1)


def decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """To [blocks, 64]. With several scales in a row, each is for an equal part of that row."""
    if len(codes) > _MOST_BLOCKS:
        whole = codes.new_empty(len(codes), BLOCK, dtype=dtype)
        for part, *packed in zip(*(each.split(_MOST_BLOCKS) for each in (whole, codes, scales)), strict=True):
            part.copy_(decode(packed[0], packed[1], dtype))
        return whole
    if scales.shape[1] > 1:
        levels = decode(codes, scales.new_ones(len(codes), 1), torch.float32)
        return (levels.view(*scales.shape, -1) * scales[..., None]).flatten(1).to(dtype)
    functional = _functional()
    state = functional.QuantState(scales.flatten(), (len(codes), BLOCK), None, BLOCK, "nf4", dtype)
    values: Tensor = functional.dequantize_4bit(codes.view(-1, 1), state)
    return values
