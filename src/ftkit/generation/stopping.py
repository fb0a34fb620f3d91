"""Where an answer ends."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftkit.config.schema import Config
from ftkit.data.chat.frame import learn_frame
from ftkit.data.chat.template import Template
from ftkit.errors import UserError
from ftkit.runtime.hub import model_folder


@dataclass(frozen=True)
class Stop:
    """The tokens and the text that end an answer, and the tokenizer that reads it."""

    tokenizer: Any
    tokens: frozenset[int]
    text: str  # where the template ends a turn with ordinary text
    hidden: frozenset[int] = frozenset()  # the model's own special tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def reached(self, answer: Sequence[int]) -> bool:
        """To be asked after each token."""
        recent = answer[-len(self.text.encode()) :]  # a token is at least a byte
        return answer[-1] in self.tokens or bool(self.text and self.text in self.decode(recent))

    def before(self, answer: Sequence[int]) -> str:
        """The answer's text, up to its end."""
        length = next((place for place, token in enumerate(answer) if token in self.tokens), len(answer))
        text = self.decode(answer[:length])
        return text.partition(self.text)[0] if self.text else text

    def readable(self, answer: Sequence[int]) -> str:
        """The same without special tokens, as TRL gives it to a reward function. Those that the run added stay."""
        return self.before([token for token in answer if token in self.tokens or token not in self.hidden])


def stop_of(config: Config, tokenizer: Any, adapter: Path | None = None) -> Stop:
    """Return where the answers of a model end: at its template's end of a turn or call, or at one of its end tokens."""
    if tokenizer is None:
        return Stop(None, frozenset(end_tokens(model_folder(config.model))), "")
    token, text = end_of_turn(tokenizer, config.dataset.chat_template_kwargs)
    tokens = {
        token,
        end_of_call(tokenizer),
        tokenizer.eos_token_id,
        *end_tokens(*filter(None, [adapter]), model_folder(config.model)),
    }
    own = config.dataset.added_tokens
    hidden = (
        token for token, added in tokenizer.added_tokens_decoder.items() if added.special and added.content not in own
    )
    return Stop(tokenizer, frozenset(each for each in tokens if each is not None), text, frozenset(hidden))


def end_of_turn(tokenizer: Any, switches: dict[str, Any]) -> tuple[int | None, str]:
    """The token with which the chat template closes an answer, or else its text."""
    if not tokenizer.chat_template:
        return None, ""
    try:
        closing = learn_frame(Template(tokenizer, switches), tokenizer.eos_token).answer
    except UserError:  # a template that cannot be trained with can still ask a question
        return None, ""
    text = (closing.last or closing.within).strip()
    tokens = tokenizer(text, add_special_tokens=False)["input_ids"]
    return (tokens[-1], "") if tokens and tokens[-1] in tokenizer.added_tokens_decoder else (None, text)


def end_of_call(tokenizer: Any) -> int | None:
    """Return the token that ends a tool call, where the template has one for that, such as gpt-oss's <|call|>."""
    if not tokenizer.chat_template:
        return None
    try:
        closing = learn_frame(Template(tokenizer, {}), tokenizer.eos_token).call
    except UserError:
        return None
    return tokenizer.get_added_vocab().get((closing.last or closing.within).strip())


def end_tokens(*folders: Path) -> list[int]:
    """Those at which transformers would stop, from the first of the files that names any."""
    for file in (folder / name for name in ("generation_config.json", "config.json") for folder in folders):
        try:
            content = json.loads(file.read_bytes()) if file.is_file() else {}
            tokens = ((content.get("text_config") or {}) | content).get("eos_token_id")
        except (OSError, ValueError, AttributeError) as error:
            raise UserError(f"Cannot read {file}: {error}") from error
        if tokens is not None:
            return tokens if isinstance(tokens, list) else [tokens]
    return []
