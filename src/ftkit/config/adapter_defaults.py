"""The keys that an existing adapter sets for a run that starts from it."""

import json
from pathlib import Path
from typing import Any

import yaml

from ftkit.errors import UserError

# Written beside an adapter: the ftkit keys that PEFT's own config has no place for.
SETTINGS_FILE = "ftkit.yaml"
SAVED_DATASET_KEYS = ("system_prompt", "chat_template_kwargs", "added_tokens")

_FROM_PEFT = {
    "base_model_name_or_path": "model.path",
    "revision": "model.revision",
    "r": "lora.rank",
    "lora_alpha": "lora.alpha",
    "use_rslora": "lora.use_rslora",
    "target_modules": "lora.target_modules",
}


def find_adapter(path: str) -> Path:
    """The folder with the adapter's files, given that folder, a checkpoint or a run."""
    for folder in (Path(path).expanduser(), Path(path).expanduser() / "adapter"):
        if (folder / "adapter_config.json").is_file():
            return folder
    raise UserError(f"There is no adapter in {path}: neither it nor its adapter/ folder has an adapter_config.json.")


def read_peft_config(folder: Path) -> dict[str, Any]:
    file = folder / "adapter_config.json"
    try:
        peft = json.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {file}: {error}") from error
    if not isinstance(peft, dict) or peft.get("peft_type") != "LORA":
        raise UserError(f"{file} does not describe a LoRA adapter.")
    return peft


def adapter_defaults(path: str) -> dict[str, Any]:
    """Dotted keys and their values."""
    folder = find_adapter(path)
    peft = read_peft_config(folder)
    values = {ours: peft[theirs] for theirs, ours in _FROM_PEFT.items() if peft.get(theirs) not in (None, "")}
    values["lora.experts"] = bool(peft.get("target_parameters"))
    if (folder / SETTINGS_FILE).is_file():
        try:
            saved = yaml.safe_load((folder / SETTINGS_FILE).read_text(encoding="utf-8"))["dataset"]
            values |= {f"dataset.{name}": saved[name] for name in SAVED_DATASET_KEYS if name in saved}
        except (OSError, ValueError, yaml.YAMLError, KeyError, TypeError) as error:
            raise UserError(f"Cannot read {folder / SETTINGS_FILE}: {error}") from error
    return values
