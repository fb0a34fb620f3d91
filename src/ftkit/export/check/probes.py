"""The prompts of the check: a few rows of the run's data or of `dataset.path`, and chats that test the template."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ftkit.config.dataset import DatasetConfig
from ftkit.config.decode import decode
from ftkit.config.trained_on import place_of
from ftkit.config.yaml_files import read_config_file
from ftkit.data.chat.template import Template
from ftkit.data.encoding.text_encoder import TextEncoder
from ftkit.data.rows import BadRow
from ftkit.errors import UserError
from ftkit.evaluate.scored_data import ScoredData
from ftkit.evaluate.settings import Settings
from ftkit.export.check.engine import MAX_NEW_TOKENS, MAX_PROMPT_TOKENS, Probe
from ftkit.generation.stopping import Stop
from ftkit.runtime import log
from ftkit.scorers.questions import questions_in

PROMPTS = 8
_ROWS = 256  # that are read. The prompts are spread over them, since a file is often sorted
_QUESTIONS = (
    "What is the capital of France?",
    "Say hello in two languages.",
    "Is 17 a prime number?",
    "Name a colour.",
)
_CHATS = {
    "a chat of several turns": [("user", "Hello!"), ("assistant", "Hello."), ("user", 'Is "café" <b> & {{ 1 }}?')],
    "a chat with its own system message": [("system", "Answer in one word."), ("user", "Hello!")],
}


class Probes:
    """Makes probes without answers. `settings` have the system prompt and the switches that the export ships."""

    def __init__(self, settings: Settings, stop: Stop) -> None:
        self._settings, self._stop, self._tokenizer = settings, stop, stop.tokenizer
        self._dataset = settings.config.dataset
        self._is_chat = (
            bool(stop.tokenizer.chat_template or self._dataset.system_prompt) and settings.trained_on.has_chats
        )

    def from_named_data(self) -> list[Probe]:
        """Return prompts from the data that the user has named. None to be had is an error."""
        if not (probes := self._from_rows(self._settings)):
            raise UserError(
                f"dataset.path={self._dataset.path} has no prompt for the check among its first {_ROWS} rows: it needs "
                f"text without images or special tokens, of at most {MAX_PROMPT_TOKENS:,} tokens."
            )
        return probes

    def from_run(self) -> list[Probe]:
        """Return prompts from the data that the run's `config.yaml` names, or none if that cannot be read any more."""
        settings, folder = self._settings, self._settings.folder
        run = folder.parents[2] if folder.parent.parent.name == "checkpoints" else folder.parent
        with contextlib.suppress(UserError):
            trained = decode(DatasetConfig, read_config_file(str(run / "config.yaml")).get("dataset", {}))
            source: Any = trained.mix[0] if trained.mix else trained
            # A run's folder may be a stranger's, so a torchtune builder, which is code, is not run.
            is_known = place_of(source.path) in [each.place for each in settings.trained_on.sets]
            if is_known and not source.path.startswith("torchtune:"):
                split = source.split or (None if Path(source.path).expanduser().is_file() else "train")
                keys = {"path": source.path, "name": source.name, "revision": source.revision, "split": split}
                return self._from_rows(_with_typed(settings, mix=(), **keys))
        return []

    def built_in(self) -> list[Probe]:
        if self._is_chat:
            return [probe for text in _QUESTIONS for probe in self._chat([("user", text)], "a plain question")]
        return [Probe(text, self._opening(text), "a plain text") for text in _QUESTIONS]

    def for_a_head(self) -> list[Probe]:
        """Return a classifier's texts, or a reward model's chats. Any text shows a difference in a head's outputs."""
        if self._is_chat:
            chats = ([("user", text), ("assistant", "I do not know.")] for text in _QUESTIONS)
            probes = [probe for chat in chats for probe in self._chat(chat, "a chat")]
        else:
            probes = [Probe(text, self._tokenizer.encode(text), "a plain text") for text in _QUESTIONS]
        return [dataclasses.replace(each, max_new_tokens=0) for each in probes]

    def of_the_template(self) -> list[Probe]:
        """Return chats of shapes that the data may lack. Only their tokens are compared."""
        chats = _CHATS.items() if self._is_chat else ()
        return [dataclasses.replace(each, max_new_tokens=1) for name, chat in chats for each in self._chat(chat, name)]

    def _opening(self, text: str) -> list[int]:
        """Return a text's tokens as the start of a document."""
        return list(TextEncoder(self._tokenizer, self._dataset.added_tokens).encode_opening(text).tolist())

    def _chat(self, turns: list[tuple[str, str]], where: str) -> Iterator[Probe]:
        """Yield the probe of a chat, unless the template refuses that chat."""
        messages, system = [{"role": role, "content": text} for role, text in turns], self._dataset.system_prompt
        added = [{"role": "system", "content": system}] if system and turns[0][0] != "system" else []
        with contextlib.suppress(BadRow):
            template = Template(self._tokenizer, self._dataset.chat_template_kwargs)
            text = template.render(added + messages, ask=turns[-1][0] == "user")
            yield Probe(messages, self._tokenizer.encode(text, add_special_tokens=False), where)

    def _from_rows(self, settings: Settings) -> list[Probe]:
        split = settings.config.dataset.split or ""
        if "[" not in split and not settings.config.dataset.mix:
            settings = _with_typed(settings, split=f"{split}[:{_ROWS}]")
        with log.console.capture():  # it describes the rows as if they were to be scored
            scored = ScoredData(settings, self._tokenizer, masked=False, keeps_rows=True, may_be_prompts=True)
            questions = questions_in(scored.with_answers_marked().train, self._stop)
        probes: dict[tuple[int, ...], Probe] = {}
        for question in questions:
            row = question.row
            prompt = None if row is None or question.images else row.messages_before(question.turn) or row.text
            if row is None or not prompt or (probe := self._as_requested(prompt, row, question.origin)) is None:
                continue
            probes.setdefault(tuple(probe.tokens), probe)
        found = list(probes.values())
        return [found[place] for place in sorted({len(found) * each // PROMPTS for each in range(PROMPTS)}) if found]

    def _as_requested(self, prompt: Any, row: Any, where: str) -> Probe | None:
        """Return a row's probe. None if it is too long, or has a special token's text, which servers take for it."""
        if any(self._stop.decode([token]) in str(prompt) for token in self._stop.hidden):
            return None
        if isinstance(prompt, str):
            tokens = self._opening(prompt)
        else:
            text = Template(self._tokenizer, self._dataset.chat_template_kwargs | row.switches).render(
                prompt, row.tools, ask=True
            )
            tokens = self._tokenizer.encode(text, add_special_tokens=False)
            if self._dataset.system_prompt and prompt[0] == {"role": "system", "content": self._dataset.system_prompt}:
                prompt = prompt[1:]
        return (
            Probe(prompt, tokens, where, row.tools, row.switches, MAX_NEW_TOKENS)
            if len(tokens) <= MAX_PROMPT_TOKENS
            else None
        )


def _with_typed(settings: Settings, **keys: Any) -> Settings:
    """Return the settings as if these `dataset` keys had been on the command line."""
    config = dataclasses.replace(settings.config, dataset=dataclasses.replace(settings.config.dataset, **keys))
    origins = {**settings.origins, **{f"dataset.{name}": "command line" for name in keys if name != "mix"}}
    return dataclasses.replace(settings, config=config, origins=origins)
