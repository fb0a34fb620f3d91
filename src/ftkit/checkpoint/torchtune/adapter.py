"""torchtune's factors as a PEFT adapter that computes the same."""

import functools
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig as PeftConfig
from safetensors.torch import save_file
from torch import Tensor

from ftkit.adapters.peft_format import PREFIX
from ftkit.checkpoint.new_folder import new_folder, refuse_taken
from ftkit.checkpoint.stored_weights import StoredWeights
from ftkit.checkpoint.torchtune.layers import REORDERED, Place, place_of
from ftkit.checkpoint.torchtune.saved import Saved, read_saved
from ftkit.config.adapter_defaults import WEIGHTS_FILE
from ftkit.config.schema import ModelConfig
from ftkit.errors import UserError
from ftkit.models.description import describe_model
from ftkit.models.skeleton import build_skeleton
from ftkit.runtime import log
from ftkit.runtime.hub import model_folder

_LINEAR = re.compile(r"(.+)\.(?:lora_([ab])\.weight|(magnitude))")
_EXPERTS = re.compile(r"(.+\.experts)\.lora_(gate|up|down)_([ab])")
_EXPERT_LAYERS = {"gate": "w1", "up": "w3", "down": "w2"}

Factors = dict[str, Tensor]  # `a` is [..., rank, in] and `b` is [..., out, rank]; DoRA has a `magnitude`
Parts = list[tuple[Place, Factors]]  # all that lie in one of transformers' layers


def convert_adapter(source: Path, out: Path, base: ModelConfig | None, alpha: float | None) -> None:
    """Write torchtune's adapter at `source` into `out`, in PEFT's format.

    `base` and `alpha` replace what the files around the adapter say.
    """
    refuse_taken(out := out.resolve())
    saved = read_saved(source)
    if (alpha := alpha or saved.alpha) is None:
        raise UserError(f"No file beside {saved.file} gives the run's lora_alpha. Add it, as in lora.alpha=16.")
    # The config.json beside an adapter is the base model's. The weights there have the adapter merged in.
    beside = saved.file.parent if base is None and saved.file.with_name("config.json").is_file() else None
    base = base or (ModelConfig(path=saved.base) if saved.base else None)
    sizes = ModelConfig(path=str(beside)) if beside else base
    if sizes is None:
        raise UserError(f"No file beside {saved.file} names the base model. Add model.path=FOLDER_OR_HUB_ID.")
    description = describe_model(sizes)
    if (kind := description.config.model_type) not in REORDERED:
        raise UserError(f"{sizes.path} is a {kind} model. torchtune's adapters convert for: {', '.join(REORDERED)}.")
    model = build_skeleton(description.model_class, description.config, torch.float32)

    @functools.cache
    def base_weights() -> StoredWeights:
        if base is None:
            raise UserError("This DoRA adapter needs the base model's weights. Add model.path=FOLDER_OR_HUB_ID.")
        return StoredWeights(model_folder(base, weights=True), description)

    layers = _by_layer(saved, model)
    rank = next(iter(layers.values()))[0][1]["a"].shape[-2]
    # Parts that become one layer keep their own factors, side by side. PEFT has one rank, so the rest get zeros.
    widening = max(map(len, layers.values()))
    tensors: dict[str, Tensor] = {}
    for path, parts in layers.items():
        shape = _weight_shape(model, path, saved)
        _check_shapes(path, parts, shape, rank, saved)
        tensors |= _stored(path, *_joined(parts, shape, rank * widening))
        if "magnitude" in parts[0][1]:
            tensors |= _dora(path, parts, model, alpha / rank, base_weights)
    config = _peft_config(list(layers), tensors, model, base, rank * widening, alpha * widening)
    _write(out, tensors, config)
    if widening > 1:
        log.info(f"Several of torchtune's layers are one in transformers, so rank {rank} became {rank * widening}.")
    if config["bias"] != "none":
        log.info("torchtune's DoRA scales biases, so the adapter holds them. Further training leaves them as they are.")
    if kind == "gemma2":
        log.warn("torchtune 0.6.1's Gemma 2 is not transformers' model, so the logits differ. See docs/torchtune.md.")
    if base is None:
        log.warn("No file names the base model, so the adapter does not either. model.path=… would record it.")


def _by_layer(saved: Saved, model: Any) -> dict[str, Parts]:
    """Group torchtune's factors by the transformers layer that they adapt."""
    theirs: dict[str, Factors] = defaultdict(dict)
    for key, tensor in saved.tensors.items():
        if (found := _EXPERTS.fullmatch(key)) and tensor.ndim == 3:
            theirs[f"{found[1]}.{_EXPERT_LAYERS[found[2]]}"][found[3]] = tensor.mT
        elif (found := _LINEAR.fullmatch(key)) and tensor.ndim == (1 if found[3] else 2):
            theirs[found[1]][found[2] or found[3]] = tensor
        else:
            raise UserError(f"{saved.file} holds {key}, which is not part of a LoRA or DoRA adapter.")
    layers: dict[str, Parts] = defaultdict(list)
    # Experts take no DoRA, and PEFT cannot mix the two kinds.
    expected = {"a", "b"} | {"magnitude" for factors in theirs.values() if "magnitude" in factors}
    for name, factors in theirs.items():
        if missing := expected - set(factors):
            raise UserError(f"{saved.file} has no {min(missing)} for {name}, so PEFT cannot hold the adapter.")
        place = place_of(name, model)
        layers[place.path].append((place, factors))
    return layers


