"""How checkpoints lay out quantised weights, and how to read any slice of one.

| Format | Codes | Scales |
|---|---|---|
| FP8 | `weight`, in E4M3 | `weight_scale_inv`, one for each block. Blocks at the edges may be smaller |
| bitsandbytes | `weight`, flat, two a byte | `weight.absmax`, which double quantisation stores as eight-bit codes |
| MXFP4 | `NAME_blocks` [experts, out, in / 32, 16] | `NAME_scales` [experts, out, in / 32], powers of two |
"""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from ftkit.adapters.quantisation.config import Quantisation, unsupported
from ftkit.adapters.quantisation.formats import BITSANDBYTES_KINDS, MXFP4, Format, levels_of, unpack_codes
from ftkit.errors import UserError
from ftkit.runtime.safetensors_files import StoredTensor
from ftkit.runtime.shards import Box

Part = Literal["values", "codes", "scales"]
_ACTIVATION_SCALES = ("activation_scale", "input_scale", "qscale_act")  # ftkit does not quantise activations


class Weight:
    """One tensor of a model, as its files hold it. This class serves those that are not quantised."""

    format: Format | None = None

    def __init__(self, tensor: StoredTensor) -> None:
        self.key, self.file, self.shape = tensor.key, tensor.file, tensor.shape
        self.dtype = tensor.dtype  # of a quantised weight: the 16-bit dtype in which it is written out
        self.tensors = [tensor]  # all that it is stored as

    def read(self, box: Box = (), part: Part = "values") -> Tensor:
        """Return `weight[box]`, dequantised to float32 if it is quantised; or else each value's code or scale.

        For scales, the box's slices may have steps.
        """
        return self.tensors[0].read(box)


class Transposed(Weight):
    """A weight whose last two axes are stored the other way round."""

    def __init__(self, stored: Weight) -> None:
        vars(self).update(key=stored.key, file=stored.file, dtype=stored.dtype, tensors=stored.tensors)
        self.stored, self.shape = stored, (*stored.shape[:-2], stored.shape[-1], stored.shape[-2])
        self.format = stored.format and dataclasses.replace(stored.format, transposed=not stored.format.transposed)

    def read(self, box: Box = (), part: Part = "values") -> Tensor:
        *leading, rows, columns = whole_box(box, self.shape)
        return self.stored.read((*leading, columns, rows), part).mT


def whole_box(box: Box, shape: tuple[int, ...]) -> Box:
    """Return a slice for every axis, each with its start, stop and step."""
    slices = (*box, *[slice(None)] * (len(shape) - len(box)))
    return tuple(slice(*each.indices(size)) for each, size in zip(slices, shape, strict=True))


def _indices(axis: slice) -> Tensor:
    return torch.arange(axis.start, axis.stop, axis.step)


class _Quantised(Weight):
    """A stored weight of codes and scales. Subclasses read those for a slice, and `read` dequantises it."""

    format: Format

    def read(self, box: Box = (), part: Part = "values") -> Tensor:
        box = whole_box(box, self.shape)
        if any(axis.start >= axis.stop for axis in box):
            return torch.empty([max(0, axis.stop - axis.start) for axis in box])
        if part != "values":
            return self._codes(box) if part == "codes" else self._scales(box)
        codes = self._codes(box)
        levels = self._levels().index_select(0, codes.flatten().int()).view(codes.shape)
        return levels.mul_(self._scales(box)).to(self.format.rounds_to).float()

    def _levels(self) -> Tensor:
        return levels_of(self.format.kind)

    def _codes(self, box: Box) -> Tensor:
        raise NotImplementedError

    def _scales(self, box: Box) -> Tensor:
        raise NotImplementedError

    def _damaged(self, finding: str) -> UserError:
        return UserError(f"The quantised {self.key} in {self.file} is damaged: {finding}. Download the model again.")


