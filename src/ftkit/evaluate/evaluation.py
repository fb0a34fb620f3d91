"""`ftkit eval`: an adapter's figures on a data set, and its base model's."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftkit.data.example import Examples
from ftkit.data.model_limits import read_limits
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from ftkit.evaluate.answer_figures import Graded
from ftkit.evaluate.intervals import difference_estimate, ratio_estimate, score_estimate
from ftkit.evaluate.likelihood import Likelihood, likelihoods
from ftkit.evaluate.lines_file import write_lines
from ftkit.evaluate.scored_data import ScoredData
from ftkit.evaluate.server import Asked, Server
from ftkit.evaluate.settings import Settings
from ftkit.evaluate.trained_model import TrainedModel, generation_work, open_trained_model
from ftkit.generation.requests import Request
from ftkit.generation.stopping import stop_of
from ftkit.plan.workload import measure_workload
from ftkit.runtime import log
from ftkit.scorers.questions import Question, questions_in
from ftkit.scorers.scorer import Answer, BuiltInScorer, FunctionScorer, Scorer, load_scorers, on_first_rank

_LARGEST_EXPONENT = 700  # that a float holds
_REQUESTS_TO_A_SERVER = 8


@dataclass(frozen=True)
class EvalOptions:
    """The options of `ftkit eval`."""

    generate: bool = False
    base: bool = False
    metrics: Sequence[str] = ()
    wrong: Path | None = None
    predictions: Path | None = None
    max_new_tokens: int | None = None
    batch_size: int | None = None


def evaluate_adapter(settings: Settings, options: EvalOptions) -> dict[str, float]:
    """Return the figures, the same on every rank. The base model's start with `base_`."""
    if options.base and settings.is_whole_model:
        raise UserError(f"--base needs an adapter, and {settings.folder} is a whole model. Score its base by itself.")
    scorers = load_scorers(options.metrics, "--metric")
    with open_trained_model(settings) as model:
        if options.generate:
            model.check_generates()
        # Rows may hold the adapter's new tokens.
        keys = dataclasses.replace(settings.config.model, vocab_size=model.adaptation.adapted.sizes.vocabulary)
        settings = dataclasses.replace(settings, config=dataclasses.replace(settings.config, model=keys))
        keeps_rows = any(isinstance(each, FunctionScorer) for each in scorers)
        scored = ScoredData(settings, model.tokenizer, model.adaptation.base.bidirectional, keeps_rows, bool(scorers))
        exam = _Exam(settings, scored, model.tokenizer, scorers, options) if options.generate else None
        _plan(model, scored, exam)

        sides = [] if scored.are_prompts else [each for each in (scored.data.train, scored.data.train_rejected) if each]
        losses, answers = [], []
        for with_adapter in (True, False) if options.base else (True,):
            losses.append([likelihoods(model, examples, with_adapter) for examples in sides])
            if exam is not None:
                answers.append(exam.answer(model, with_adapter, losses[-1][0] if sides else None))
        figures = scored.counts() | (_likelihood_figures(losses, scored.data.train) if sides else {})
        return figures if exam is None else figures | on_first_rank(model.world, lambda: exam.grade(*answers))


def evaluate_server(settings: Settings, options: EvalOptions, server: Server) -> dict[str, float]:
    """Return the figures of a server's answers. The adapter gives the prompts, and no weight is read."""
    scorers, tokenizer = load_scorers(options.metrics, "--metric"), load_tokenizer(settings.config)
    if tokenizer is None:
        raise UserError(f"--server needs text, and model.path={settings.config.model.path} has no tokenizer files.")
    scored = ScoredData(settings, tokenizer, masked=False, keeps_rows=True, may_be_prompts=bool(scorers))
    exam = _Exam(settings, scored, tokenizer, scorers, options)
    asked = [
        _for_a_server(*each, scored.config.dataset.chat_template_kwargs)
        for each in zip(exam.questions, exam.requests, strict=True)
    ]
    log.info(f"Asking the server's model {server.model}.")
    replies = server.answer_all(asked, options.batch_size or _REQUESTS_TO_A_SERVER)
    answers = [
        Answer(question, tokenizer.encode(reply.text, add_special_tokens=False), reply.text)
        for question, reply in zip(exam.questions, replies, strict=True)
    ]
    return scored.counts() | exam.grade((answers, sum(not each.finished for each in replies)))


def _for_a_server(question: Question, request: Request, switches: dict[str, Any]) -> Asked:
    row = question.row
    if question.images:
        raise UserError(f"{question.origin} has an image, and --server sends text only.")
    if row is None or (prompt := row.messages_before(question.turn) or row.text) is None:
        raise UserError(f"{question.origin} is a row of token ids, and --server sends messages or a text.")
    return Asked(prompt, request.max_new_tokens, question.origin, row.tools, switches | row.switches)


