"""Checks of training on a checkpoint that is already quantised, against PEFT on the dequantised model."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from qualify.context import Context
from qualify.models import model_folder
from qualify.training import agrees_with_peft, learns

Quantised = tuple[dict[str, Tensor], Tensor]  # the stored tensors by the endings of their keys, and their values
_FP8_BLOCK, _LARGEST_FP8 = 128, 448


def _fp8(weight: Tensor) -> Quantised:
    rows, columns = weight.shape
    largest = torch.nn.functional.max_pool2d(weight.float().abs()[None], _FP8_BLOCK, ceil_mode=True)[0]
    scales = largest / _LARGEST_FP8
    of_each = scales.repeat_interleave(_FP8_BLOCK, 0).repeat_interleave(_FP8_BLOCK, 1)[:rows, :columns]
    codes = (weight / of_each).to(torch.float8_e4m3fn)
    return {"": codes, "_scale_inv": scales}, codes.float() * of_each


def _mxfp4(weight: Tensor) -> Quantised:
    """Random codes, of about the weight's size."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 122, blocks.shape[:-1], dtype=torch.uint8)
    return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales)


def _bitsandbytes(kind: str, weight: Tensor) -> Quantised:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(weight, compress_statistics=True, quant_type=kind)
    parts = {f".{name}": part.clone() for name, part in state.as_dict(packed=True).items()}
    state.shape = torch.Size([weight.numel()])  # the AVX-512 kernel takes wrong scales where a block spans two rows
    return {"": codes} | parts, dequantize_4bit(codes, state).view(weight.shape)


# By format: a shape from models.py, the ending of the keys to quantise, how to, and the `quantization_config`.
_FORMATS: dict[str, tuple[str, str, Callable[[Tensor], Quantised], dict]] = {
    "fp8": ("deepseek_v3", "_proj.weight", _fp8, {"quant_method": "fp8", "weight_block_size": [_FP8_BLOCK] * 2}),
    "mxfp4": ("gpt_oss", "_proj", _mxfp4, {"quant_method": "mxfp4"}),
    **{
        kind: (
            "smollm2_135m",
            "_proj.weight",
            partial(_bitsandbytes, kind),
            {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": kind},
        )
        for kind in ("nf4", "fp4")
    },
}


def _write_copy(base: Path, folder: Path, tensors: dict[str, Tensor], **config: object) -> Path:
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file({key: each.contiguous() for key, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | config))
    return folder


def trains(context: Context, format: str, *keys: str) -> str:
    """A run on the quantised checkpoint learns, and PEFT finds the same validation loss on the dequantised one."""
    shape, ending, quantise, options = _FORMATS[format]
    base, dequantised = model_folder(context, shape), {}
    stored: dict[str, Tensor] = {}
    torch.manual_seed(0)
    for key, weight in load_file(base / "model.safetensors").items():
        parts, dequantised[key] = quantise(weight) if key.endswith(ending) else ({"": weight}, weight)
        stored |= {key + end: part for end, part in parts.items()}
    quantised = _write_copy(base, context.folder / "quantised", stored, quantization_config=options)
    detail = learns(context, shape, "chats", f"model.path={quantised}", *keys)
    return agrees_with_peft(context, _write_copy(base, context.folder / "dequantised", dequantised), detail)
