"""The run's tokenizer, with the user's template and added tokens, ready to be saved beside the adapter."""

from pathlib import Path
from typing import TYPE_CHECKING

from ftkit.config.adapter_defaults import find_adapter
from ftkit.config.schema import Config
from ftkit.data.chat.template import BARE_TEMPLATE
from ftkit.errors import UserError
from ftkit.runtime.hub import model_folder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "*.model", "*.tiktoken")


def load_tokenizer(config: Config) -> "PreTrainedTokenizerBase | None":
    """None when neither the model nor the adapter of `lora.init_from` has tokenizer files."""
    folder = _tokenizer_folder(config)
    if folder is None:
        for name in ("chat_template", "added_tokens"):
            if getattr(config.dataset, name):
                raise UserError(f"dataset.{name} needs a tokenizer, and model.path={config.model.path} has none.")
        return None
    template = _read_template(config.dataset.chat_template) if config.dataset.chat_template else None

    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises a bare Exception for a damaged file
        cause = "it needs code from its repository, which ftkit never runs" if "remote_code" in str(error) else error
        raise UserError(f"Cannot load the tokenizer in {folder}: {cause}") from error
    if template is not None:
        tokenizer.chat_template = template
    _add_tokens(tokenizer, config.dataset.added_tokens)
    return tokenizer


def _tokenizer_folder(config: Config) -> Path | None:
    if config.lora.init_from and _has_tokenizer(adapter := find_adapter(config.lora.init_from)):
        return adapter
    return folder if _has_tokenizer(folder := model_folder(config.model)) else None


def _has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES)


def _read_template(path: str) -> str:
    if path == "builtin:bare":
        return BARE_TEMPLATE
    if "{{" in path or "{%" in path:
        raise UserError("dataset.chat_template takes the path of a file. Save the template in one, and name that.")
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read dataset.chat_template={path} as a UTF-8 file: {error}") from error


def _add_tokens(tokenizer: "PreTrainedTokenizerBase", tokens: tuple[str, ...]) -> None:
    if not all(token.strip() for token in tokens):
        raise UserError("dataset.added_tokens holds a blank token. Remove it.")
    if tokens:
        tokenizer.add_special_tokens({"extra_special_tokens": list(tokens)}, replace_extra_special_tokens=False)
