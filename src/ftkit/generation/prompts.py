"""`Prompter`: turns a user's question or chat into a request, with the template and system prompt of the training."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ftkit.config.schema import Config
from ftkit.data.chat.messages import Chat, make_chat, read_messages, text_of
from ftkit.data.chat.template import Template, check_switches
from ftkit.data.encoding.text_encoder import TextEncoder
from ftkit.data.example import Example
from ftkit.data.formats.values import as_text, is_missing, with_plain_names
from ftkit.data.images.files import references_in
from ftkit.data.images.placing import ImageReader, expanded
from ftkit.data.images.processor import Processor
from ftkit.data.model_limits import read_limits
from ftkit.data.rows import BadRow
from ftkit.data.torchtune_rows import alpaca
from ftkit.errors import UserError
from ftkit.generation.requests import Request
from ftkit.generation.stopping import Stop

Prompt = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]  # a question, a chat, or a row with one of them


class Prompter:
    """With `raw`, a text is continued as it is. With `like_alpaca`, a bare question gets Alpaca's wording."""

    def __init__(
        self, config: Config, stop: Stop, vocabulary: int, raw: bool = False, like_alpaca: bool = False
    ) -> None:
        self._config, self.stop, self._vocabulary = config, stop, vocabulary
        self._raw, self._like_alpaca = raw, like_alpaca and not raw
        check_switches(stop.tokenizer, config.dataset.chat_template_kwargs)
        self._text = TextEncoder(stop.tokenizer, config.dataset.added_tokens)
        self._processor = Processor(config, stop.tokenizer)
        self._limits = read_limits(config, stop.tokenizer)

    def worded(self, question: str) -> str:
        """Return a question as the training's examples would have put it."""
        if self._like_alpaca and "### Instruction:" not in question:
            return str(alpaca({"instruction": question, "output": ""})["messages"][0]["content"])
        return question

    def request(
        self, prompt: Prompt, max_new_tokens: int, where: str, tools: Any = None, folder: Path = Path()
    ) -> Request:
        """Tokenise a prompt. `where` names it in an error, and its images' relative paths count from `folder`.

        A row has `prompt` or `messages`, and may have `system`, `tools`, `images` and `chat_template_kwargs`.
        """
        try:
            example = self._encode(
                with_plain_names(dict(prompt)) if isinstance(prompt, Mapping) else {"prompt": prompt}, tools, folder
            )
        except BadRow as fault:
            raise UserError(f"{where}: {fault}") from fault
        ids, positions = example.input_ids.tolist(), self._limits.positions
        if outside := [token for token in ids if token >= self._vocabulary]:
            raise UserError(f"{where} holds {self.stop.decode(outside[:1])}, for which the model has no embedding.")
        if positions is not None and self._limits.learned_positions:
            if len(ids) > positions:
                raise UserError(f"{where} has {len(ids):,} tokens, and the model takes {positions:,}. Shorten it.")
            max_new_tokens = min(max_new_tokens, positions + 1 - len(ids))
        return Request(ids, max_new_tokens, self.stop.reached, example.images)

    def _encode(self, row: dict[str, Any], tools: Any, folder: Path) -> Example:
        tokenizer, listed = self.stop.tokenizer, row.get("images", row.get("image"))
        column = None if is_missing(listed) else references_in(listed, "images")
        chat, images = ImageReader(self._processor, folder.absolute()).read(self._chat(row, tools), column)
        assert isinstance(chat, Chat)
        if images and not tokenizer.chat_template:
            tokenizer.chat_template = self._processor.own_template
        is_bare = all(each["role"] != "system" for each in chat.messages) and not (chat.tools or images)
        if self._raw and not is_bare:
            raise BadRow("a system prompt, tools and images need the chat template, which --raw leaves out.")
        if self._raw or (is_bare and not tokenizer.chat_template):
            ids = self._text.encode_opening(text_of(chat.messages[-1]))
            return Example(ids, ids)
        switches = self._config.dataset.chat_template_kwargs | chat.switches
        template = Template(tokenizer, switches, self._processor.token if images else None)
        chat = self._text.special.quote_chat(chat)
        text = template.render(chat.messages, chat.tools, ask=True)
        if chat.tools and text == template.render(chat.messages, ask=True):
            raise BadRow("the chat template leaves the tools out, so the model would never see them.")
        ids = self._text.encode(text, [])[0]
        return expanded(Example(ids, ids), images, self._processor) if images else Example(ids, ids)

    def _chat(self, row: dict[str, Any], tools: Any) -> Chat:
        """Return a row's messages up to its last question, behind the system prompt."""
        column = "prompt" if is_missing(row.get("messages")) else "messages"
        if is_missing(value := row.get(column)):
            raise BadRow("it needs a prompt, or messages.")
        if column == "prompt" and not isinstance(value, list | tuple):
            value = [{"role": "user", "content": self.worded(as_text(value, column))}]
        messages = read_messages(list(value) if isinstance(value, tuple) else value, column)
        if messages and messages[-1]["role"] == "assistant":  # a row of training data, with its own answer
            messages.pop()
        if not any(text_of(each).strip() for each in messages):
            raise BadRow(f"its {column} is empty.")
        own = as_text(row.get("system"), "system").strip()
        system = own or (None if self._raw else self._config.dataset.system_prompt)
        if system and messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": system})
        return make_chat(
            messages, 0, tools if is_missing(row.get("tools")) else row["tools"], row.get("chat_template_kwargs")
        )

    def requests(self, prompts: Sequence[Prompt], max_new_tokens: int, tools: Any = None) -> list[Request]:
        """Tokenise the prompts of a call from Python. Each draws its own random numbers."""
        if isinstance(prompts, str | Mapping):
            raise UserError(
                "generate takes a list of prompts, each a text, a list of messages or a row. Put it in a list."
            )
        found = (self.request(each, max_new_tokens, f"Prompt {row}", tools) for row, each in enumerate(prompts))
        return [dataclasses.replace(request, row=row) for row, request in enumerate(found)]
