"""What a torchtune run leaves: the adapter's tensors, and the few facts about it in the files around them."""

import contextlib
import json
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ftkit.config.yaml_files import read_config_file
from ftkit.errors import UserError

_WRAPPERS = re.compile(r"(_checkpoint_wrapped_module|_orig_mod)\.")


@dataclass(frozen=True)
class Saved:
    """A torchtune adapter's tensors, with its alpha and its base model where the run's files give them."""

    file: Path
    tensors: dict[str, Tensor]  # under torchtune's names
    alpha: float | None
    base: str | None  # a folder or a hub id


def read_saved(source: Path) -> Saved:
    """Read a torchtune adapter from its file or its run's folder."""
    file = _find(source) if source.is_dir() else source
    peft, run = _json(file.with_name("adapter_config.json")), _run_config(file.parent)
    alpha = peft.get("lora_alpha") or run["model"].get("lora_alpha")
    folder = Path(str(run["checkpointer"].get("checkpoint_dir", "")))
    folder = folder.parent if folder.name == "original" else folder
    bases = (
        str(folder.absolute()) if folder.name and (folder / "config.json").is_file() else None,
        peft.get("base_model_name_or_path"),
        _json(file.with_name("original_repo_id.json")).get("repo_id"),
    )
    base = next((each for each in bases if each and isinstance(each, str)), None)
    return Saved(file, _load(file), alpha if isinstance(alpha, int | float) and alpha > 0 else None, base)


def _find(folder: Path) -> Path:
    """Return the adapter file of the last epoch or step in a run's folder."""
    for pattern in ("adapter_model.pt", "adapter_*.pt", "*_*/adapter_model.pt", "adapter_model.*"):
        if files := list(folder.glob(pattern)):
            return max(files, key=lambda file: list(map(int, re.findall(r"\d+", str(file.relative_to(folder))))))
    raise UserError(
        f"There is no torchtune adapter in {folder}: neither it nor a folder in it has an adapter_model.pt."
    )


def _load(file: Path) -> dict[str, Tensor]:
    """Load an adapter's tensors in float32, without running any pickled code."""
    try:
        stored = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{file} is damaged, or holds more than tensors. ftkit runs no code from such a file."
        ) from error
    except (OSError, RuntimeError, EOFError, LookupError, ValueError, SafetensorError) as error:
        raise UserError(f"Cannot read {file}: {str(error).partition(chr(10))[0] or 'it is cut short'}") from error
    plain = isinstance(stored, dict) and all(type(key) is str and isinstance(stored[key], Tensor) for key in stored)
    if not plain or not any("lora_" in key for key in stored):
        raise UserError(f"{file} holds no adapter. torchtune saves it as adapter_model.pt.")
    if any(".lora_A" in key for key in stored):
        raise UserError(f"{file} has PEFT's names already. To convert a torchtune adapter, give its adapter_model.pt.")
    if damaged := next((key for key, tensor in stored.items() if not tensor.isfinite().all()), None):
        raise UserError(f"{damaged} in {file} is not finite. The run had diverged; take an earlier epoch.")
    return {_WRAPPERS.sub("", key): tensor.detach().float() for key, tensor in stored.items()}


def _json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes()) if file.exists() else {}
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {file}: {error}") from error
    return content if isinstance(content, dict) else {}


def _run_config(folder: Path) -> dict[str, dict[str, Any]]:
    """Read the copy of the config that torchtune's loggers write into the run's folder, if there is one."""
    content: dict[str, Any] = {}
    for run in (folder.absolute().parent, folder):
        with contextlib.suppress(UserError):
            content = read_config_file(str(run / "torchtune_config.yaml"))
    return {name: content[name] if isinstance(content.get(name), dict) else {} for name in ("model", "checkpointer")}
