"""An adapter folder that PEFT loads: reading one to start from, and writing one."""

import dataclasses
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ftkit.adapters.peft_format import (
    PREFIX,
    adapts_tied_weight,
    generates,
    peft_config,
    refuse_other_tokens,
    refuse_other_variants,
)
from ftkit.checkpoint.model_card import model_card
from ftkit.config.adapter_defaults import (
    SAVED_DATASET_KEYS,
    SETTINGS_FILE,
    TRAINED_ON_KEYS,
    WEIGHTS_FILE,
    find_adapter,
    read_peft_config,
)
from ftkit.config.schema import Config, LoraConfig
from ftkit.errors import UserError

_OF_ITS_MEANING = {"rank": "r", "alpha": "lora_alpha"} | {
    key: key for key in ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern")
}


@dataclasses.dataclass(frozen=True)
class StoredAdapter:
    where: str
    tensors: Mapping[str, Tensor]  # under PEFT's keys
    # PEFT also saves the frozen weights of embeddings that have an adapter. These are under the model's names.
    base: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)


def read_adapter(path: str, lora: LoraConfig, tokens: Sequence[int] | None = None) -> StoredAdapter:
    """`tokens` are the ids whose embeddings the run trains."""
    folder = find_adapter(path)
    peft = read_peft_config(folder)
    refuse_other_variants(peft, str(folder))
    if tokens is not None:
        refuse_other_tokens(peft, tokens, str(folder))
    for key, theirs in _OF_ITS_MEANING.items():
        ours = getattr(lora, key)
        stored = peft.get(theirs) or type(ours)()
        # Of several patterns that match a layer, the first counts.
        if ours != stored or (isinstance(ours, dict) and list(ours) != list(stored)):
            raise UserError(
                f"The adapter in {folder} has lora.{key}={stored}, and this run sets {ours}, which would change what "
                f"it computes. Leave lora.{key} out."
            )
    tensors = read_tensors(folder)
    frozen = [key for key in tensors if key.endswith((".base_layer.weight", ".base_layer.bias"))]
    base = {key.removeprefix(PREFIX).replace(".base_layer", ""): tensors.pop(key) for key in frozen}
    return StoredAdapter(str(folder), tensors, base)


def read_tensors(folder: Path) -> dict[str, Tensor]:
    if not (folder / WEIGHTS_FILE).is_file():
        raise UserError(f"{folder} has no {WEIGHTS_FILE}. ftkit reads no pickled adapters: save it with safetensors.")
    try:
        tensors = load_file(folder / WEIGHTS_FILE)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {folder / WEIGHTS_FILE}: {error}") from error
    _refuse_non_finite(tensors, f"The adapter in {folder} is damaged")
    return tensors


def companion_files(model: nn.Module, config: Config, tokenizer: Any) -> dict[str, bytes]:
    """All of an adapter folder but its weights, by path. Made once, since none of it changes in a run."""
    local_base = Path(config.model.path).expanduser()
    base = str(local_base.absolute()) if local_base.is_dir() else config.model.path
    peft = peft_config(model, config.lora, base, config.model.revision).to_dict() | {"inference_mode": True}
    dataset = dataclasses.asdict(config.dataset)
    settings = {
        "recipe": config.recipe,
        "model": {"quantization": config.model.quantization},
        "lora": {"ensure_weight_tying": config.lora.ensure_weight_tying},
        "dataset": {name: dataset[name] for name in SAVED_DATASET_KEYS},
        "trained_on": {name: dataset[name] for name in TRAINED_ON_KEYS},
    }
    texts = {
        "adapter_config.json": json.dumps(dict(sorted(peft.items())), indent=2, default=sorted)
        + "\n",  # patterns in order
        SETTINGS_FILE: yaml.safe_dump(settings, allow_unicode=True),
        "README.md": model_card(config, base, type(model).__name__, generates(model), adapts_tied_weight(model)),
    }
    files = {name: text.encode() for name, text in texts.items()}
    if tokenizer is not None:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            saved = (each for each in Path(folder).rglob("*") if each.is_file())
            files |= {each.relative_to(folder).as_posix(): each.read_bytes() for each in saved}
    return files


def write_adapter(folder: Path, tensors: dict[str, Tensor], companions: Mapping[str, bytes]) -> None:
    """On one rank, with whole tensors under PEFT's keys."""
    _refuse_non_finite(tensors, "The adapter was not saved. Lower optimizer.lr")
    for name, content in companions.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    (folder / WEIGHTS_FILE).chmod((folder / SETTINGS_FILE).stat().st_mode)  # safetensors ignores the umask


def _refuse_non_finite(tensors: Mapping[str, Tensor], consequence: str) -> None:
    for key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise UserError(f"{key} is not finite. {consequence}.")
