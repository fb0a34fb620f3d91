"""`dataset.path=torchtune:BUILDER`: the rows of one of torchtune's text data sets, written out as JSON Lines."""

import contextlib
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftkit.data.cache import digest, file_digest, open_entry
from ftkit.data.sources.source import Source
from ftkit.errors import UserError, nearest
from ftkit.runtime.retries import with_retries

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


@dataclass
class _Written:
    """A builder's rows in the cache."""

    file: Path


_in_use: dict[str, _Written] = {}  # the cache deletes no entry while its object is alive


def written_rows(source: Source) -> Path:
    """Run the source's builder, and return a file in the cache whose line n is its row n."""
    arguments = _arguments(source)
    built = _build(source, arguments)
    settings = [source.path, arguments, source.on_error, source.split_turns]
    key = digest([settings, built._data._fingerprint, file_digest(Path(__file__))])

    def write(folder: Path) -> None:
        with (folder / "rows.jsonl").open("w", encoding="utf-8") as stream:
            stream.writelines(json.dumps(row, default=str) + "\n" for row in _rows(built, source))

    _in_use[key] = open_entry(key, write, lambda folder: _Written(folder / "rows.jsonl"))
    return _in_use[key].file


def _arguments(source: Source) -> dict[str, Any]:
    """Return the builder's keyword arguments, and refuse those that ftkit cannot follow."""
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
    if source.split and "split" in arguments and not source.validates:
        raise UserError(f"{source.split_key} and {key}.split are both set. Keep one.")
    if source.split:
        arguments["split"] = f"train{source.split}" if source.split.startswith("[") else source.split
    return arguments


def _build(source: Source, arguments: dict[str, Any]) -> Any:
    """Import torchtune and call the builder, without a tokenizer."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # torchao prints when it is imported
            from torchtune import datasets
    except ImportError as error:
        raise UserError(
            f"{source.path_key}={source.path} needs torchtune ({' '.join(str(error).split())}). "
            "Run: pip install 'ftkit[torchtune]'"
        ) from error
    try:
        return with_retries(lambda: getattr(datasets, str(source.builder))(None, **arguments), only_http=True)
    except Exception as error:  # `datasets` has an exception for each file format, and for each fault of the hub
        raise UserError(
            f"{source.path} failed with {type(error).__name__}: {str(error.__cause__ or error).rstrip('.')}. "
            f"Check {source.key('builder_kwargs')}."
        ) from error


def _rows(built: Any, source: Source) -> Iterator[dict[str, Any]]:
    """Yield a built data set's rows in ftkit's formats.

    Indexing the data set would tokenise with torchtune's template, so its message transform is called directly.
    """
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
    """Return whether torchtune would load an image for this row."""
    messages = (item for value in sample.values() if isinstance(value, list) for item in value)
    contents = (message.get("content") for message in messages if isinstance(message, dict))
    parts = (part for content in contents if isinstance(content, list) for part in content if isinstance(part, dict))
    named = "image" in sample or "image" in (source.builder_kwargs.get("column_map") or ())
    return named or any(part.get("type") == "image_url" for part in parts)


def _chats(chats: dict[str, list[Any]], source: Source) -> dict[str, Any]:
    """Convert torchtune's messages to a row, with `train_from_message` where prompts are trained too."""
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
