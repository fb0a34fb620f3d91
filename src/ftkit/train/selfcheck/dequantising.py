"""Checking the kernel that dequantises a format, on the run's device, against the format's definition."""

import torch

from ftkit.adapters.quantisation.formats import BITSANDBYTES_BLOCK, decode, levels_of, pack_codes, scale_dtype

_CHUNKS = 64


def dequantising_mismatch(kind: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Dequantise every code under many scales, and say how the result differs from `level * scale`, if it does."""
    levels = levels_of(kind)
    usable = levels.isfinite().nonzero().flatten()
    codes = usable[torch.arange(_CHUNKS * BITSANDBYTES_BLOCK) % len(usable)].view(_CHUNKS, -1)
    scales = torch.logspace(-4, 1, _CHUNKS)[:, None].to(scale_dtype(kind))
    expected = levels[codes] * scales.float()
    values = decode(kind, pack_codes(kind, codes.to(torch.uint8)).to(device), scales.to(device), 1, dtype)
    # bitsandbytes' kernels give FP4's smallest level with fewer digits than its table has.
    if torch.allclose(values.cpu().float(), expected, rtol=max(1e-4, torch.finfo(dtype).eps), atol=0):
        return None
    return f"its values are off by up to {float((values.cpu().float() - expected).abs().max()):.3g}"
