"""What the check asks of an inference engine, and what the engine answers."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from ftkit.errors import UserError
from ftkit.generation.requests import Completion
from ftkit.runtime.failure import is_out_of_memory

MAX_NEW_TOKENS = 32
MAX_PROMPT_TOKENS = 2000
CONTEXT = 2048  # that holds both
LIKELIEST = 20  # tokens whose log-probabilities an engine is asked for
# A server has only its output to tell of it. These are the words of torch, llama.cpp, Ollama and vLLM.
_NO_MEMORY = re.compile(r"out of memory|(failed|unable) to allocate|more system memory|free memory on", re.IGNORECASE)


@dataclass(frozen=True)
class Probe:
    """A prompt as a client would send it, beside the tokens and the answer that it has with the trained model."""

    prompt: str | list[dict[str, Any]]  # a text, or a chat without the system prompt that the export is to add
    tokens: list[int]
    where: str
    tools: list[dict[str, Any]] | None = None
    switches: dict[str, Any] = field(default_factory=dict)  # of the chat template, where a row has its own
    max_new_tokens: int = MAX_NEW_TOKENS
    answer: Completion | None = None  # None if only the prompt's tokens are compared
    forced: int | None = None  # an end token that the engine is made to generate, to see whether it stops there


@dataclass(frozen=True)
class Reply:
    """An engine's greedy answer, as token ids if it gives those, and else as text with its special tokens."""

    prompt_tokens: list[int]
    answer: list[int] | str | None  # None if it has generated nothing
    stopped: bool = False  # by itself, and not at the limit on new tokens
    prompt_length: int | None = None  # as the engine counts it while it generates
    likeliest: Sequence[
        Mapping[int, float]
    ] = ()  # at each token of the answer, log-probabilities by id, if it has them


Ask = Callable[[Probe], Reply | None]  # None for a probe that the engine cannot be asked


@dataclass(frozen=True)
class Engine:
    """`start` takes the trained tokenizer. An engine that is not installed has none, and `install` says what to do."""

    name: str
    start: Callable[[Any], AbstractContextManager[Ask]] | None
    install: str = ""


class EngineFailed(UserError):
    """The engine did not start, load the export or answer."""


def lacks_memory(error: BaseException) -> bool:
    """Return whether an error is this machine's lack of memory, which says nothing of the export."""
    return is_out_of_memory(error) or bool(_NO_MEMORY.search(str(error)))


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
