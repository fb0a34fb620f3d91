"""All of a merged model's folder but its weights.

Files are shipped by their exact names, since people keep notes, keys and data in a model's folder.
"""

import dataclasses
import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ftkit.checkpoint.merged.weights import MergedWeights
from ftkit.config.head import REWARD_HEAD, Head
from ftkit.config.schema import Config
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from ftkit.evaluate.settings import Settings
from ftkit.export.stop_tokens import write_stop_tokens
from ftkit.export.template_defaults import template_with_defaults
from ftkit.models.description import ModelDescription

_TOKENIZER_CONFIG, _PROCESSOR, _IMAGE_PROCESSOR = (
    "tokenizer_config.json",
    "processor_config.json",
    "preprocessor_config.json",
)
# transformers writes none of these again, and llama.cpp and slow tokenizers read them. Added tokens leave them valid.
_VOCABULARIES = (
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model", "tiktoken.model", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt"),
)
_TOKENIZER = ("tokenizer.json", _TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")
_TEMPLATE, _NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
_SETTINGS = (_PROCESSOR, _IMAGE_PROCESSOR, "video_preprocessor_config.json", "generation_config.json")
_LICENCE = re.compile(r"(LICEN[CS]E([-_](MODEL|CODE))?|NOTICE|USE_POLICY)(\.txt|\.md)?", re.IGNORECASE)
# These name Python files in the base's repository. The model was trained with transformers' own classes.
_REMOTE_CODE = ("auto_map", "custom_pipelines")


def write_config(
    folder: Path, merged: MergedWeights, dtype: torch.dtype | None, dequantised: bool, tokenizer: Any = None
) -> None:
    """Edit the base's `config.json`, as `write_tokenizer_and_rest` left it, so that whatever read that reads this."""
    config, adaptation = _read_json(folder / "config.json"), merged.adaptation
    text = config.get("text_config") or config
    if adaptation.resizes:
        for part in (text, config) if "vocab_size" in config else (text,):
            part["vocab_size"] = adaptation.adapted.sizes.vocabulary
        if rows := getattr(
            adaptation.adapted.text_config, "vocab_size_per_layer_input", None
        ):  # Gemma 4 has two tables
            text["vocab_size_per_layer_input"] = rows
    if adaptation.unties:
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
    if adaptation.adapted.classifies:
        _add_head(config, adaptation.adapted, tokenizer)
    if dtype is not None:
        name = config["dtype"] = str(dtype).removeprefix("torch.")
        for part in (config, *(value for value in config.values() if isinstance(value, dict))):
            part.update({key: name for key in ("dtype", "torch_dtype") if key in part})
    stale = ("quantization_config", "_pre_quantization_dtype") if dequantised else ()
    _write_json(folder / "config.json", _without(config, (*_REMOTE_CODE, "_name_or_path", *stale)))


def _add_head(config: dict[str, Any], model: ModelDescription, tokenizer: Any) -> None:
    """Make a config that of the sequence classifier, with its labels.

    A decoder needs a padding token to take a batch. A reward model gets none, since it would then pass over an answer's
    end token wherever that also pads.
    """
    config.pop("num_labels", None)
    config["architectures"] = [model.model_class.__name__]
    config |= {key: getattr(model.config, key) for key in ("id2label", "label2id", "problem_type")}
    pad_token, gives_rewards = getattr(tokenizer, "pad_token_id", None), Head.of_config(config) == REWARD_HEAD
    if model.text_config.pad_token_id is None and pad_token is not None and not gives_rewards:
        (config.get("text_config") or config)["pad_token_id"] = pad_token


def write_tokenizer_and_rest(folder: Path, base: Path, settings: Settings, tokenizer: Any) -> None:
    """Write the tokenizer, the chat template, the processor, the generation config and the licence."""
    copy_licence(base, folder)
    _copy(base, folder, [*_SETTINGS, "config.json"])
    _copy(settings.folder, folder, _SETTINGS)
    _reconcile_image_settings(folder, (settings.folder, base))
    stale: tuple[str, ...] = _REMOTE_CODE
    if tokenizer is not None:
        original = load_tokenizer(dataclasses.replace(Config(), model=settings.config.model))
        _write_tokenizer(folder, base, tokenizer, original)
        if _write_template(folder, base, settings, tokenizer, original):
            stale += ("chat_template",)
    for file in (folder / name for name in (_TOKENIZER_CONFIG, *_SETTINGS)):
        if (kept := _without(content := _read_json(file), stale)) != content:
            _write_json(file, kept)
    if tokenizer is not None:
        write_stop_tokens(folder, tokenizer, settings.trained_on.has_chats)


def copy_licence(base: Path, folder: Path) -> None:
    _copy(base, folder, [each.name for each in base.iterdir() if _LICENCE.fullmatch(each.name)])


def default_template(tokenizer: Any) -> str | None:
    """Return the chat template for a request without tools. A tokenizer may have several, by name."""
    templates = getattr(tokenizer, "chat_template", None)
    return templates.get("default") if isinstance(templates, dict) else templates


def is_model_file(name: str) -> bool:
    """Return whether a path in a model's folder is one of the files that this module writes."""
    is_template = re.fullmatch(rf"{_NAMED_TEMPLATES}/[^/]+\.jinja", name)
    known = (*_VOCABULARIES, *_TOKENIZER, *_SETTINGS, _TEMPLATE, "chat_template.json", "config.json")
    return name in known or bool(is_template or _LICENCE.fullmatch(name))


def _write_tokenizer(folder: Path, base: Path, tokenizer: Any, original: Any) -> None:
    """Ship the base model's own files where they still hold, since older readers may not take what is saved anew."""
    if original is not None and original.get_vocab().items() <= tokenizer.get_vocab().items():
        own = [name for name in original.vocab_files_names.values() if name not in _TOKENIZER]
        _copy(base, folder, [*_VOCABULARIES, *own])
    if _rules(tokenizer) == _rules(original):
        _copy(base, folder, _TOKENIZER)
    else:
        tokenizer.save_pretrained(folder)


def _rules(tokenizer: Any) -> object:
    """All that decides which tokens a text becomes."""
    if tokenizer is None:
        return None
    tokenizer("a")  # settles the padding and truncation that the backend's state includes
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    return rules, tokenizer.special_tokens_map


def _write_template(folder: Path, base: Path, settings: Settings, tokenizer: Any, original: Any) -> bool:
    """Write the chat template, and return whether it differs from the base model's."""
    dataset, before = settings.config.dataset, getattr(original, "chat_template", None)
    if not before and not tokenizer.chat_template and (dataset.system_prompt or dataset.chat_template_kwargs):
        # Some models keep their template with the processor alone.
        tokenizer.chat_template = _read_json(base / "chat_template.json").get("chat_template")
    template = template_with_defaults(tokenizer, dataset.system_prompt, dataset.chat_template_kwargs)
    if template == before:
        named = [f"{_NAMED_TEMPLATES}/{each.name}" for each in (base / _NAMED_TEMPLATES).glob("*.jinja")]
        _copy(base, folder, [_TEMPLATE, "chat_template.json", *named])
        return False
    tokenizer.chat_template = template
    tokenizer.save_chat_templates(folder, {}, filename_prefix=None, save_jinja_files=True)
    return True


def _reconcile_image_settings(folder: Path, sources: Iterable[Path]) -> None:
    """Give both of the processor's files the settings of the first source that has any.

    transformers 5 reads an image processor's settings from `processor_config.json`, and other tools from
    `preprocessor_config.json`.
    """
    processor = _read_json(folder / _PROCESSOR)
    if "image_processor" not in processor:
        return
    places = (
        settings
        for source in sources
        for settings in (_read_json(source / _PROCESSOR).get("image_processor"), _read_json(source / _IMAGE_PROCESSOR))
    )
    trained = next(filter(None, places), {})
    _write_json(folder / _PROCESSOR, processor | {"image_processor": trained})
    named = {key: processor[key] for key in ("processor_class",) if key in processor}
    _write_json(folder / _IMAGE_PROCESSOR, trained | named)


def _copy(source: Path, target: Path, names: Iterable[str]) -> None:
    for name in names:
        if (source / name).is_file():
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, target / name)  # contents, where the hub's cache has links


def _without(content: Any, keys: tuple[str, ...]) -> Any:
    """Drop the keys at every depth, since a multimodal model nests a config for each of its parts."""
    if not isinstance(content, dict):
        return content
    return {key: _without(value, keys) for key, value in content.items() if key not in keys}


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"Cannot read {file}: {error}") from error


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")
