"""Checkpoints that are already quantised, each with the dequantised model that is its oracle. It imports no ftkit."""

import copy
import json
import math
import re
import shutil
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import oracle
from tests.support.zoo import model_class

_MATRIX = re.compile(r"\.layers\.\d+\..*(_proj\w*|\.w[123])(\.weight)?$")


class Checkpoint(NamedTuple):
    quantised: object
    dequantised: object


def _rewritten(base, folder, tensors, **config):
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file({key: each.contiguous() for key, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | config))
    return folder


def fp8(base, folder, block=(16, 16), spared=(), powers_of_two=False):
    """As DeepSeek and Qwen publish it: blocks at a matrix's edges are smaller. With no `block`, one scale a matrix."""
    stored, exact = {}, load_file(base / "model.safetensors")
    for key, weight in list(exact.items()):
        stored[key] = weight
        if not _MATRIX.search(key) or weight.ndim < 2 or any(word in key for word in spared):
            continue
        height, width = block or weight.shape[-2:]
        rows, columns = weight.shape[-2:]
        scales = torch.zeros(*weight.shape[:-2], -(-rows // height), -(-columns // width))
        codes, values = torch.zeros(weight.shape, dtype=torch.float8_e4m3fn), torch.zeros(weight.shape)
        for row in range(scales.shape[-2]):
            for column in range(scales.shape[-1]):
                tile = (..., slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width))
                scale = weight[tile].float().abs().amax((-2, -1), keepdim=True) / 448
                scale = scale.log2().ceil().exp2() if powers_of_two else scale
                codes[tile] = (weight[tile] / scale).to(torch.float8_e4m3fn)
                values[tile], scales[..., row, column] = codes[tile].float() * scale, scale[..., 0, 0]
        scales = scales.to(torch.float8_e8m0fnu) if powers_of_two else scales
        stored |= {key: codes, f"{key}_scale_inv": scales if block else scales.squeeze()}
        stored |= {} if block else {key.replace(".weight", ".activation_scale"): torch.tensor(0.1)}
        exact[key] = values
    options = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block, "activation_scheme": "dynamic"}
    options |= {"modules_to_not_convert": ["lm_head", *spared]}
    quantised = _rewritten(base, folder / "quantised", stored, quantization_config=options)
    return Checkpoint(quantised, _rewritten(base, folder / "dequantised", exact))


def mxfp4(base, folder):
    """Random codes in gpt-oss's layout, which transformers dequantises."""
    tensors, generator = load_file(base / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape, options = (experts, outputs, inputs // 32), {"dtype": torch.uint8, "generator": generator}
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **options)
        tensors[f"{name}_scales"] = torch.randint(120, 124, shape, **options)
    quantised = _rewritten(base, folder / "quantised", tensors, quantization_config={"quant_method": "mxfp4"})
    unpacking = transformers.Mxfp4Config(dequantize=True)
    model = transformers.GptOssForCausalLM.from_pretrained(quantised, quantization_config=unpacking)
    return Checkpoint(quantised, _rewritten(base, folder / "dequantised", model.float().state_dict()))


def dequantised(codes, state):
    """bitsandbytes' values, as one long row. Its AVX-512 kernel takes wrong scales where a block spans two rows."""
    from bitsandbytes.functional import dequantize_4bit

    flat = copy.copy(state)
    flat.shape = torch.Size([math.prod(state.shape)])
    return dequantize_4bit(codes, flat).view(state.shape)


def bitsandbytes(base, folder, kind="nf4", double=True, dtype=torch.float32, **options):
    """As transformers quantises and saves it, and as bitsandbytes dequantises each of its layers."""
    from bitsandbytes.functional import quantize_4bit

    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double, **options
    )
    architecture = model_class(transformers.AutoConfig.from_pretrained(base))
    model = architecture.from_pretrained(base, quantization_config=four_bits, dtype=dtype, device_map="cpu")
    model.save_pretrained(folder / "quantised")
    exact = oracle.load_base(base)
    values = {
        name: dequantised(each.data, each.quant_state) if hasattr(each, "quant_state") else each.data
        for name, each in model.named_parameters()
    }
    for name, parameter in exact.named_parameters():
        is_conv1d = type(exact.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D" and parameter.ndim == 2
        parameter.data.copy_(values[name].T if is_conv1d else values[name])
    if exact.config.model_type == "llama4":  # as it is published, with linear layers for each expert
        stored = {key: each.clone() for key, each in load_file(folder / "quantised" / "model.safetensors").items()}
        for name in [name for name in stored if ".experts." in name]:
            bank, _, fused = name.rpartition(".")
            leaves = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
            for index, expert in enumerate(exact.get_parameter(name).data):
                for leaf, part in zip(leaves, expert.T.chunk(len(leaves)), strict=True):
                    codes, state = quantize_4bit(
                        part.to(dtype).contiguous(), compress_statistics=double, quant_type=kind
                    )
                    stored[key := f"{bank}.{index}.{leaf}.weight"] = codes
                    stored |= {f"{key}.{end}": each.clone() for end, each in state.as_dict(packed=True).items()}
                    part.copy_(dequantised(codes, state))
            del stored[name]
        save_file(stored, folder / "quantised" / "model.safetensors", {"format": "pt"})
    exact.save_pretrained(folder / "dequantised")
    return Checkpoint(folder / "quantised", folder / "dequantised")
