"""The chat template, the start token and the stop tokens of a GGUF file.

llama.cpp and Ollama have habits of their own, which would give the model another prompt than it was trained with.
"""

import copy
import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from ftkit.data.chat.template import Template
from ftkit.data.rows import BadRow
from ftkit.evaluate.settings import Settings
from ftkit.export.gguf.llama_cpp import LlamaCpp
from ftkit.export.gguf.modelfile import Modelfile
from ftkit.export.model_files import default_template
from ftkit.generation.stopping import end_of_turn, end_tokens
from ftkit.runtime import log

_TEMPLATE = "chat_template.jinja"
_ADDS_START = "tokenizer.ggml.add_bos_token"


class PromptFormat:
    """Reads the folder `model`, which has a merged model's tokenizer and configs, and edits it for the converter.

    `adds_start` is whether the engine puts the start token in front of a prompt. It does so wherever the tokenizer
    would, while a chat is trained with only the tokens that its template writes.
    """

    def __init__(self, model: Path, settings: Settings, adds_start: bool | None = None) -> None:
        self._model, self._system_prompt = model, settings.config.dataset.system_prompt
        tokenizer = self._tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        self._tokenizer_adds_start = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        chat = _prompt(tokenizer) if settings.trained_on.has_chats else None
        is_wanted = chat is None or chat.startswith(tokenizer.bos_token or "")
        self.adds_start = self._tokenizer_adds_start and is_wanted if adds_start is None else adds_start
        self._end, self._end_text = end_of_turn(tokenizer, {}) if settings.trained_on.has_chats else (None, "")
        if not self._tokenizer_adds_start:  # where the file says nothing, llama.cpp goes by the kind of vocabulary
            config = json.loads((file := model / "tokenizer_config.json").read_bytes())
            file.write_text(json.dumps(config | {"add_bos_token": False}))
        if chat is not None:
            self._pin_thinking(chat)

    def _pin_thinking(self, trained: str) -> None:
        """llama-server sets `enable_thinking` itself, which would override the template's default."""
        if _prompt(self._tokenizer, enable_thinking=True) == trained:
            return
        pinned = "{%- set enable_thinking = false %}\n" + str(default_template(self._tokenizer))
        (changed := copy.copy(self._tokenizer)).chat_template = pinned
        if _prompt(changed) == trained:
            self._tokenizer.chat_template = pinned
            (self._model / _TEMPLATE).write_text(pinned, encoding="utf-8")
            log.info("The chat template keeps thinking off, as in training, whatever a request asks for.")

    def convert(self, llama: LlamaCpp, target: Path, kind: str, name: str) -> None:
        """Convert the folder, once it has its weights."""
        llama.convert_model(self._model, target, kind, name)
        # The converter recognises a tokenizer by the tokens of a sample text, so the tokenizer itself must not change.
        if self._tokenizer_adds_start and not self.adds_start:
            llama.switch_off(target, _ADDS_START)

    def modelfile(self) -> Modelfile:
        tokenizer = self._tokenizer
        ids = dict.fromkeys([self._end, tokenizer.eos_token_id, *end_tokens(self._model)])
        tokens = [tokenizer.convert_ids_to_tokens(each) for each in ids if each in tokenizer.added_tokens_decoder]
        start = tokenizer.bos_token if self.adds_start else ""
        stops = [*tokens, *filter(None, [self._end_text])]
        return Modelfile.describe(self._model, tokenizer, self._system_prompt, stops, start)

    def stop_flags(self) -> list[str]:
        """Return llama-server's options for a template that ends an answer with ordinary text."""
        return ["--reverse-prompt", self._end_text] if self._end_text else []

    def adapter_flags(self, folder: Path) -> list[str]:
        """Write the chat template into `folder`, and return the options that override the base model's file."""
        overrides = [f"{_ADDS_START}=bool:{str(self.adds_start).lower()}"]
        if (end := self._tokenizer.eos_token_id) is not None:
            overrides.append(f"tokenizer.ggml.eos_token_id=int:{end}")
        flags = ["--override-kv", ",".join(overrides), *self.stop_flags()]
        if template := default_template(self._tokenizer):
            (folder / _TEMPLATE).write_text(template, encoding="utf-8")
            flags += ["--chat-template-file", f"./{_TEMPLATE}"]
        return flags


def _prompt(tokenizer: Any, **switches: Any) -> str | None:
    """Return the prompt of a single question. None if there is no chat template, or it refuses."""
    try:
        question = [{"role": "user", "content": "Hello"}]
        return Template(tokenizer, switches).render(question, ask=True) if tokenizer.chat_template else None
    except BadRow:
        return None