def _grid_scales(grid: StoredTensor, block: tuple[int, int], box: Box) -> Tensor:
    """Look up the float32 scale of each value in `box`, in a grid [..., rows, columns] with one for each block."""
    *leading, rows, columns = box
    top = rows.start // block[0]
    scales = grid.read((*leading, slice(top, (rows.stop - 1) // block[0] + 1)))
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    return scales.index_select(-1, _indices(columns) // block[1]).index_select(-2, _indices(rows) // block[0] - top)


class _Fp8(_Quantised):
    """An FP8 weight with a scale for each block."""

    def __init__(self, codes: StoredTensor, scales: StoredTensor, stated: Format, dtype: torch.dtype) -> None:
        super().__init__(codes)
        self.dtype, self.tensors = dtype, [codes, scales]
        *experts, rows, columns = codes.shape
        if math.prod(scales.shape) == math.prod(experts):  # one scale for each matrix
            scales = scales._replace(shape=(*experts, 1, 1))
        if len(scales.shape) != len(codes.shape) or list(scales.shape[:-2]) != experts or not scales.nbytes:
            raise self._damaged(f"it is {list(codes.shape)}, and its scales are {list(scales.shape)}")
        self._grid, block = scales, []
        for size, count, side in zip((rows, columns), scales.shape[-2:], stated.block, strict=True):
            if count != -(-size // side) and size % count:
                raise self._damaged(f"scales of {list(scales.shape)} fit no blocks of {list(codes.shape)} values")
            block.append(side if count == -(-size // side) else size // count)
        self._block = (block[0], block[1])
        # Under one scale, any block will do. With the config's, layers of different sizes can still be fused.
        held = stated.block if scales.shape[-2:] == (1, 1) else self._block
        self.format = Format("mxfp8" if scales.dtype in (torch.uint8, torch.float8_e8m0fnu) else "fp8", held)

    def _codes(self, box: Box) -> Tensor:
        return self.tensors[0].read(box).view(torch.uint8)

    def _scales(self, box: Box) -> Tensor:
        return _grid_scales(self._grid, self._block, box)


class _Mxfp4(_Quantised):
    """MXFP4 experts, stored as [experts, out, in], which is the transpose of the model's tensor."""

    def __init__(self, blocks: StoredTensor, scales: StoredTensor) -> None:
        super().__init__(blocks)
        self.key, self.dtype, self.tensors = blocks.key.removesuffix("_blocks"), torch.bfloat16, [blocks, scales]
        self.format, size = dataclasses.replace(MXFP4, transposed=False), MXFP4.block[1]
        if len(scales.shape) != 3 or blocks.shape != (*scales.shape, size // 2) or scales.dtype.itemsize != 1:
            raise self._damaged(f"its blocks are {list(blocks.shape)}, and its scales are {list(scales.shape)}")
        self.shape = (*scales.shape[:2], scales.shape[2] * size)

    def _codes(self, box: Box) -> Tensor:
        (*leading, columns), size = box, self.format.block[1]
        blocks = self.tensors[0].read((*leading, slice(columns.start // size, -(-columns.stop // size))))
        return unpack_codes("mxfp4", blocks.flatten(2))[..., columns.start % size :][
            ..., : columns.stop - columns.start
        ]

    def _scales(self, box: Box) -> Tensor:
        return _grid_scales(self.tensors[1], self.format.block, box)


class _Bitsandbytes(_Quantised):
    """A bitsandbytes weight [out, in]. `parts` are its other tensors, such as `absmax`, by their keys' endings."""

    def __init__(self, codes: StoredTensor, parts: Mapping[str, StoredTensor], kind: str) -> None:
        super().__init__(codes)
        self.tensors, self._parts = [codes, *parts.values()], parts
        # `bnb_4bit_quant_storage` may have declared the bytes to be floats.
        self._bytes = codes._replace(shape=(codes.nbytes,), dtype=torch.uint8)
        try:
            state = json.loads(parts[f"quant_state.bitsandbytes__{kind}"].read().numpy().tobytes())
            rows, columns = self.shape = tuple(state["shape"])
            self.format = Format(kind, (1, state["blocksize"]), rounds_to=getattr(torch, state["dtype"]))
            self._nested = (state["nested_blocksize"], state["nested_offset"]) if "nested_offset" in state else None
            blocks = -(-rows * columns // state["blocksize"])
            sizes = {"absmax": blocks, "quant_map": 16}
            sizes |= {"nested_absmax": -(-blocks // self._nested[0]), "nested_quant_map": 256} if self._nested else {}
            fits = all(parts[name].shape == (size,) for name, size in sizes.items())
        except (KeyError, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise self._damaged(f"its quant_state cannot be used ({type(error).__name__}: {error})") from error
        if not fits or codes.nbytes != -(-rows * columns // 2):
            raise self._damaged(f"its tensors are not those of a {rows} × {columns} matrix")
        self.dtype = torch.float16 if self.format.rounds_to == torch.float16 else torch.bfloat16

    def _levels(self) -> Tensor:
        return self._parts["quant_map"].read().float()

    def _codes(self, box: Box) -> Tensor:
        start, stop = box[0].start * self.shape[1], box[0].stop * self.shape[1]
        codes = unpack_codes(self.format.kind, self._bytes.read((slice(start // 2, -(-stop // 2)),)))
        return codes[start % 2 :][: stop - start].view(-1, self.shape[1])[:, box[1]]

    def _scales(self, box: Box) -> Tensor:
        """Return the scale of each value in `box`, undoing double quantisation."""
        blocks = (_indices(box[0])[:, None] * self.shape[1] + _indices(box[1])) // self.format.block[1]
        first, last = int(blocks[0, 0]), int(blocks[-1, -1]) + 1
        scales = self._parts["absmax"].read((slice(first, last),))
        if self._nested is not None:
            size, offset = self._nested
            factors = self._parts["nested_absmax"].read()[torch.arange(first, last) // size]
            scales = self._parts["nested_quant_map"].read()[scales.int()] * factors + offset
        return scales.float().take(blocks.sub_(first))


def group_weights(
    tensors: Mapping[str, StoredTensor], quantisation: Quantisation | None, dtype: torch.dtype | None
) -> dict[str, Weight]:
    """Join each quantised weight's tensors into one `Weight`, under the key that it would have unquantised.

    The files decide what is quantised, whatever the config's list of exceptions says. `dtype` is the config's.
    """
    stated = quantisation.format if quantisation else None
    narrow = torch.float16 if dtype == torch.float16 else torch.bfloat16
    found = (_quantised_weight(each, tensors, stated, narrow) for each in tensors.values()) if stated else ()
    quantised = [weight for weight in found if weight is not None]
    taken = {tensor.key for weight in quantised for tensor in weight.tensors}
    unused = _ACTIVATION_SCALES if stated and stated.bits == 8 else ()
    plain = [Weight(tensor) for key, tensor in tensors.items() if key not in taken and not key.endswith(unused)]
    return {weight.key: weight for weight in (*plain, *quantised)}


def _quantised_weight(
    tensor: StoredTensor, tensors: Mapping[str, StoredTensor], stated: Format, dtype: torch.dtype
) -> Weight | None:
    """Return the weight whose codes `tensor` holds, if it holds any."""
    key = tensor.key
    if stated.is_bitsandbytes:
        for kind in (kind for kind in BITSANDBYTES_KINDS if f"{key}.quant_state.bitsandbytes__{kind}" in tensors):
            names = ("absmax", "quant_map", "nested_absmax", "nested_quant_map", f"quant_state.bitsandbytes__{kind}")
            parts = {name: tensors[f"{key}.{name}"] for name in names if f"{key}.{name}" in tensors}
            return _Bitsandbytes(tensor, parts, kind)
    elif stated.kind == "mxfp4":
        if key.endswith("_blocks") and (scales := tensors.get(key.removesuffix("_blocks") + "_scales")):
            return Transposed(_Mxfp4(tensor, scales))
    elif tensor.dtype == torch.float8_e4m3fn and len(tensor.shape) > 1:
        module = key.removesuffix(".weight")
        for name in (f"{key}_scale_inv", f"{key}_scale", f"{module}.scale", f"{module}.qscale_weight"):
            if name in tensors:
                return _Fp8(tensor, tensors[name], stated, dtype)
    return None


def refuse_unscaled(weight: Weight, quantisation: Quantisation | None) -> None:
    """Refuse a tensor of codes in the place of a floating-point parameter. Read as values, they would be nonsense."""
    if weight.format is not None or (weight.dtype.is_floating_point and weight.dtype.itemsize > 1):
        return
    found = f"{weight.file} holds {weight.key} as {str(weight.dtype).removeprefix('torch.')}"
    if quantisation is not None:
        raise unsupported(f"{found}, without the scales or the dtype that {quantisation.name} has")
    if weight.file.with_name("hf_quant_config.json").is_file():
        raise unsupported(f"{found}: it is quantised with NVIDIA's ModelOpt")
    raise unsupported(f"{found}, and config.json has no quantization_config that says how to read it")
