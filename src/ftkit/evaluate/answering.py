"""`ftkit generate`: answering a question, a chat, or a file of prompts with a trained model."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftkit.config.trained_on import ALPACA
from ftkit.data.encoding.encode import columns_of
from ftkit.data.rows import BadRow, place
from ftkit.data.sources.files import DataFile
from ftkit.errors import UserError
from ftkit.evaluate.lines_file import write_lines
from ftkit.evaluate.settings import Settings
from ftkit.evaluate.trained_model import TrainedModel
from ftkit.generation.prompts import Prompt, Prompter
from ftkit.generation.requests import Request, SamplingOptions
from ftkit.generation.stopping import stop_of
from ftkit.runtime import log
from ftkit.scorers.scorer import on_first_rank

_COLUMNS = ("prompt", "messages")


@dataclass(frozen=True)
class AnswerOptions:
    """The options of `ftkit generate`."""

    max_new_tokens: int = 512
    temperature: float = 0.0  # greedy
    top_p: float = 1.0
    tools: Any = None  # a list of JSON schemas, as in a chat's `tools`
    raw: bool = False  # continue the text, with no template
    base: bool = False  # without the adapter


class Answerer:
    """Asks a model in the form in which it was trained. Every rank must make each call."""

    def __init__(self, model: TrainedModel, options: AnswerOptions) -> None:
        settings = model.settings if options.raw else model.settings.with_trained_prompt()
        self._model, self._options, config = model, options, settings.config
        model.check_generates()
        if model.tokenizer is None:
            raise UserError(f"Neither the adapter nor model.path={config.model.path} has tokenizer files. Add them.")
        if options.base and settings.is_whole_model:
            raise UserError(f"--base needs an adapter, and {settings.folder} is a whole model.")
        self._stop, vocabulary = (
            stop_of(config, model.tokenizer, settings.folder),
            model.adaptation.adapted.sizes.vocabulary,
        )
        self.prompter = Prompter(config, self._stop, vocabulary, options.raw, _asks_like_alpaca(settings))
        self._sampling = SamplingOptions(options.temperature, options.top_p, config.seed)
        self._asked = 0

    def load(self, images: Sequence[str]) -> None:
        """Check the images and load the model now, and not after a chat's first question."""
        row = {"prompt": "?", "images": list(images) or None}
        self._model.plan_for(
            [self.prompter.request(row, self._options.max_new_tokens, "The question", self._options.tools)]
        )
        self._model.network(not self._options.base)

    def answer_all(self, requests: Sequence[Request], batch_size: int | None = None, quiet: bool = False) -> list[str]:
        """Return the text of each answer, in order."""
        found = self._model.generate(requests, self._sampling, batch_size, not self._options.base, quiet)
        if cut_off := sum(not each.finished for each in found):
            subject = "The answer was" if len(found) == 1 else f"{cut_off:,} of {len(found):,} answers were"
            log.warn(f"{subject} cut off. --max-new-tokens sets the limit.")
        return [self._stop.before(each.tokens) for each in found]

    def stream(self, prompt: Prompt, show: Callable[[str], None]) -> str:
        """Answer one prompt. `show` gets the answer piece by piece, on rank 0."""
        options, stop, shown = self._options, self._stop, ""

        def is_finished(answer: list[int]) -> bool:
            nonlocal shown
            text = stop.before(answer).rstrip("\ufffd")  # the first bytes of a character
            text = text[: max(0, len(text) - len(stop.text))]  # it may be the start of the closing text
            if text.startswith(shown) and self._model.world.rank == 0:
                show(text[len(shown) :])
                shown = text
            return stop.reached(answer)

        request = self.prompter.request(prompt, options.max_new_tokens, "The question", options.tools)
        self._asked += 1
        (text,) = self.answer_all(
            [dataclasses.replace(request, is_finished=is_finished, row=self._asked - 1)], quiet=True
        )
        if self._model.world.rank == 0:
            show(text[len(shown) :] + "\n")
        return text

    def answer_file(self, source: str, target: Path, batch_size: int | None) -> None:
        """Write the rows of a file of prompts to `target`, in order, each with `answer` added."""
        file, options = DataFile(Path(source).expanduser(), source), self._options
        rows = list(_read_rows(file))
        if not rows:
            raise UserError(f"--input {source} has no rows.")
        requests = [
            self.prompter.request(row, options.max_new_tokens, where, options.tools, file.folder) for where, row in rows
        ]
        answers = self.answer_all([dataclasses.replace(each, row=row) for row, each in enumerate(requests)], batch_size)
        # A row's own answer is kept, under another name.
        renamed = (
            {"input_answer" if name == "answer" else name: value for name, value in row.items()} for _, row in rows
        )
        records = (row | {"answer": answer} for row, answer in zip(renamed, answers, strict=True))
        on_first_rank(self._model.world, lambda: write_lines(target, records))
        log.info(f"{len(rows):,} answers are in {target}")


def _read_rows(file: DataFile) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row's place and its columns."""
    with file.open(None, _COLUMNS, None, None) as (_, rows):
        for row in rows:
            where = place(file.name, row.line, row.item)
            try:
                yield where, columns_of(row)
            except BadRow as fault:
                raise UserError(f"{where}: {fault}") from fault


def _asks_like_alpaca(settings: Settings) -> bool:
    """Return whether a question gets Alpaca's prompt around it. The user's own transform takes only rows."""
    if settings.is_typed("dataset.transform"):
        if (transform := settings.config.dataset.transform) not in (None, ALPACA):
            raise UserError(f"ftkit generate cannot apply dataset.transform={transform}. Word the question yourself.")
        return transform == ALPACA
    transforms = {each.transform for each in settings.trained_on.sets}
    for transform in transforms - {None} if transforms != {ALPACA} else ():
        log.info(f"Some of the adapter's examples were worded by {transform}. Questions are asked as you type them.")
    return transforms == {ALPACA}
