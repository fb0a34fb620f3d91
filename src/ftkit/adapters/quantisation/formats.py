"""The number formats of quantised weights, and the kernels that dequantise them.

In every format, a weight is `levels[code] * scale`. Each weight has a code of four or eight bits, and a block of
weights shares a scale.
"""

import functools
import importlib.util
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ftkit.errors import UserError

BITSANDBYTES_KINDS = ("nf4", "fp4")
BITSANDBYTES_BLOCK = 64
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the magnitudes of MXFP4's codes; the fourth bit is the sign
_MOST_BLOCKS = 2**25 - 2**10  # in one call of bitsandbytes' GPU kernel, which counts elements in 32 bits
_VALUES_AT_A_TIME = 2**24  # of the formats that plain torch dequantises, which takes temporary copies


@dataclass(frozen=True)
class Format:
    """How one matrix, or each matrix of a stack of experts, is quantised.

    `kind` is `nf4` or `fp4` (bitsandbytes), `fp8` (E4M3), or `mxfp4` or `mxfp8`, whose scales are powers of two.
    """

    kind: str
    # The rows and columns that share a scale. bitsandbytes flattens the matrix first, so its blocks may span rows.
    block: tuple[int, int]
    transposed: bool = False  # whether the blocks are those of the transpose of the model's matrix
    rounds_to: torch.dtype = torch.float32  # bitsandbytes dequantises to the dtype that the weight once had

    @property
    def is_bitsandbytes(self) -> bool:
        return self.kind in BITSANDBYTES_KINDS

    @property
    def bits(self) -> int:
        return 8 if self.kind.endswith("8") else 4


NF4 = Format("nf4", (1, BITSANDBYTES_BLOCK))  # what `model.quantization=nf4` quantises to
MXFP4 = Format("mxfp4", (1, 32), transposed=True)


def scale_dtype(kind: str) -> torch.dtype:
    return torch.float8_e8m0fnu if kind.startswith("mx") else torch.float32


def require_bitsandbytes(subject: str = "model.quantization=nf4") -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise UserError(f"{subject} needs bitsandbytes. Run: pip install 'ftkit[qlora]'")


def bitsandbytes_functional() -> Any:
    """Import bitsandbytes' functions. On a CPU, its layers repack their weight in `eval()` and pass no gradient."""
    require_bitsandbytes()
    import bitsandbytes.functional

    return bitsandbytes.functional


def levels_of(kind: str) -> Tensor:
    """Return the number that each code stands for, in float32."""
    if kind in BITSANDBYTES_KINDS:
        levels: Tensor = bitsandbytes_functional().get_4bit_type(kind, device="cpu")
        return levels
    if kind == "mxfp4":
        return torch.tensor([*_E2M1, *(-level for level in _E2M1)])
    return torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn).float()


def pack_codes(kind: str, codes: Tensor) -> Tensor:
    """Put four-bit codes two to a byte, along the last axis. MXFP4 has the first in the low half, bitsandbytes in the
    high half. Eight-bit codes stay as they are."""
    if kind.endswith("8"):
        return codes
    first, second = codes[..., ::2], codes[..., 1::2]
    return first << 4 | second if kind in BITSANDBYTES_KINDS else second << 4 | first


def unpack_codes(kind: str, packed: Tensor) -> Tensor:
    """Undo `pack_codes` for a four-bit format."""
    halves = [packed >> 4, packed & 15]
    return torch.stack(halves if kind in BITSANDBYTES_KINDS else halves[::-1], dim=-1).flatten(-2)


def decode(kind: str, codes: Tensor, scales: Tensor, height: int, dtype: torch.dtype) -> Tensor:
    """Dequantise packed `codes` [chunks, bytes] to [chunks, values] in `dtype`.

    A chunk is `height` rows. Each of its `scales` [chunks, groups] is for an equal share of their columns.
    """
    if kind in BITSANDBYTES_KINDS:
        return _decode_bitsandbytes(kind, codes, scales, dtype)
    values = codes.new_empty(len(codes), codes.shape[1] * (2 if kind == "mxfp4" else 1), dtype=dtype)
    step = max(1, _VALUES_AT_A_TIME // values.shape[1])
    for part, part_codes, part_scales in zip(values.split(step), codes.split(step), scales.split(step), strict=True):
        if kind == "mxfp4":
            pairs = _pairs_of_levels(dtype, codes.device)
            torch.index_select(pairs, 0, part_codes.flatten().int(), out=part.flatten().view(pairs.dtype))
        else:
            part.copy_(part_codes.view(torch.float8_e4m3fn))
        # Every level is exact in bfloat16, and the product is taken in float32, so a value is rounded only once.
        part.view(len(part), height, scales.shape[1], -1).mul_(part_scales.float()[:, None, :, None])
    return values


@functools.cache
def _pairs_of_levels(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return MXFP4's two values for each byte, viewed as one integer so that one lookup fetches both."""
    pairs = levels_of("mxfp4")[unpack_codes("mxfp4", torch.arange(256))].to(device, dtype)
    return pairs.view(torch.int64 if dtype == torch.float32 else torch.int32)


def _decode_bitsandbytes(kind: str, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Dequantise NF4 or FP4 chunks to [chunks, 64], with bitsandbytes' kernel."""
    if len(codes) > _MOST_BLOCKS:
        whole = codes.new_empty(len(codes), BITSANDBYTES_BLOCK, dtype=dtype)
        for part, *packed in zip(*(each.split(_MOST_BLOCKS) for each in (whole, codes, scales)), strict=True):
            part.copy_(_decode_bitsandbytes(kind, packed[0], packed[1], dtype))
        return whole
    if scales.shape[1] > 1:  # its kernel has no blocks this small
        levels = _decode_bitsandbytes(kind, codes, scales.new_ones(len(codes), 1), torch.float32)
        return (levels.view(*scales.shape, -1) * scales[..., None]).flatten(1).to(dtype)
    functional, shape = bitsandbytes_functional(), (len(codes), BITSANDBYTES_BLOCK)
    state = functional.QuantState(scales.flatten(), shape, None, BITSANDBYTES_BLOCK, kind, dtype)
    values: Tensor = functional.dequantize_4bit(codes.view(-1, 1), state)
    return values
