"""`ftkit.generate`: answers from a trained adapter, as `ftkit generate` gives them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ftkit.api.overrides import Override, as_words
from ftkit.errors import UserError
from ftkit.evaluate.answering import Answerer, AnswerOptions
from ftkit.evaluate.settings import read_settings
from ftkit.evaluate.trained_model import open_trained_model
from ftkit.generation.prompts import Prompt


def generate(
    adapter: str | Path,
    prompts: Sequence[Prompt],
    *overrides: Override,
    max_new_tokens: int = 512,
    temperature: float = 0.0,
    top_p: float = 1.0,
    tools: Sequence[Any] | None = None,
) -> list[str]:
    """Answer each prompt with an adapter, a run or a merged model, and return the answers in order.

    A prompt is a text, a list of messages, or a row with `prompt` or `messages`. A `temperature` of 0 is greedy.
    """
    check_sampling(max_new_tokens, temperature, top_p)
    with open_trained_model(read_settings(str(adapter), as_words(overrides), takes_whole_model=True)) as model:
        answerer = Answerer(model, AnswerOptions(max_new_tokens, temperature, top_p))
        return answerer.answer_all(answerer.prompter.requests(prompts, max_new_tokens, tools))


def check_sampling(max_new_tokens: int, temperature: float, top_p: float) -> None:
    if max_new_tokens < 1 or not 0 <= temperature < math.inf or not 0 < top_p <= 1:
        raise UserError("max_new_tokens must be 1 or more, temperature 0 or more, and top_p above 0 and at most 1.")
    if top_p < 1 and not temperature:
        raise UserError("top_p needs a temperature above 0.")
