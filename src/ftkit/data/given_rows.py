"""The rows that a caller of the Python API passes in: listing them, and encoding them as a file's rows would be."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ftkit.config.schema import Config
from ftkit.data.chat.messages import Chat
from ftkit.data.chat.template import DEFAULT_TEMPLATE, check_switches
from ftkit.data.encoding.encode import Encoder, Task
from ftkit.data.example import Example
from ftkit.data.formats.detect import detect
from ftkit.data.formats.normalise import read_tokens
from ftkit.data.formats.other_columns import WEIGHTS
from ftkit.data.formats.values import as_flag
from ftkit.data.images.processor import Processor, Unsupported
from ftkit.data.model_limits import read_limits
from ftkit.data.rows import BadRow, LeftOut, Row
from ftkit.data.sources.source import training_sources
from ftkit.errors import UserError

_MASKS = ("attention_mask", "completion_mask", "assistant_masks", "loss_mask")


def iterate_rows(given: Any, argument: str) -> Iterator[dict[str, Any]]:
    """Yield the rows of a list, a `Dataset`, a pandas frame, or a dict of columns such as `dataset[:2]`."""
    kind = type(given).__name__
    if kind.endswith("DatasetDict"):
        raise UserError(
            f"{argument} has the splits {', '.join(given)}. Pass one, such as dataset[{next(iter(given))!r}]."
        )
    if kind == "DataFrame":
        given = given.to_dict("records")
    elif isinstance(given, Mapping):
        given = _rows_of_columns(given, argument)
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise UserError(f"{argument} must be a list of rows or a datasets.Dataset, and is a {kind}.")
    for index, row in enumerate(given):
        if not isinstance(row, Mapping):
            raise UserError(
                f'Row {index} of {argument} must be a dict, such as {{"messages": [...]}} or {{"text": "..."}}, '
                f"and is a {type(row).__name__}."
            )
        yield {str(name): value.tolist() if hasattr(value, "tolist") else value for name, value in row.items()}


def _rows_of_columns(columns: Mapping[str, Any], argument: str) -> list[dict[str, Any]]:
    """Turn a dict of columns into rows. A dict that is one row, such as `dataset[0]`, gives that row."""
    lists = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in columns.items()}
    first = {name: value[0] for name, value in lists.items() if isinstance(value, list | tuple) and value}
    is_one_row = isinstance(first.get("input_ids"), int) or any(
        isinstance(item, Mapping) and ("role" in item or "from" in item) for item in first.values()
    )
    if is_one_row or not all(isinstance(value, list | tuple) for value in lists.values()):
        return [lists]
    if len(lengths := {len(value) for value in lists.values()}) > 1:
        raise UserError(f"The columns of {argument} have different lengths: {', '.join(map(str, sorted(lengths)))}.")
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


class RowEncoder(Encoder):
    """Turns rows in memory into examples. None is cut or left out, since there is no summary to count it in."""

    @classmethod
    def of_config(cls, config: Config, tokenizer: Any) -> "RowEncoder":
        """Return an encoder with the `dataset` keys that shape a row, such as its system prompt."""
        limits = read_limits(config, tokenizer)
        dataset = dataclasses.replace(config.dataset, mix=(), builder_kwargs={})
        (source,) = training_sources(dataset, limits.longest)
        source = dataclasses.replace(source, max_seq_len=2**62, window=2**62)  # the caller refuses a long example
        if tokenizer is not None:
            check_switches(tokenizer, source.chat_template_kwargs)
        rules = (limits.vocabulary, dataset.added_tokens, False, limits.special_ids)
        return cls(source, tokenizer, *rules, None, Processor(config, tokenizer))

    def examples_of(self, row: dict[str, Any], index: int) -> list[Example]:
        """Return a row's example, or one for each answer where a chat's turns are split."""
        if "input_ids" in row:
            return [_token_example(row, index)]
        name = f"Row {index}"
        task = Task(0, name, detect([self.source.without_ignored(row)], self.source, name), [Row(0, index + 1, row)])
        self._check_layout(task)
        try:
            (read,) = self._read(task)
            if isinstance(read, Exception):
                raise read
            if isinstance(sample := read.samples[0], Chat):
                if sample.images:
                    raise BadRow("it has an image, and a loop of your own takes text. Use ftkit.finetune.")
                self.tokenizer.chat_template = self.tokenizer.chat_template or DEFAULT_TEMPLATE
            return [example for group in self._groups([(sample, [])], set(), name) for example in group]
        except (BadRow, Unsupported) as fault:
            raise UserError(f"{name}: {fault}") from None
        except LeftOut as reason:
            raise UserError(f"{name} would be left out of a run ({reason.remark}). Leave it out.") from None


def _token_example(row: Mapping[str, Any], index: int) -> Example:
    """Read a row of `input_ids` and `labels`, with its masks applied as in a file. A weight other than 1 is refused."""
    ids, labels = (_token_ids(row.get(name)) for name in ("input_ids", "labels"))
    if not len(ids) or labels.shape != ids.shape:
        raise UserError(f"Row {index} needs input_ids and labels: two lists of whole numbers, of the same length.")
    for name in (*WEIGHTS, "label"):
        if (value := row.get(name)) is False or (name != "label" and value is not None and not as_flag(value)):
            raise UserError(f"Row {index} has the {name} {value}, and ftkit trains every row in full. Leave it out.")
    if not (masks := {name: row[name] for name in _MASKS if row.get(name) is not None}):
        return Example(ids, labels)
    try:
        return read_tokens({"input_ids": ids.tolist(), "labels": labels.tolist()} | masks)
    except BadRow as fault:
        raise UserError(f"Row {index}: {fault}") from None


def _token_ids(value: Any) -> np.ndarray:
    """Return a list of whole numbers as int64, [tokens], and anything else as an empty array."""
    try:
        ids = np.asarray(value)
    except ValueError:  # ragged lists
        return np.empty(0, np.int64)
    is_whole = ids.dtype.kind in "iu" or (ids.dtype.kind == "f" and bool((ids == ids.round()).all()))
    return ids.astype(np.int64) if is_whole and ids.ndim == 1 else np.empty(0, np.int64)
