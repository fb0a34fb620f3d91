"""Ollama's `Modelfile`: the weights, the chat template, the system prompt, the stop strings and the sampling."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftkit.data.chat.template import PROBE_TOOLS, Template
from ftkit.data.rows import BadRow
from ftkit.errors import UserError
from ftkit.export.gguf.go_template import GoTemplate, Messages, learn_template
from ftkit.runtime import log

MODELFILE = "Modelfile"
PUBLIC_BASE = "./base.gguf"  # stands for an adapter's base model in what is published
_SAMPLING = {"temperature": "temperature", "top_p": "top_p", "top_k": "top_k", "repetition_penalty": "repeat_penalty"}
_NO_TEMPLATE = (
    "The chat template cannot be expressed in Ollama's template language, so the Modelfile has none. Ollama before "
    "0.30 then sends the model a wrong prompt, with no error. Serve it with llama-server."
)
_QUESTION = [{"role": "user", "content": "Hello"}]


@dataclass(frozen=True)
class Modelfile:
    """`tokenizer` has the shipped chat template, with the system prompt as its default."""

    tokenizer: Any
    template: GoTemplate | None
    system_prompt: str | None
    stops: Sequence[str]
    sampling: dict[str, float]
    added_start: str  # the token that Ollama itself puts in front of a prompt, or nothing

    @classmethod
    def describe(
        cls, model: Path, tokenizer: Any, system_prompt: str | None, stops: Sequence[str], added_start: str
    ) -> "Modelfile":
        """Translate the tokenizer's template, and the generation config in the folder `model`."""
        template = learn_template(lambda chat: _render(tokenizer, chat)) if tokenizer.chat_template else None
        return cls(tokenizer, template, system_prompt, stops, _sampling(model), added_start)

    def expresses(self, messages: Messages) -> bool:
        """Return whether this chat is one for which Ollama is to give the chat template's prompt."""
        return self.template is not None and self.template.render(messages) == _render(self.tokenizer, messages)

    def limits(self) -> list[str]:
        """Return a sentence for each way in which Ollama cannot follow the chat template."""
        if self.template is None:
            return [_NO_TEMPLATE] if self.tokenizer.chat_template else []
        limits = []
        if differences := self.template.differences(lambda chat: _render(self.tokenizer, chat)):
            kinds = "; ".join(differences)
            limits.append(f"Ollama's template cannot express the prompt of a chat with: {kinds}. llama-server can.")
        if _render(self.tokenizer, _QUESTION, PROBE_TOOLS) not in (None, _render(self.tokenizer, _QUESTION)):
            limits.append("Ollama's template cannot express tools. Serve requests with tools from llama-server.")
        if "strftime_now" in str(self.tokenizer.chat_template):
            limits.append("Where the chat template writes today's date, Ollama's has the date of the export.")
        return limits

    def write(self, folder: Path, model: str, adapter: str | None = None) -> None:
        """Write the file. `model` and `adapter` are paths of GGUF files, absolute or from `folder`."""
        lines = [f"# {limit}" for limit in self.limits()]
        lines += [f"FROM {_path(model)}", *([f"ADAPTER {_path(adapter)}"] if adapter else [])]
        if self.template is not None:
            lines.append(f'TEMPLATE """{self.template.source(without=self.added_start)}"""')
            # The template has the system prompt too, escaped, so one that cannot be quoted is not lost.
            as_message: Messages = [{"role": "system", "content": self.system_prompt}, *_QUESTION]
            is_same = self.template.render(as_message) == self.template.render(_QUESTION)
            if self.system_prompt and is_same and (system := quoted(self.system_prompt)):
                lines.append(f"SYSTEM {system}")
        elif not self.tokenizer.chat_template:
            lines.append('TEMPLATE "{{ .Prompt }}"')
        for stop in self.stops:
            if (text := quoted(stop)) is None:
                raise UserError(f"An answer ends with {stop!r}, which a Modelfile cannot hold as a stop string.")
            lines.append(f"PARAMETER stop {text}")
        lines += [f"PARAMETER {name} {value:g}" for name, value in self.sampling.items()]
        (folder / MODELFILE).write_text("\n".join(lines) + "\n", encoding="utf-8")
        for limit in self.limits():
            log.warn(limit)


def quoted(text: str) -> str | None:
    """Return a text in the quotes of a Modelfile, or None if it would not come out the same. Those have no escapes."""
    if '"""' in text or text.endswith('"') or not text.replace("\n", "").replace("\t", "").isprintable():
        return None
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'


def _path(path: str) -> str:
    if (text := quoted(path)) is None:
        raise UserError(f"A Modelfile cannot name the path {path!r}. Choose one without quotes or control characters.")
    return text if " " in path or "\n" in path else path


def _render(tokenizer: Any, messages: Messages, tools: Any = None) -> str | None:
    try:
        return Template(tokenizer, {}).render([dict(each) for each in messages], tools, ask=True)
    except BadRow:
        return None


def _sampling(model: Path) -> dict[str, float]:
    """Return the sampling that transformers would use. Ollama's defaults have a penalty that alters greedy answers."""
    file = model / "generation_config.json"
    config = json.loads(file.read_bytes()) if file.is_file() else {}
    own = {theirs: config[ours] for ours, theirs in _SAMPLING.items() if type(config.get(ours)) in (int, float)}
    if config.get("do_sample"):
        return {"temperature": 1, "top_p": 1, "top_k": 50, "repeat_penalty": 1} | own
    return {"temperature": 0, "repeat_penalty": own.get("repeat_penalty", 1)}
