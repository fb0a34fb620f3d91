"""Detecting a file's format, and which column plays which part, from the names of its columns."""

import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ftkit.data.formats.other_columns import holds_classes
from ftkit.data.formats.values import as_flag, is_missing
from ftkit.data.rows import plain_name
from ftkit.data.sources.source import Source
from ftkit.errors import UserError, nearest

_SPELLINGS = {
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
    "completion_mask": ("completion_mask",),
    "assistant_masks": ("assistant_masks", "assistant_mask"),
    "loss_mask": ("loss_mask",),
    "messages": ("messages", "conversations", "conversation", "chat", "dialog", "dialogue"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user", "human"),
    "input": ("input", "inputs", "context"),
    "completion": ("completion", "output", "response", "answer", "solution", "target", "targets", "assistant"),
    "chosen": ("chosen", "chosen_response", "response_chosen", "preferred", "preferred_output", "accepted"),
    "rejected": (
        "rejected",
        "rejected_response",
        "rejected_messages",
        "response_rejected",
        "dispreferred",
        "non_preferred_output",
    ),
    "text": ("text", "content", "document"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "reasoning": ("reasoning", "reasoning_content"),
    "tools": ("tools", "functions"),
    "switches": ("chat_template_kwargs",),
    "train_from": ("train_from_message",),
    "images": ("images", "image"),
}
_CHAT_EXTRAS = ("system", "tools", "switches", "images")
# For each format, the parts that it needs and those that it also reads.
_FORMATS = {
    "tokens": (
        ("input_ids",),
        ("labels", "attention_mask", "completion_mask", "assistant_masks", "loss_mask", "images"),
    ),
    "preference": (("chosen", "rejected"), ("prompt", "input", "messages", "history", *_CHAT_EXTRAS)),
    "messages": (("messages",), (*_CHAT_EXTRAS, "train_from", "rejected")),
    "prompt_completion": (("prompt", "completion"), ("input", "history", "reasoning", *_CHAT_EXTRAS, "rejected")),
    "text": (("text",), ()),
}
_FAMILY = {"sharegpt": "messages", "alpaca": "prompt_completion"}
# Beside a text, any other column may be its label, and training on the text alone would be a silent mistake.
_METADATA = {"id", "idx", "index", "uuid", "url", "title", "source", "meta", "metadata", "timestamp", "date", "author"}
_METADATA |= {"language", "lang", "license", "dump", "file_path", "language_score", "token_count", "score", "int_score"}


class UnknownColumns(UserError):
    """A file's columns do not fit the format or the columns that are named, or fit no one format."""


@dataclass(frozen=True)
class Layout:
    """A file's format, and the columns that it reads."""

    format: str
    columns: dict[str, str]  # from a part, such as `prompt`, to its column's plain name
    description: str
    latecomers: dict[str, str]  # from a name to an optional part that later rows may have under that name
    unread_images: str | None = None  # a column that looks as if it held some
    classes: bool = False  # whether a `label` column numbers classes

    @property
    def family(self) -> str:
        """The format under its general name: `messages` for `sharegpt`, `prompt_completion` for `alpaca`."""
        return _FAMILY.get(self.format, self.format)

    @property
    def has_pairs(self) -> bool:
        """Whether its rows are preference pairs, as a chat or an answer with a rejected one beside it is."""
        return "rejected" in self.columns


def _formats(source: Source) -> dict[str, tuple[tuple[str, ...], tuple[str, ...]]]:
    """Return the parts of each format. Where the examples are prompts, a completion is optional."""
    optional = ("completion", *_FORMATS["prompt_completion"][1])
    return _FORMATS | {"prompt_completion": (("prompt",), optional)} if source.prompts else _FORMATS


def known_names(source: Source) -> frozenset[str]:
    """Return every column name that a format reads, with those that the user has named."""
    usual = (name for names in _spellings(source).values() for name in names)
    return frozenset([*usual, *map(plain_name, _chosen_columns(source).values())])


def _spellings(source: Source) -> dict[str, tuple[str, ...]]:
    return _SPELLINGS if source.reads_images else _SPELLINGS | {"images": ()}


def detect(first_rows: Sequence[Mapping[str, Any]], source: Source, file: str) -> Layout:
    """Return the layout of a file's first rows, or refuse with the keys that would settle it.

    The rows count together, since a row may leave out the columns that it does not need.
    """
    spelled = {plain_name(str(name)): str(name).strip() for row in first_rows for name in row}
    rows = [{plain_name(str(name)): value for name, value in row.items()} for row in first_rows]
    listed = ", ".join(name if len(name) < 40 else f"{name[:37]}..." for name in list(spelled.values())[:30])
    subject = f"{file} has the columns: {listed}."
    chosen = {part: plain_name(name) for part, name in _chosen_columns(source).items()}
    for part, name in chosen.items():
        if part in ("text_pair", "label"):
            raise UnknownColumns(
                f"{_key(source, part)} is for a classifier. Add recipe=lora_classifier_distributed, or unset it."
            )
        if name not in spelled:
            advice = nearest(name, spelled)
            advice = advice if advice.startswith("Did") else ""
            raise UnknownColumns(f"There is no column {name} for {_key(source, part)}. {subject} {advice}".strip())
    options = {
        part: [name for name in names if name in spelled and name not in chosen.values()]
        for part, names in _spellings(source).items()
    } | {part: [name] for part, name in chosen.items()}
    if not options["chosen"] and "rejected" not in chosen:  # alone, a column of true and false holds no answers
        options["rejected"] = [name for name in options["rejected"] if _holds_answers(rows, name)]
    if not options["prompt"]:
        options["prompt"], options["input"] = options["input"][:1], options["input"][1:]
    elif "prompt" in chosen and source.format != "alpaca":
        options["input"] = []  # the user said what the prompt is
    if source.prompts:  # any other column may be there for a scorer
        options["prompt"] = ["prompt"] if "prompt" in options["prompt"] else options["prompt"]
        options["completion"] = options["completion"] if len(options["completion"]) == 1 else []

    family = _family(options, {part: chosen[part] for part in chosen if part != "images"}, spelled, source, subject)
    needed, optional = _formats(source)[family]
    if unused := [part for part in chosen if part not in needed + optional]:
        raise UnknownColumns(f"{_key(source, unused[0])} does not apply to {family} rows. Unset it.")
    for part in (*needed, "prompt") if family == "preference" else needed:
        if len(options[part]) > 1 or (part in needed and not options[part]):
            raise UnknownColumns(f"{subject} {_ask_for(part, options[part], spelled, chosen, source)}")
    columns = {part: options[part][0] for part in needed + optional if options[part]}
    if family == "preference" and "prompt" in columns and "messages" not in chosen:
        columns.pop("messages", None)  # beside a prompt, it is a copy of the chosen chat
    name = source.format if _FAMILY.get(source.format, source.format) == family else _usual_name(family, columns)
    read = ", ".join(
        spelled[column] if column == part else f"{spelled[column]} as {part}" for part, column in columns.items()
    )
    # Rows with one image and rows with several may each use their own name.
    also = _spellings(source)["images"] if "images" in columns and "images" not in chosen else ()
    second = {name: "images" for name in also if name not in columns.values()}
    left = [spelled[column] for column in spelled if column not in (*columns.values(), *second)]
    description = f"{name} (reads {read}{'; ignores ' + ', '.join(left[:12]) if left else ''})"
    absent = [part for part in optional if part not in columns and part not in ("messages", "rejected")]
    later = {name: part for part in absent for name in _spellings(source)[part] if name not in spelled}
    unread = [spelled[column] for column in _SPELLINGS["images"] if column in spelled and "images" not in columns]
    unread_images = unread[0] if unread and source.columns.images is None else None
    return Layout(
        name, columns, description, later | second, unread_images, holds_classes(rows, chosen.get("completion"))
    )


def _holds_answers(rows: Sequence[Mapping[str, Any]], column: str) -> bool:
    """Return whether a column has any value other than true and false."""
    return any(not is_missing(row.get(column)) and as_flag(row[column]) is None for row in rows)


def _family(
    options: dict[str, list[str]], chosen: dict[str, str], spelled: dict[str, str], source: Source, subject: str
) -> str:
    """Choose the format, from the columns that could play each part and those that the user has `chosen`."""
    # ms-swift's pairs are a chat or an answer with a `rejected_response` beside it.
    beside = [family for family in ("messages", "prompt_completion") if all(map(options.get, _FORMATS[family][0]))]
    if (
        beside
        and options["rejected"]
        and not options["chosen"]
        and (source.format == "preference" or "rejected" in chosen)
    ):
        return beside[-1] if "completion" in chosen else beside[0]
    if source.format != "auto":
        return _FAMILY.get(source.format, source.format)
    if chosen:
        named = [family for family, (needed, _) in _FORMATS.items() if set(needed) & set(chosen)]
        pairs_fit = options["chosen"] and options["rejected"] and not {"completion", "text"} & set(chosen)
        return "preference" if pairs_fit and "prompt" in chosen else named[0]
    fitting = [family for family, (needed, _) in _formats(source).items() if all(options[part] for part in needed)]
    if source.masked and (usable := [family for family in fitting if family in ("tokens", "text")]):
        return usable[0]  # a label beside the text is of no use here
    key = source.key("format")
    if fitting[:2] == ["messages", "prompt_completion"]:
        raise UnknownColumns(f"{subject} They fit two formats. Set {key}=messages or {key}=prompt_completion.")
    others = [name for name in spelled if name not in _METADATA and not name.endswith("_id")]
    if fitting and (fitting != ["text"] or len(others) == 1):
        return fitting[0]
    guesses = [shlex.quote(spelled[name]) for name in others] + ["COLUMN"] * 2
    if source.masked:
        raise UnknownColumns(f"{subject} Name the one with the text, as in {_key(source, 'text')}={guesses[0]}.")
    pair = f"{_key(source, 'prompt')}={guesses[0]} {_key(source, 'completion')}={guesses[1]}"
    raise UnknownColumns(
        f"{subject} It is not clear what to train on. For prompts and answers, name them, as in {pair}. "
        f"For plain text, set {_key(source, 'text')}={guesses[0]}; for chats, {_key(source, 'messages')}=COLUMN. "
        "For a classifier, add recipe=lora_classifier_distributed. A table needs a header row."
    )


def _ask_for(part: str, candidates: list[str], spelled: dict[str, str], chosen: dict[str, str], source: Source) -> str:
    """Return the advice for a part that no column plays, or that several could."""
    if part == "input_ids":
        return "Rows of tokens need input_ids."
    if candidates:
        overrides = " or ".join(f"{_key(source, part)}={shlex.quote(spelled[name])}" for name in candidates)
        return f"More than one could be the {part}. Set {overrides}."
    example = next((spelled[name] for name in reversed(spelled) if name not in chosen.values()), "COLUMN")
    return f"None of them is known as the {part}. Name it, as in {_key(source, part)}={shlex.quote(example)}."


def _usual_name(family: str, columns: dict[str, str]) -> str:
    """Return the name by which people know a format with these columns, such as `sharegpt`."""
    if family == "messages" and columns["messages"] == "conversations":
        return "sharegpt"
    return "alpaca" if family == "prompt_completion" and columns["prompt"] == "instruction" else family


def _chosen_columns(source: Source) -> dict[str, str]:
    """Return the columns that `dataset.columns` names, by part."""
    return {part: name for part, name in dataclasses.asdict(source.columns).items() if name}


def _key(source: Source, part: str) -> str:
    return source.key(f"columns.{part}")
