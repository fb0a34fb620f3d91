"""All of a merged model's folder but its weights."""

import dataclasses
import json
import shutil
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ftkit.config.schema import Config
from ftkit.data.tokenizer import load_tokenizer
from ftkit.inference.merged_weights import MergedWeights
from ftkit.inference.settings import Settings
from ftkit.inference.turns import end_of_turn, end_tokens

_KEPT = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "LICEN[CS]E*", "NOTICE*", "USE_POLICY*")
_NOT_KEPT = ("config.json", "*.index.json", "adapter_config.json")
_VOCABULARY = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "tekken.json")
_TEMPLATES = ("chat_template.*", "additional_chat_templates")
_FROM_ADAPTER = ("*processor_config.json", "generation_config.json")


def write_config(folder: Path, merged: MergedWeights, dtype: str, unpacked: bool) -> None:
    """The base model's own text is edited, so that whatever could read it can read this."""
    config, adaptation = json.loads((merged.stored.folder / "config.json").read_bytes()), merged.adaptation
    text = config.get("text_config") or config
    if adaptation.resizes:
        for part in (text, config) if "vocab_size" in config else (text,):
            part["vocab_size"] = adaptation.adapted.sizes.vocabulary
    if adaptation.unties:
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
    if unpacked:
        config.pop("quantization_config", None)
    if dtype != "auto":
        config["dtype"] = dtype
        for part in (config, *(value for value in config.values() if isinstance(value, dict))):
            part.update({key: dtype for key in ("dtype", "torch_dtype") if key in part})
    _write_json(folder / "config.json", config)


def write_tokenizer_and_rest(folder: Path, base: Path, settings: Settings, tokenizer: Any) -> None:
    original = load_tokenizer(dataclasses.replace(Config(), model=settings.config.model))
    new_template = tokenizer is not None and tokenizer.chat_template != getattr(original, "chat_template", None)
    replaced: tuple[str, ...] = ()
    if new_template or _rules(tokenizer) != _rules(original):
        tokenizer.save_pretrained(folder)
        replaced = _VOCABULARY + _TEMPLATES if new_template else _VOCABULARY
    _copy(base, folder, _KEPT + _TEMPLATES, but=_NOT_KEPT + replaced)
    _copy(settings.folder, folder, _FROM_ADAPTER)
    if new_template:
        _stop_at_end_of_turn(folder, base, tokenizer)


def _rules(tokenizer: Any) -> object:
    if tokenizer is None:
        return None
    tokenizer("a")  # settles the padding and truncation that the backend's state includes
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    return rules, tokenizer.special_tokens_map


def _copy(source: Path, target: Path, patterns: Iterable[str], but: Iterable[str] = ()) -> None:
    for each in source.iterdir():
        if any(fnmatch(each.name, name) for name in patterns) and not any(fnmatch(each.name, name) for name in but):
            if each.is_dir():
                (target / each.name).mkdir(exist_ok=True)
                _copy(each, target / each.name, ["*"])
            else:
                shutil.copyfile(each, target / each.name)  # contents, where the hub's cache has links


def _stop_at_end_of_turn(folder: Path, base: Path, tokenizer: Any) -> None:
    """A template that the base model never had may end a turn with a token at which nothing would stop."""
    file, known = folder / "generation_config.json", end_tokens(folder, base)
    if (token := end_of_turn(tokenizer, {})[0]) is not None and token not in known:
        generation = json.loads(file.read_bytes()) if file.is_file() else {}
        generation.pop("_from_model_config", None)  # or transformers takes the ids from config.json again
        _write_json(file, generation | {"eos_token_id": [*known, token]})


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")
