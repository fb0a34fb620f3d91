"""`dataset.path=torchtune:BUILDER`: the rows of one of torchtune's text data sets, written out as JSON Lines."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from ftkit.data.cache import cache_folder, digest, file_digest
from ftkit.data.sources import Source
from ftkit.errors import UserError, nearest

BUILDERS = (
    "alpaca_cleaned_dataset",
    "alpaca_dataset",
    "chat_dataset",
    "cnn_dailymail_articles_dataset",
    "grammar_dataset",
    "hh_rlhf_helpful_dataset",
    "instruct_dataset",
    "preference_dataset",
    "samsum_dataset",
    "slimorca_dataset",
    "stack_exchange_paired_dataset",
    "text_completion_dataset",
    "wikitext_dataset",
)
_REFUSED = {
    "packed": "ftkit packs by itself, and that changes no result",
    "filter_fn": "dataset.transform drops rows",
    "tokenizer": "the model's own is used",
    "max_seq_len": "dataset.max_seq_len sets the length",
    "streaming": "every row is read before training starts",
    "trust_remote_code": "ftkit runs no remote code",
}


def written_rows(source: Source) -> Path:
    """Line n is the builder's row n."""
    arguments = _arguments(source)
    built = _build(source, arguments)
    settings = [source.path, arguments, source.on_error, source.split_turns]
    file = cache_folder() / "torchtune" / f"{digest([settings, built._data._fingerprint, file_digest(Path(__file__))])}"
    aside, file = file.with_suffix(".partial"), file.with_suffix(".jsonl")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_suffix(".lock")):
            if not file.exists():
                with aside.open("w", encoding="utf-8") as stream:
                    stream.writelines(json.dumps(row, default=str) + "\n" for row in _rows(built, source))
                aside.rename(file)
    except OSError as error:
        raise UserError(f"Cannot write in {file.parent}: {error}. FTKIT_CACHE chooses another folder.") from error
    return file


def _arguments(source: Source) -> dict[str, Any]:
    key = source.key("builder_kwargs")
    if source.builder not in BUILDERS:
        advice = nearest(str(source.builder), BUILDERS)
        raise UserError(f"{source.path_key}={source.path} is none of torchtune's text builders. {advice}")
    for name in ("name", "encoding"):
        if getattr(source, name) is not None:
            raise UserError(f"{source.key(name)} does not apply to {source.path}. Give it in {key} instead.")
    for name, why in _REFUSED.items():
        if source.builder_kwargs.get(name):
            raise UserError(f"Remove {key}.{name}: {why}.")
    arguments = {name: value for name, value in source.builder_kwargs.items() if name not in _REFUSED}
    if arguments.get("add_eos") is False:
        raise UserError(f"Remove {key}.add_eos: every text gets an end token.")
    if arguments.get("source") == "pandas":
        raise UserError(f"{key}.source=pandas would unpickle its files. Save the data as Parquet or JSON.")
    if source.split and "split" in arguments and source.split_key != "dataset.val_split":
        raise UserError(f"{source.split_key} and {key}.split are both set. Keep one.")
    if source.split:
        arguments["split"] = f"train{source.split}" if source.split.startswith("[") else source.split
    return arguments


def _build(source: Source, arguments: dict[str, Any]) -> Any:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # torchao prints when it is imported
            from torchtune import datasets
    except ImportError as error:
        raise UserError(
            f"{source.path_key}={source.path} needs torchtune ({' '.join(str(error).split())}). "
            "Run: pip install 'ftkit[torchtune]'"
        ) from error
    try:
        return getattr(datasets, str(source.builder))(None, **arguments)
    except Exception as error:  # `datasets` has an exception for each file format, and for each fault of the hub
        raise UserError(
            f"{source.path} failed with {type(error).__name__}: {str(error.__cause__ or error).rstrip('.')}. "
            f"Check {source.key('builder_kwargs')}."
        ) from error


def _rows(built: Any, source: Source) -> Iterator[dict[str, Any]]:
    """From the builder's parts, since indexing it would tokenise with torchtune's template."""
    for number, sample in enumerate(built._data, 1):
        where = f"{source.path}:{number}"
        if _has_image(sample, source):  # torchtune would open it, or fetch its address
            raise UserError(f"{where} has an image, and builders give text only. Name the file in {source.path_key}.")
        try:
            if hasattr(built, "_column"):
                yield {"text": sample[built._column]}
            else:
                yield _chats(built._message_transform(sample), source)
        except (LookupError, TypeError, ValueError, AssertionError, AttributeError) as error:
            if source.on_error == "error":
                raise UserError(
                    f"{where}: the builder cannot read this row ({type(error).__name__}: {error}). Its columns are "
                    f"{', '.join(sample)}. Check {source.key('builder_kwargs')}, or set dataset.on_error=skip."
                ) from error
            yield {}  # it is counted as a bad row when the file is read


def _has_image(sample: dict[str, Any], source: Source) -> bool:
    messages = (item for value in sample.values() if isinstance(value, list) for item in value)
    contents = (message.get("content") for message in messages if isinstance(message, dict))
    parts = (part for content in contents if isinstance(content, list) for part in content if isinstance(part, dict))
    named = "image" in sample or "image" in (source.builder_kwargs.get("column_map") or ())
    return named or any(part.get("type") == "image_url" for part in parts)


def _chats(chats: dict[str, list[Any]], source: Source) -> dict[str, Any]:
    row: dict[str, Any] = {column: list(map(_message, messages)) for column, messages in chats.items()}
    # `train_on_input` unmasks everything after a system prompt. In a pair, the prompt's share cancels.
    unmasked = [index for index, message in enumerate(chats.get("messages", ())) if not message.masked]
    if any(chats["messages"][index].role != "assistant" for index in unmasked):
        if source.split_turns:
            raise UserError(f"dataset.split_turns needs {source.key('builder_kwargs')}.train_on_input=false.")
        row["train_from_message"] = unmasked[0]
    return row


def _message(message: Any) -> dict[str, Any]:
    weight = {"weight": 0} if message.masked and message.role == "assistant" else {}
    return {"role": message.role, "content": message.text_content} | weight
