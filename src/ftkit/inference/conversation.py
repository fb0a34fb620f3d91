"""Answering with an adapter, in the form in which it was trained."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TopPLogitsWarper

from ftkit.data.chat.messages import IMAGE
from ftkit.data.chat.template import Template, check_switches
from ftkit.data.example import Example
from ftkit.data.images.placing import Checked, ImageReader, expanded
from ftkit.data.images.processor import Processor
from ftkit.data.model_limits import read_limits
from ftkit.data.rows import BadRow
from ftkit.data.text_encoder import TextEncoder
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from ftkit.inference.adaptation import read_adaptation
from ftkit.inference.decoding import Decoder, Request, greedy
from ftkit.inference.loading import generation_dtype, load_merged
from ftkit.inference.settings import Settings
from ftkit.inference.turns import stop_of
from ftkit.runtime import log
from ftkit.runtime.device import choose_device, keep_freed_memory, memory_size


@dataclass(frozen=True)
class Manner:
    max_new_tokens: int = 512
    temperature: float = 0.0  # greedy
    top_p: float = 1.0
    raw: bool = False  # continue the text, with no template
    base: bool = False  # without the adapter


class Conversation:
    def __init__(self, settings: Settings, manner: Manner, images: Sequence[str] = ()) -> None:
        """The `images` go with the first question of each chat."""
        config, self._manner = settings.config, manner
        if (tokenizer := load_tokenizer(config)) is None:
            raise UserError(f"Neither the adapter nor model.path={config.model.path} has tokenizer files. Add them.")
        self._processor = Processor(config, tokenizer)
        self._images = _read_images(images, self._processor)
        if images and not tokenizer.chat_template:
            tokenizer.chat_template = self._processor.own_template
        check_switches(tokenizer, config.dataset.chat_template_kwargs)
        self._system, image_token = config.dataset.system_prompt, self._processor.token if images else None
        self._text, self._stop = TextEncoder(tokenizer, ()), stop_of(config, tokenizer, settings.folder)
        chats = bool(tokenizer.chat_template or self._system or images) and not manner.raw
        self._template = Template(tokenizer, config.dataset.chat_template_kwargs, image_token) if chats else None
        self._limits = read_limits(config, tokenizer)
        self._messages: list[dict[str, Any]] = []

        adaptation, device = read_adaptation(settings.folder, config.model), choose_device(config.device, 0, 1)
        memory = memory_size(device, 1)
        dtype = generation_dtype(config.model, adaptation.adapted, device, memory)
        model = load_merged(adaptation.undone() if manner.base else adaptation, config.model, device, dtype)
        self._decoder, self._vocabulary = (
            Decoder(model, adaptation.adapted, memory),
            adaptation.adapted.sizes.vocabulary,
        )
        self._generator = torch.Generator(device).manual_seed(config.seed)
        keep_freed_memory(device)

    def forget(self) -> None:
        self._messages.clear()

    def answer(self, question: str, show: Callable[[str], None]) -> str:
        """`show` gets the answer piece by piece."""
        places = "" if self._messages else IMAGE * len(self._images)
        messages = [*self._messages, {"role": "user", "content": places + question}]
        asked, stop, shown = self._prompt(messages), self._stop, ""
        prompt = asked.input_ids.tolist()

        def done(answer: list[int]) -> bool:
            nonlocal shown
            text = stop.before(answer).rstrip("\ufffd")  # the first bytes of a character
            text = text[: len(text) - len(stop.text)] if len(text) > len(stop.text) else ""  # it may be the closing
            if text.startswith(shown):
                show(text[len(shown) :])
                shown = text
            return stop.reached(answer)

        request = Request(prompt, self._room(prompt), done, asked.images)
        ((_, tokens),) = self._decoder.complete([request], choose=self._sample if self._manner.temperature else greedy)
        text = stop.before(tokens)
        show(text[len(shown) :] + "\n")
        if not stop.reached(tokens):
            log.warn(f"The answer was cut off after {len(tokens):,} tokens. See --max-new-tokens.")
        self._messages = [*messages, {"role": "assistant", "content": text}]
        return text

    def _prompt(self, messages: list[dict[str, Any]]) -> Example:
        system = [{"role": "system", "content": self._system}] if self._system else []
        try:
            if self._template is not None:
                ids = self._text.encode(self._template.render(system + messages, ask=True), [])[0]
            else:
                ids = np.array(self._start_of_document(messages[-1]["content"]))
            asked = expanded(Example(ids, ids), self._images, self._processor) if self._images else Example(ids, ids)
        except BadRow as fault:
            raise UserError(f"Cannot ask this: {fault}") from fault
        if outside := [token for token in asked.input_ids.tolist() if token >= self._vocabulary]:
            raise UserError(f"The prompt holds {self._stop.decode(outside[:1])}, for which the model has no embedding.")
        return asked

    def _start_of_document(self, text: str) -> list[int]:
        """With the tokens that open a document in training, and without those that close it."""
        bare, framed = self._text.encode(text, [])[0].tolist(), self._text.encode_document(text, 0)[0].tolist()
        start = next(place for place in range(len(framed)) if framed[place : place + len(bare)] == bare)
        return framed[: start + len(bare)]

    def _room(self, prompt: list[int]) -> int:
        if (positions := self._limits.positions) is None or not self._limits.learned_positions:
            return self._manner.max_new_tokens
        if len(prompt) > positions:
            raise UserError(f"The prompt has {len(prompt):,} tokens, and the model takes {positions:,}. Shorten it.")
        return min(positions + 1 - len(prompt), self._manner.max_new_tokens)

    def _sample(self, logits: Tensor) -> Tensor:
        scores = (logits.float() - logits.max()) / self._manner.temperature
        scores = TopPLogitsWarper(self._manner.top_p)(None, scores)
        return torch.multinomial(scores.softmax(-1), 1, generator=self._generator)[:, 0]


def _read_images(paths: Sequence[str], processor: Processor) -> list[Checked]:
    try:
        return ImageReader(processor, Path.cwd()).read("", list(paths))[1]
    except BadRow as fault:
        cause = str(fault).replace(" A relative path counts from the data file's folder.", "")
        raise UserError(f"--image: {cause}") from fault
