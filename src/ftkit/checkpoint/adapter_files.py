"""An adapter folder that PEFT loads: what it holds, and writing one."""

import dataclasses
import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import yaml
from safetensors.torch import save_file
from torch import Tensor, nn

from ftkit.adapters.lora import Lora, TokenRows, adapters_of
from ftkit.adapters.peft_format import PREFIX, peft_config
from ftkit.checkpoint.adapter_record import AdapterRecord
from ftkit.checkpoint.model_card import model_card
from ftkit.checkpoint.peft_loading import refuse_non_finite
from ftkit.config.adapter_defaults import SETTINGS_FILE, WEIGHTS_FILE
from ftkit.config.schema import Config

_OF_AN_ADAPTER = re.compile(r"\.(lora_\w+|trainable_tokens_delta)\b")
_OF_A_WRAPPED_LAYER = re.compile(r"(?:\.token_adapter)?\.base_layer\.(weight|bias)$")


@dataclasses.dataclass(frozen=True)
class StoredAdapter:
    """An adapter that has been read from its folder, to start a run from."""

    where: str
    tensors: Mapping[str, Tensor]  # under PEFT's keys
    # PEFT also saves the frozen weights of embeddings that have an adapter. These are under the model's names.
    base: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    # By table, the places among its trained rows that start from the frozen table, and the token of each.
    unset_rows: Mapping[str, Mapping[int, int]] = dataclasses.field(default_factory=dict)
    bias: str = "none"  # PEFT's option. With any other value, the biases in `base` were trained


def split_frozen(tensors: Mapping[str, Tensor], peft: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Split an adapter's tensors into the trained ones, by PEFT's keys, and the frozen ones, by the model's names."""
    trained, frozen = {}, {}
    for key, tensor in tensors.items():
        whole = any(f".{name}." in key for name in peft.get("modules_to_save") or ())
        if _OF_A_WRAPPED_LAYER.search(key) or not (whole or _OF_AN_ADAPTER.search(key)):
            frozen[_OF_A_WRAPPED_LAYER.sub(r".\1", key.removeprefix(PREFIX))] = tensor
        else:
            trained[key] = tensor
    return trained, frozen


def companion_files(model: nn.Module, config: Config, tokenizer: Any, record: AdapterRecord) -> dict[str, bytes]:
    """Return every file of an adapter folder but its trained tensors, by path. None of them changes in a run."""
    local_base = Path(config.model.path).expanduser()
    base = str(local_base.absolute()) if local_base.is_dir() else config.model.path
    peft = peft_config(model, config.lora, base, record.commit).to_dict() | {
        "inference_mode": True,
        "bias": record.bias,
    }
    texts = {
        # Only the outer keys are sorted, since the order of the patterns counts.
        "adapter_config.json": json.dumps(dict(sorted(peft.items())), indent=2, default=sorted) + "\n",
        SETTINGS_FILE: yaml.safe_dump(record.as_settings(config), allow_unicode=True),
        "README.md": model_card(model, config, record, has_tokenizer=tokenizer is not None),
    }
    files = {name: text.encode() for name, text in texts.items()}
    if record.frozen:
        files[WEIGHTS_FILE] = safetensors.torch.save(_under_pefts_keys(model, record.frozen))
    if tokenizer is not None:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            saved = (each for each in Path(folder).rglob("*") if each.is_file())
            files |= {each.relative_to(folder).as_posix(): each.read_bytes() for each in saved}
    return files


def _under_pefts_keys(model: nn.Module, frozen: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename frozen tensors for PEFT's file.

    PEFT looks for a frozen tensor inside whatever it has wrapped around the layer.
    """
    wrappers = {each.name: ".base_layer" for each in adapters_of(model) if isinstance(each, Lora)}
    wrappers |= {each.name: ".token_adapter.base_layer" for each in adapters_of(model) if isinstance(each, TokenRows)}
    places = (name.rpartition(".") for name in frozen)
    return {
        f"{PREFIX}{path}{wrappers.get(path, '')}.{leaf}": frozen[f"{path}.{leaf}"].clone() for path, _, leaf in places
    }


def write_adapter(folder: Path, tensors: dict[str, Tensor], companions: Mapping[str, bytes]) -> None:
    """Write an adapter folder from whole tensors under PEFT's keys. One rank calls it."""
    refuse_non_finite(tensors, "The adapter was not saved. Lower optimizer.lr")
    for name, content in companions.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    frozen = safetensors.torch.load(companions[WEIGHTS_FILE]) if WEIGHTS_FILE in companions else {}
    save_file(frozen | tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    (folder / WEIGHTS_FILE).chmod((folder / SETTINGS_FILE).stat().st_mode)  # safetensors ignores the umask