def _is_experts(path: str) -> bool:
    return path.split(".")[-2:-1] == ["experts"]


def _weight_shape(model: Any, path: str, saved: Saved) -> torch.Size:
    """Return the shape of a layer's weight, as [..., out, in]."""
    try:
        return model.get_parameter(path).mT.shape if _is_experts(path) else model.get_submodule(path).weight.shape
    except AttributeError:
        raise UserError(f"{saved.file} does not fit the model, which has no {path}. Check model.path.") from None


def _check_shapes(path: str, parts: Parts, shape: torch.Size, rank: int, saved: Saved) -> None:
    """Raise `UserError` unless the factors fit a weight of this shape."""
    *experts, outputs, inputs = shape
    for place, factors in parts:
        rows = place.rows or outputs
        wanted = {"a": [*experts, rank, inputs], "b": [*experts, rows, rank], "magnitude": [rows]}
        for name, tensor in factors.items():
            if list(tensor.shape) != wanted[name]:
                raise UserError(
                    f"{saved.file} does not fit the model: {name} of {path} is {list(tensor.shape)}, and should be "
                    f"{wanted[name]}. Check model.path."
                )


def _in_order(rows: Tensor, place: Place) -> Tensor:
    """Reorder a query or key projection's rows.

    torchtune pairs a head's rows 2i and 2i + 1 for RoPE, and transformers its two halves.
    """
    return rows if place.heads is None else rows.unflatten(0, (place.heads, -1, 2)).transpose(1, 2).flatten(0, 2)


def _rows(place: Place) -> slice:
    return slice(place.first_row, place.rows and place.first_row + place.rows)


def _joined(parts: Parts, shape: torch.Size, rank: int) -> tuple[Tensor, Tensor]:
    """Return one A and one B for a fused layer: the parts' As stacked, and their Bs on a block diagonal."""
    *experts, outputs, inputs = shape
    a, b = torch.zeros(*experts, rank, inputs), torch.zeros(*experts, outputs, rank)
    for index, (place, factors) in enumerate(parts):
        own = factors["a"].shape[-2]
        a[..., index * own : (index + 1) * own, :] = factors["a"]
        b[..., _rows(place), index * own : (index + 1) * own] = _in_order(factors["b"], place)
    return a, b


def _stored(path: str, a: Tensor, b: Tensor) -> dict[str, Tensor]:
    if _is_experts(path):  # PEFT takes Llama 4's [experts, in, out] for [experts, out, in], and wraps the module twice
        path = path.replace(".gate_up_proj", ".base_layer").removesuffix(".down_proj")
        a, b = b.mT.flatten(0, 1), a.permute(2, 1, 0).flatten(1)
    return {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}


def _dora(path: str, parts: Parts, model: Any, scale: float, base: Callable[[], StoredWeights]) -> dict[str, Tensor]:
    """Return a layer's DoRA magnitudes for PEFT, and its rescaled bias if it has one."""
    layer = model.get_submodule(path)
    magnitude, covered = torch.empty(layer.out_features), sum(len(factors["b"]) for _, factors in parts)
    if covered < layer.out_features or layer.bias is not None:
        weight = base().read(f"{path}.weight", ()).float()
        magnitude = weight.norm(dim=1)  # with it, a row that has no adapter stays as it is
    for place, factors in parts:
        magnitude[_rows(place)] = _in_order(factors["magnitude"], place)
    tensors = {f"{path}.lora_magnitude_vector": magnitude}
    if layer.bias is not None:  # torchtune scales it together with its row, and PEFT does not
        a, b = _joined(parts, weight.shape, sum(len(factors["a"]) for _, factors in parts))
        bias = base().read(f"{path}.bias", ()).float()
        tensors[f"{path}.base_layer.bias"] = bias * magnitude / (weight + scale * b @ a).norm(dim=1)
    return tensors


def _peft_config(
    paths: list[str], tensors: dict[str, Tensor], model: Any, base: ModelConfig | None, rank: int, alpha: float
) -> dict[str, Any]:
    """Return the contents of `adapter_config.json` for the converted tensors."""
    linears = [path for path in paths if not _is_experts(path)]
    leaves = {path.rpartition(".")[2] for path in linears}
    namesakes = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in leaves}
    local = base is not None and Path(base.path).expanduser().is_dir()
    config = PeftConfig(
        task_type="CAUSAL_LM",
        inference_mode=True,
        base_model_name_or_path=base and (str(Path(base.path).expanduser().absolute()) if local else base.path),
        revision=base and base.revision,
        r=rank,
        lora_alpha=int(alpha) if float(alpha).is_integer() else alpha,
        use_dora=any(key.endswith("magnitude_vector") for key in tensors),
        bias="lora_only" if any(key.endswith(".bias") for key in tensors) else "none",
        target_modules=sorted(leaves) if namesakes == set(paths) else linears,
        target_parameters=sorted(set(paths) - set(linears)) or None,
    )
    return config.to_dict()


def _write(out: Path, tensors: dict[str, Tensor], config: dict[str, Any]) -> None:
    with new_folder(out) as folder:
        (settings := folder / "adapter_config.json").write_text(json.dumps(config, indent=2, default=sorted) + "\n")
        stored = {PREFIX + key: tensor.contiguous() for key, tensor in tensors.items()}
        save_file(stored, folder / WEIGHTS_FILE, metadata={"format": "pt"})
        shutil.copymode(settings, folder / WEIGHTS_FILE)  # safetensors ignores the umask