class _Exam:
    """A data set's questions, and the scorers that judge the answers. Exact match is always among them."""

    def __init__(
        self, settings: Settings, scored: ScoredData, tokenizer: Any, scorers: list[Scorer], options: EvalOptions
    ) -> None:
        config, data, self._options = scored.config, scored.with_answers_marked(), options
        self._examples, self._are_scored = data.train, data is scored.data
        stop = None if tokenizer is None else stop_of(config, tokenizer, settings.folder)
        self.questions = questions_in(data.train, stop)
        if not self.questions:
            raise UserError(f"--generate needs prompts with answers, and no row of {config.dataset.path} has both.")
        if left_out := sorted(set(range(len(data.train))) - {each.index for each in self.questions}):
            log.warn(
                f"The scores leave out the examples without a prompt: {len(left_out):,} of {len(data.train):,} "
                f"(first: {data.train.origin(left_out[0])})."
            )
        is_open = any(each.name != "exact_match" for each in scorers)
        is_named = any(each.name == "exact_match" for each in scorers)
        has_references = any(each.expected is not None for each in self.questions)
        self._scorers = [*scorers, BuiltInScorer("exact_match")] if has_references and not is_named else scorers
        for scorer in self._scorers:
            scorer.check(self.questions)

        limits = read_limits(config, tokenizer)
        positions = limits.positions if limits.learned_positions else None
        whole = is_open or scored.are_prompts or options.wrong is not None or options.predictions is not None
        self._counts_cuts = whole
        self.requests = [
            each.request(options.max_new_tokens, positions, is_open=is_open, whole=whole) for each in self.questions
        ]

    def answer(
        self, model: TrainedModel, with_adapter: bool, scored: Sequence[Likelihood] | None
    ) -> tuple[list[Answer], int]:
        """Return the greedy answers, and how many were cut off. Those that `scored` proves are not generated."""
        tokens: dict[int, list[int]] = {}
        for place, (question, request) in enumerate(zip(self.questions, self.requests, strict=True)):
            index = question.index
            if (
                scored
                and self._are_scored
                and scored[index].proves(question, self._examples[index], request.max_new_tokens)
            ):
                tokens[place] = list(question.reference or ())
        rest = [place for place in range(len(self.questions)) if place not in tokens]
        requests = [self.requests[place] for place in rest]
        completions = model.generate(requests, batch_size=self._options.batch_size, with_adapter=with_adapter)
        tokens |= {place: completion.tokens for place, completion in zip(rest, completions, strict=True)}
        cut_off = sum(
            not each.finished and self.questions[place].has_end for place, each in zip(rest, completions, strict=True)
        )
        return [Answer(question, tokens[place]) for place, question in enumerate(self.questions)], cut_off

    def grade(self, ours: tuple[list[Answer], int], base: tuple[list[Answer], int] | None = None) -> dict[str, float]:
        """Score the answers, write the files that were asked for, and return the figures."""
        graded, theirs = Graded.of(*ours, self._scorers), base and Graded.of(*base, self._scorers)
        figures = {"turns": len(self.questions), **graded.figures()}
        if theirs:
            figures |= {f"base_{name}": value for name, value in theirs.figures().items()} | graded.differences(theirs)
        if not self._counts_cuts:  # answers were given up at their first wrong token
            figures = {name: value for name, value in figures.items() if not name.endswith("cut_off")}
        for name, whose in (("cut_off", "answers"), ("base_cut_off", "answers of the base model")):
            if figures.get(name):
                log.warn(
                    f"{figures[name]:,} of {len(self.questions):,} {whose} were cut off, and are scored as far as they "
                    "got. --max-new-tokens sets the limit."
                )
        files = {self._options.wrong: graded.wrong(), self._options.predictions: list(graded.predictions(theirs))}
        for file, records in ((file, records) for file, records in files.items() if file is not None):
            try:
                write_lines(file, records)
                log.info(f"{len(records):,} answers are in {file}")
            except UserError as error:  # the figures took long, and are still good
                log.warn(str(error))
        return figures


def _plan(model: TrainedModel, scored: ScoredData, exam: _Exam | None) -> None:
    if scored.are_prompts and exam is not None:
        model.plan_for(exam.requests)
        return
    data = dataclasses.replace(scored.data, validation=scored.data.train_rejected)
    work = measure_workload(scored.config, data, model.tokenizer)
    model.plan(dataclasses.replace(work, generation=generation_work(exam.requests) if exam else None))


def _likelihood_figures(models: list[list[list[Likelihood]]], examples: Examples) -> dict[str, float]:
    """Return the loss and the like. `models` is the adapter and perhaps its base, each with one or two sides."""
    rows, labels = list(map(examples.origin, range(len(examples)))), [each.labels for each in models[0][0]]
    figures: dict[str, float] = {"tokens": sum(labels)}
    losses, margins = [], []
    for prefix, (chosen, *rejected) in zip(("", "base_"), models, strict=False):
        losses.append([-each.log_probability for each in chosen])
        if not all(map(math.isfinite, losses[-1])):
            raise UserError("The loss is not finite. Check model.path, or try model.dtype=float32.")
        loss = ratio_estimate(losses[-1], labels, rows)
        figures |= loss.named(f"{prefix}loss")
        figures |= {
            name: math.exp(min(value, _LARGEST_EXPONENT)) for name, value in loss.named(f"{prefix}perplexity").items()
        }
        if rejected:
            margins.append([a.log_probability - b.log_probability for a, b in zip(chosen, *rejected, strict=True)])
            figures |= score_estimate([each > 0 for each in margins[-1]], rows).named(f"{prefix}preference_accuracy")
    if len(losses) == 2:
        figures |= ratio_estimate([a - b for a, b in zip(*losses, strict=True)], labels, rows).named("loss_difference")
    if len(margins) == 2:
        wins = ([each > 0 for each in own] for own in margins)
        figures |= difference_estimate(next(wins), next(wins), rows).named("preference_accuracy_difference")
        figures |= score_estimate([a > b for a, b in zip(*margins, strict=True)], rows).named("reward_accuracy")
    return figures
