"""An adapter folder that PEFT loads: reading one to start from, and writing one."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
import yaml
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ftkit.adapters.lora import trainable_parameters
from ftkit.adapters.peft_format import peft_config, refuse_other_variants, to_peft
from ftkit.checkpoint.model_card import model_card
from ftkit.config.adapter_defaults import SAVED_DATASET_KEYS, SETTINGS_FILE, find_adapter, read_peft_config
from ftkit.config.schema import Config, LoraConfig
from ftkit.errors import UserError

WEIGHTS_FILE = "adapter_model.safetensors"


@dataclasses.dataclass(frozen=True)
class StoredAdapter:
    where: str
    tensors: Mapping[str, Tensor]  # under PEFT's keys


def read_adapter(path: str, lora: LoraConfig) -> StoredAdapter:
    folder = find_adapter(path)
    peft = read_peft_config(folder)
    refuse_other_variants(peft, str(folder))
    for key, theirs in (("rank", "r"), ("alpha", "lora_alpha"), ("use_rslora", "use_rslora")):
        if getattr(lora, key) != peft.get(theirs, False):
            raise UserError(
                f"The adapter in {folder} has lora.{key}={peft.get(theirs, False)}, and this run sets "
                f"{getattr(lora, key)}, which would change what it computes. Leave lora.{key} out."
            )
    if not (folder / WEIGHTS_FILE).is_file():
        raise UserError(f"{folder} has no {WEIGHTS_FILE}. ftkit reads no pickled adapters: save it with safetensors.")
    try:
        tensors = load_file(folder / WEIGHTS_FILE)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {folder / WEIGHTS_FILE}: {error}") from error
    _refuse_non_finite(tensors, f"The adapter in {folder} is damaged")
    return StoredAdapter(str(folder), tensors)


@torch.no_grad()
def gather_adapter(model: nn.Module, keep: bool = True) -> dict[str, Tensor]:
    """The contents of PEFT's file, on the host. Every rank must call it; only those that `keep` hold the result."""
    whole = {}
    for name, parameter in trainable_parameters(model):
        sharded = cast(DTensor, parameter)
        tensor = sharded.full_tensor()
        if keep:
            whole[name] = tensor.to("cpu", copy=True)
    return to_peft(model, whole) if keep else {}


def write_adapter(folder: Path, tensors: dict[str, Tensor], model: nn.Module, config: Config, tokenizer: Any) -> None:
    """On one rank, with `tensors` from `gather_adapter`."""
    _refuse_non_finite(tensors, "The adapter was not saved. Lower optimizer.lr")
    local_base = Path(config.model.path).expanduser()
    base = str(local_base.absolute()) if local_base.is_dir() else config.model.path
    peft = peft_config(model, config.lora, base, config.model.revision).to_dict() | {"inference_mode": True}
    settings = {name: value for name, value in dataclasses.asdict(config.dataset).items() if name in SAVED_DATASET_KEYS}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(peft, indent=2, sort_keys=True, default=sorted) + "\n")
    (folder / SETTINGS_FILE).write_text(yaml.safe_dump({"dataset": settings}, allow_unicode=True), encoding="utf-8")
    (folder / "README.md").write_text(model_card(config, base, type(model).__name__), encoding="utf-8")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def _refuse_non_finite(tensors: Mapping[str, Tensor], consequence: str) -> None:
    for key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise UserError(f"{key} is not finite. {consequence}.")
