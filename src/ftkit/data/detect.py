"""Which format a file's rows have and which column plays which part, from the names of the columns."""

import dataclasses
import shlex
from dataclasses import dataclass

from ftkit.data.rows import plain_name
from ftkit.data.sources import Source
from ftkit.errors import UserError, nearest

_SPELLINGS = {
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
    "loss_mask": ("completion_mask", "assistant_masks", "loss_mask"),
    "messages": ("messages", "conversations", "conversation", "chat", "dialog", "dialogue"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user", "human"),
    "input": ("input", "inputs", "context"),
    "completion": ("completion", "output", "response", "answer", "solution", "target", "targets", "assistant"),
    "chosen": ("chosen", "chosen_response", "response_chosen", "preferred", "preferred_output", "accepted"),
    "rejected": ("rejected", "rejected_response", "response_rejected", "dispreferred", "non_preferred_output"),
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
    "tokens": (("input_ids",), ("labels", "attention_mask", "loss_mask", "images")),
    "preference": (("chosen", "rejected"), ("prompt", "input", "messages", "history", *_CHAT_EXTRAS)),
    "messages": (("messages",), (*_CHAT_EXTRAS, "train_from")),
    "prompt_completion": (("prompt", "completion"), ("input", "history", "reasoning", *_CHAT_EXTRAS)),
    "text": (("text",), ()),
}
_FAMILY = {"sharegpt": "messages", "alpaca": "prompt_completion"}
# Beside a text, any other column may be its label, and training on the text alone would be a silent mistake.
_METADATA = {"id", "idx", "index", "uuid", "url", "title", "source", "meta", "metadata", "timestamp", "date", "author"}
_METADATA |= {"language", "lang", "license", "dump", "file_path", "language_score", "token_count", "score", "int_score"}


@dataclass(frozen=True)
class Layout:
    format: str
    columns: dict[str, str]  # from a part, such as `prompt`, to its column's plain name
    description: str
    latecomers: dict[str, str]  # from a name to an optional part that later rows may have under that name
    unread_images: str | None = None  # a column that looks as if it held some

    @property
    def family(self) -> str:
        return _FAMILY.get(self.format, self.format)


def known_names(source: Source) -> frozenset[str]:
    usual = (name for names in _spellings(source).values() for name in names)
    reported = ["token_type_ids"] if source.masked else []
    return frozenset([*usual, *reported, *map(plain_name, _chosen_columns(source).values())])


def _spellings(source: Source) -> dict[str, tuple[str, ...]]:
    return _SPELLINGS if source.reads_images else _SPELLINGS | {"images": ()}


def detect(found: list[str], source: Source, file: str) -> Layout:
    """`found` holds the columns' names as the file spells them."""
    spelled = {plain_name(name): name.strip() for name in found}
    listed = ", ".join(name if len(name) < 40 else f"{name[:37]}..." for name in list(spelled.values())[:30])
    subject = f"{file} has the columns: {listed}."
    chosen = {part: plain_name(name) for part, name in _chosen_columns(source).items()}
    for part, name in chosen.items():
        if name not in spelled:
            advice = nearest(name, spelled)
            advice = advice if advice.startswith("Did") else ""
            raise UserError(f"There is no column {name} for {_key(source, part)}. {subject} {advice}".strip())
    options = {
        part: [name for name in names if name in spelled and name not in chosen.values()]
        for part, names in _spellings(source).items()
    } | {part: [name] for part, name in chosen.items()}
    if not options["prompt"]:
        options["prompt"], options["input"] = options["input"][:1], options["input"][1:]
    elif "prompt" in chosen and source.format != "alpaca":
        options["input"] = []  # the user said what the prompt is

    family = _family(options, {part: chosen[part] for part in chosen if part != "images"}, spelled, source, subject)
    needed, optional = _FORMATS[family]
    if unused := [part for part in chosen if part not in needed + optional]:
        raise UserError(f"{_key(source, unused[0])} does not apply to {family} rows. Unset it.")
    for part in (*needed, "prompt") if family == "preference" else needed:
        if len(options[part]) > 1 or (part in needed and not options[part]):
            raise UserError(f"{subject} {_ask_for(part, options[part], spelled, chosen, source)}")
    columns = {part: options[part][0] for part in needed + optional if options[part]}
    if family == "preference" and "prompt" in columns and "messages" not in chosen:
        columns.pop("messages", None)  # beside a prompt, it is a copy of the chosen chat
    name = source.format if source.format != "auto" else _usual_name(family, columns)
    read = ", ".join(
        spelled[column] if column == part else f"{spelled[column]} as {part}" for part, column in columns.items()
    )
    # Rows with one image and rows with several may each use their own name.
    also = _spellings(source)["images"] if "images" in columns and "images" not in chosen else ()
    second = {name: "images" for name in also if name not in columns.values()}
    left = [spelled[column] for column in spelled if column not in (*columns.values(), *second)]
    description = f"{name} (reads {read}{'; ignores ' + ', '.join(left[:12]) if left else ''})"
    absent = [part for part in optional if part not in columns and part != "messages"]
    later = {name: part for part in absent for name in _spellings(source)[part] if name not in spelled}
    unread = [spelled[column] for column in _SPELLINGS["images"] if column in spelled and "images" not in columns]
    return Layout(
        name, columns, description, later | second, unread[0] if unread and source.columns.images is None else None
    )


def _family(
    options: dict[str, list[str]], chosen: dict[str, str], spelled: dict[str, str], source: Source, subject: str
) -> str:
    if source.format != "auto":
        return _FAMILY.get(source.format, source.format)
    if chosen:
        named = [family for family, (needed, _) in _FORMATS.items() if set(needed) & set(chosen)]
        pairs_fit = options["chosen"] and options["rejected"] and not {"completion", "text"} & set(chosen)
        return "preference" if pairs_fit and "prompt" in chosen else named[0]
    fitting = [family for family, (needed, _) in _FORMATS.items() if all(options[part] for part in needed)]
    if source.masked and (usable := [family for family in fitting if family in ("tokens", "text")]):
        return usable[0]  # a label beside the text is of no use here
    key = source.key("format")
    if fitting[:2] == ["messages", "prompt_completion"]:
        raise UserError(f"{subject} They fit two formats. Set {key}=messages or {key}=prompt_completion.")
    others = [name for name in spelled if name not in _METADATA and not name.endswith("_id")]
    if fitting and (fitting != ["text"] or len(others) == 1):
        return fitting[0]
    guesses = [shlex.quote(spelled[name]) for name in others] + ["COLUMN"] * 2
    if source.masked:
        raise UserError(f"{subject} Name the one with the text, as in {_key(source, 'text')}={guesses[0]}.")
    pair = f"{_key(source, 'prompt')}={guesses[0]} {_key(source, 'completion')}={guesses[1]}"
    raise UserError(
        f"{subject} It is not clear what to train on. For prompts and answers, name them, as in {pair}. "
        f"For plain text, set {_key(source, 'text')}={guesses[0]}; for chats, {_key(source, 'messages')}=COLUMN. "
        "A table needs a header row."
    )


def _ask_for(part: str, candidates: list[str], spelled: dict[str, str], chosen: dict[str, str], source: Source) -> str:
    if part == "input_ids":
        return "Rows of tokens need input_ids."
    if candidates:
        overrides = " or ".join(f"{_key(source, part)}={shlex.quote(spelled[name])}" for name in candidates)
        return f"More than one could be the {part}. Set {overrides}."
    example = next((spelled[name] for name in reversed(spelled) if name not in chosen.values()), "COLUMN")
    return f"None of them is known as the {part}. Name it, as in {_key(source, part)}={shlex.quote(example)}."


def _usual_name(family: str, columns: dict[str, str]) -> str:
    if family == "messages" and columns["messages"] == "conversations":
        return "sharegpt"
    return "alpaca" if family == "prompt_completion" and columns["prompt"] == "instruction" else family


def _chosen_columns(source: Source) -> dict[str, str]:
    return {part: name for part, name in dataclasses.asdict(source.columns).items() if name}


def _key(source: Source, part: str) -> str:
    return source.key(f"columns.{part}")
