"""Finding the text and the label among a file's columns, for a classifier."""

import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from ftkit.data.formats.detect import Layout, UnknownColumns
from ftkit.data.rows import plain_name
from ftkit.data.sources.source import Source
from ftkit.errors import nearest

# For each part, its usual names. One of the first group settles it, and those of the second count only without one.
_SPELLINGS = {
    "text": (
        ("text", "text1", "text_a", "sentence1", "premise", "question1", "text_1", "sentence_1", "sentence_a"),
        ("sentence", "content", "review", "document", "question", "query", "utterance", "message", "comment", "input"),
    ),
    "text_pair": (
        ("text_pair", "text2", "text_b", "sentence2", "hypothesis", "question2", "text_2", "sentence_2", "sentence_b"),
        (),
    ),
    "label": (("label", "labels"), ("category", "class", "intent", "target", "sentiment", "topic", "tags", "score")),
}
_OF_TOKENS = ("input_ids", "attention_mask", "token_type_ids")
_IDENTIFIERS = ("", "id", "idx", "index", "uuid", "unnamed:_0")  # the last is an index that pandas has read back
USUAL_NAMES = frozenset({*_OF_TOKENS, *(name for groups in _SPELLINGS.values() for each in groups for name in each)})


def detect_labelled(first_rows: Sequence[Mapping[str, Any]], source: Source, file: str) -> Layout:
    """Return the layout of a file of labelled texts or token ids, or refuse with the keys that would settle it."""
    spelled = {plain_name(str(name)): str(name).strip() for row in first_rows for name in row}
    subject = f"{file} has the columns: {', '.join(name[:40] for name in list(spelled.values())[:30])}."
    named = {part: name for part, name in dataclasses.asdict(source.columns).items() if name}
    columns = {part: plain_name(name) for part, name in named.items()}
    for part, name in columns.items():
        key = source.key(f"columns.{part}")
        if part not in _SPELLINGS:
            raise UnknownColumns(f"{key} does not apply to a classifier, which reads text, text_pair and label.")
        if name not in spelled:
            advice = nearest(name, spelled)
            advice = advice if advice.startswith("Did") else ""
            raise UnknownColumns(f"There is no column {named[part]} for {key}. {subject} {advice}".strip())
        if list(columns.values()).count(name) > 1:
            raise UnknownColumns(f"{key} names {named[part]}, which another of those keys names too.")

    has_tokens = "input_ids" in spelled and "text" not in columns
    if has_tokens and "text_pair" in columns:
        raise UnknownColumns(f"{source.key('columns.text_pair')} needs {source.key('columns.text')} too.")
    columns |= {name: name for name in _OF_TOKENS if has_tokens and name in spelled}
    wanted = ["label"] if has_tokens else [part for part in _SPELLINGS if getattr(source.columns, part) != ""]
    candidates = {}
    for part in (part for part in wanted if part not in columns):
        groups = ([name for name in group if name in spelled.keys() - columns.values()] for group in _SPELLINGS[part])
        candidates[part] = next(filter(None, groups), [])
        columns |= {part: candidates[part][0]} if len(candidates[part]) == 1 else {}

    needed = [part for part in (["label"] if has_tokens else ["text", "label"]) if part not in columns]
    left = [name for name in spelled if name not in columns.values()]
    spare = [name for name in left if name not in _IDENTIFIERS and not name.endswith("_id")]
    if len(needed) == len(spare) == 1:  # the one other column
        columns[needed.pop()] = left.pop(left.index(spare[0]))
    if needed := needed + [part for part in ("text_pair",) if len(candidates.get(part, ())) > 1]:
        guesses = iter(spare)
        examples = (
            (part, spelled.get((candidates.get(part) or [next(guesses, "")])[0]) or "COLUMN") for part in needed
        )
        keys = " ".join(f"{source.key(f'columns.{part}')}={shlex.quote(name)}" for part, name in examples)
        raise UnknownColumns(f"{subject} It is not clear which is the {' and the '.join(needed)}. Set {keys}, for one.")

    read = ", ".join(spelled[name] if name == part else f"{spelled[name]} as {part}" for part, name in columns.items())
    ignored = f"; ignores {', '.join(spelled[name] for name in left[:12])}" if left else ""
    kind = "tokens" if has_tokens else "text"
    return Layout(kind, columns, f"labelled {kind} (reads {read}{ignored})", {})
