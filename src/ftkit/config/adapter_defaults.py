"""The keys that an existing adapter sets for a run that starts from it."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError, safe_open

from ftkit.errors import UserError

# Written beside an adapter: the ftkit keys that PEFT's own config has no place for.
SETTINGS_FILE = "ftkit.yaml"
WEIGHTS_FILE = "adapter_model.safetensors"
PROJECTOR = re.compile("projector|connector|merger|aligner|embed_vision")  # in the path of the layers between towers
SAVED_MODEL_KEYS = ("quantization", "text_only", "vocab_size")
SAVED_DATASET_KEYS = ("system_prompt", "chat_template_kwargs", "added_tokens")

_FROM_PEFT = {
    "base_model_name_or_path": "model.path",
    "revision": "model.revision",
    "r": "lora.rank",
    "lora_alpha": "lora.alpha",
    "use_rslora": "lora.use_rslora",
    "use_dora": "lora.use_dora",
    "rank_pattern": "lora.rank_pattern",
    "alpha_pattern": "lora.alpha_pattern",
    "ensure_weight_tying": "lora.ensure_weight_tying",
}
_FIRST_FACTOR = re.compile(r"(.*)\.lora_(embedding_)?A\b")


def find_adapter(path: str) -> Path:
    """Return the folder with an adapter's files, given that folder, a checkpoint or a run."""
    for folder in (Path(path).expanduser(), Path(path).expanduser() / "adapter"):
        if (folder / "adapter_config.json").is_file():
            return folder
    raise UserError(f"There is no adapter in {path}: neither it nor its adapter/ folder has an adapter_config.json.")


def read_peft_config(folder: Path) -> dict[str, Any]:
    """Return the content of a LoRA adapter's `adapter_config.json`."""
    file = folder / "adapter_config.json"
    try:
        peft = json.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {file}: {error}") from error
    if not isinstance(peft, dict) or peft.get("peft_type") != "LORA":
        raise UserError(f"{file} does not describe a LoRA adapter.")
    return peft


def _stored_keys(folder: Path) -> list[str]:
    """Return the names of an adapter's tensors, without PEFT's prefix."""
    try:
        with safe_open(folder / WEIGHTS_FILE, framework="np") as tensors:
            keys = tensors.keys()
    except (OSError, SafetensorError):
        return []  # reading the weights reports it
    return [key.removeprefix("base_model.model.") for key in keys]


def _targets(peft: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    """Return the keys that say which layers are trained. They go by the stored tensors, whatever option chose them."""
    layers = [found[1] for key in keys if (found := _FIRST_FACTOR.match(key))]
    linears = [path for path in layers if not path.endswith((".experts", ".experts.base_layer"))]
    names = peft.get("target_modules") or []
    if (
        linears
        and isinstance(names, list)
        and not (peft.get("layers_to_transform") is not None or peft.get("exclude_modules"))
    ):
        names = [name for name in names if any(f".{path}".endswith(f".{name}") for path in linears)]
    elif linears:
        names = linears
    targets = {"lora.target_modules": names, "lora.experts": bool(peft.get("target_parameters"))}
    if saved := [name for name in peft.get("modules_to_save") or () if any(f".{name}." in f".{key}" for key in keys)]:
        targets["lora.modules_to_save"] = saved
    adapted, trained = ({_tower_key(path) for path in paths} for paths in (linears, keys))
    for key in ("model.projector", "model.vision_encoder") if keys else ():
        if key in adapted or key not in trained:  # one that is trained whole is in `modules_to_save`
            targets[key] = "lora" if key in adapted else "frozen"
    return targets


def _tower_key(path: str) -> str | None:
    if PROJECTOR.search(path):
        return "model.projector"
    return "model.vision_encoder" if re.search("vision|visual|audio", path) else None


def trained_tokens(peft: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the ids in PEFT's `trainable_token_indices`, in rising order."""
    indices = peft.get("trainable_token_indices") or []
    groups = indices.values() if isinstance(indices, dict) else [indices]
    return tuple(sorted({token for group in groups for token in group}))


def keys_of(peft: dict[str, Any], tensor_names: list[str]) -> dict[str, Any]:
    """Translate PEFT's config and the names of an adapter's tensors into dotted keys."""
    values = {ours: peft[theirs] for theirs, ours in _FROM_PEFT.items() if peft.get(theirs) not in (None, "")}
    return values | _targets(peft, tensor_names)


def read_record(folder: Path) -> dict[str, Any]:
    """Return the sections of an adapter's `ftkit.yaml`. Another tool's adapter has none."""
    file = folder / SETTINGS_FILE
    try:
        return dict(yaml.safe_load(file.read_text(encoding="utf-8"))) if file.is_file() else {}
    except (OSError, ValueError, yaml.YAMLError, TypeError) as error:
        raise UserError(f"Cannot read {file}: {error}") from error


def adapter_defaults(path: str) -> dict[str, Any]:
    """Return the dotted keys that an adapter sets, with their values."""
    folder = find_adapter(path)
    values = keys_of(read_peft_config(folder), _stored_keys(folder))
    if saved := read_record(folder):
        try:
            dataset = saved["dataset"]
            values |= {f"dataset.{name}": dataset[name] for name in SAVED_DATASET_KEYS if name in dataset}
            model = saved.get("model", {})
            values |= {f"model.{name}": model[name] for name in SAVED_MODEL_KEYS if model.get(name)}
            if saved.get("lora", {}).get("ensure_weight_tying"):  # PEFT's own flag is off beside a head's bias
                values["lora.ensure_weight_tying"] = True
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"Cannot read {folder / SETTINGS_FILE}: {error}") from error
    return values
