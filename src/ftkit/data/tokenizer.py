"""Loading the run's tokenizer, with the user's chat template and added tokens."""

from pathlib import Path
from typing import TYPE_CHECKING

from ftkit.config.adapter_defaults import find_adapter
from ftkit.config.schema import Config
from ftkit.data.chat.template import BUILTIN_TEMPLATES
from ftkit.errors import MissingTokenizer, UserError, nearest
from ftkit.runtime.hub import model_folder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "*.model", "*.tiktoken")


def load_tokenizer(config: Config) -> "PreTrainedTokenizerBase | None":
    """Return the tokenizer of the adapter in `lora.init_from`, or else the model's. None if neither has one."""
    folder = _tokenizer_folder(config)
    if folder is None:
        for name in ("chat_template", "added_tokens"):
            if getattr(config.dataset, name):
                raise MissingTokenizer(
                    f"dataset.{name} needs a tokenizer, and model.path={config.model.path} has none."
                )
        return None
    template = _read_template(config.dataset.chat_template) if config.dataset.chat_template else None

    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises a bare Exception for a damaged file
        cause = "it needs code from its repository, which ftkit never runs" if _names_code(folder) else error
        raise UserError(f"Cannot load the tokenizer in {folder}: {cause}") from error
    if template is not None:
        tokenizer.chat_template = template
    _add_tokens(tokenizer, config.dataset.added_tokens)
    return tokenizer


def _names_code(folder: Path) -> bool:
    """Return whether the folder's configs map a class to a Python file of the repository."""
    files = (folder / name for name in ("tokenizer_config.json", "config.json"))
    return any(file.is_file() and b'"auto_map"' in file.read_bytes() for file in files)


def _tokenizer_folder(config: Config) -> Path | None:
    if config.lora.init_from and _has_tokenizer(adapter := find_adapter(config.lora.init_from)):
        return adapter
    return folder if _has_tokenizer(folder := model_folder(config.model)) else None


def _has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES)


def _read_template(path: str) -> str:
    """Return the Jinja source that `dataset.chat_template` names."""
    if path in BUILTIN_TEMPLATES:
        return BUILTIN_TEMPLATES[path]
    if path.startswith("builtin:"):
        raise UserError(f"dataset.chat_template={path} is not bundled with ftkit. {nearest(path, BUILTIN_TEMPLATES)}")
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
