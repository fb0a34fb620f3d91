"""Putting a data set's questions to a model. Each rank holds the whole model, and answers a share of them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ftkit.data.model_limits import read_limits
from ftkit.data.prepare import Data, prepare_data
from ftkit.errors import UserError
from ftkit.inference.adaptation import Adaptation
from ftkit.inference.decoding import Decoder
from ftkit.inference.likelihood import Likelihood
from ftkit.inference.loading import generation_dtype, load_merged
from ftkit.inference.matching import Question, question_of
from ftkit.inference.progress import watched
from ftkit.inference.settings import Settings
from ftkit.inference.turns import stop_of
from ftkit.runtime import log
from ftkit.runtime.world import World


class Examination:
    def __init__(self, settings: Settings, adaptation: Adaptation, world: World, data: Data, tokenizer: Any) -> None:
        config = settings.config
        self._model, self._adaptation, self._world = config.model, adaptation, world
        self._dtype = generation_dtype(config.model, adaptation.adapted, world.device, world.memory)
        self._as_scored = all(source.train_on != "all" for source, _ in data.summary.sets)
        if not self._as_scored:  # the labels must tell the answer from the prompt
            mix = tuple(dataclasses.replace(entry, train_on="last") for entry in config.dataset.mix)
            dataset = dataclasses.replace(config.dataset, train_on="last", mix=mix)
            data = prepare_data(dataclasses.replace(config, dataset=dataset), tokenizer)
        self._examples, limits = data.train, read_limits(config, tokenizer)
        self._positions = limits.positions if limits.learned_positions else None
        stop = None if tokenizer is None else stop_of(config, tokenizer, settings.folder)
        found = [question_of(data.train[index], index, stop) for index in range(len(data.train))]
        self.questions = [question for question in found if question is not None]
        if not self.questions:
            raise UserError(f"--generate needs prompts with answers, and no row of {config.dataset.path} has both.")
        if left_out := len(found) - len(self.questions):
            log.warn(
                f"Exact match leaves out the examples without a prompt or an answer: {left_out:,} of {len(found):,} "
                f"(first: {data.train.origin(found.index(None))})."
            )

    def wrong_answers(
        self, with_adapter: bool, scored: Sequence[Likelihood], most: int | None, batch_size: int, whole: bool
    ) -> list[dict[str, Any]]:
        """In file order, on every rank. Unless they are wanted `whole`, they stop where they go wrong."""
        open_ones = [each for each in self.questions if not self._is_certain(each, scored, most)]
        own = sorted(open_ones, key=lambda each: len(each.prompt))[self._world.rank :: self._world.size]
        wrong = {}
        if own:
            adaptation = self._adaptation if with_adapter else self._adaptation.undone()
            model = load_merged(adaptation, self._model, self._world.device, self._dtype)
            requests = [question.request(most, self._positions, whole) for question in own]
            answers = Decoder(model, adaptation.adapted, self._world.memory).complete(requests, batch_size)
            for place, answer in watched(answers, len(own), "Generating"):
                if not (question := own[place]).is_right(answer):
                    wrong[question.index] = question.record(answer, self._examples.origin(question.index))
        for theirs in self._world.gather(wrong):
            wrong |= theirs
        return [wrong[index] for index in sorted(wrong)]

    def _is_certain(self, question: Question, scored: Sequence[Likelihood], most: int | None) -> bool:
        """The pass for the loss has already shown that greedy decoding gives the reference, token for token."""
        if not self._as_scored or scored[question.index].certain < len(question.reference):
            return False
        fed = self._examples[question.index].input_ids[len(question.prompt) :][: len(question.reference)]
        return fed.tolist() == question.reference and len(question.reference) <= (most or len(question.reference))
