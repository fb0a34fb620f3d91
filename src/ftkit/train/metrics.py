"""`eval.metrics`: generating answers to the validation data, and scoring them."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from ftkit.config.schema import Config
from ftkit.data.model_limits import read_limits
from ftkit.data.prepare import Data
from ftkit.errors import UserError, nearest
from ftkit.generation.engine import Engine
from ftkit.generation.stopping import stop_of
from ftkit.objectives.context import Setup
from ftkit.plan.workload import GenerationWork, Workload
from ftkit.runtime import log
from ftkit.runtime.world import World
from ftkit.scorers.questions import questions_in
from ftkit.scorers.scorer import Answer, Score, load_scorers, on_first_rank

_SHOWN = 16  # answers of each validation that are kept for the report


def check_eval_keys(config: Config, objective: Any, names: Sequence[str]) -> None:
    """Refuse `eval` keys that could have no effect. `names` are those of the scorers in `eval.metrics`."""
    keys, known = config.eval, ["loss", *objective.metrics, *names]
    if keys.select not in known:
        raise UserError(
            f"eval.select={keys.select} is not measured. {nearest(keys.select, known)} A scorer goes in eval.metrics "
            "too."
        )
    if keys.patience is not None and keys.every_steps is None:
        raise UserError("eval.patience counts validations, and this run has one, at its end. Set eval.every_steps.")
    if keys.max_new_tokens is not None and not keys.metrics:
        raise UserError("eval.max_new_tokens applies to eval.metrics, which is empty.")
    if twice := sorted({*objective.metrics} & {*names}):
        raise UserError(f"eval.metrics has a scorer named {twice[0]}, and the recipe logs that name itself. Rename it.")


class Metrics:
    """The scorers of `eval.metrics`, and the questions of the validation data. It reads no weight when it is built."""

    def __init__(self, setup: Setup, data: Data, objective: Any) -> None:
        config, self._sets = setup.config, data.validation_sets
        self._scorers = load_scorers(config.eval.metrics, "eval.metrics")
        check_eval_keys(config, objective, [each.name for each in self._scorers])
        self._questions, self._requests = [], []
        if (self._scorers or config.keeps_best) and not data.validation:
            subject = (
                "eval.metrics"
                if self._scorers
                else "checkpoint.keep_best"
                if config.checkpoint.keep_best
                else "Choosing the best step"
            )
            raise UserError(f"{subject} needs validation data. Set dataset.val_path, val_split or val_fraction.")
        if not self._scorers or not data.validation:
            return
        stop = None if setup.tokenizer is None else stop_of(config, setup.tokenizer)
        self._questions = [] if setup.description.bidirectional else questions_in(data.validation, stop)
        if not self._questions or any(source.train_on == "all" for source, _ in data.summary.sets):
            raise UserError(
                "eval.metrics scores generated answers, so it needs a model that generates, and validation rows with "
                "a prompt and an answer that is trained apart from it, as with dataset.train_on=assistant."
            )
        for scorer in self._scorers:
            scorer.check(self._questions)
        limits, is_open = read_limits(config, setup.tokenizer), config.eval.metrics != ("exact_match",)
        positions = limits.positions if limits.learned_positions else None
        self._requests = [
            each.request(config.eval.max_new_tokens, positions, is_open=is_open) for each in self._questions
        ]

    def workload(self, work: Workload) -> Workload:
        """Return `work` with room for the answers' KV cache."""
        if not self._requests:
            return work
        own = GenerationWork(
            len(self._requests), max(len(each.prompt) + each.max_new_tokens for each in self._requests)
        )
        return dataclasses.replace(work, generation=own.joined(work.generation))

    def measure(self, engine: Engine, world: World, step: int) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """Return each scorer's mean as `eval_NAME`, and some answers as lines of `answers.jsonl`.

        Every rank calls it.
        """
        if not self._requests:
            return {}, []
        completions = engine.generate(self._requests)
        answers = [Answer(question, each.tokens) for question, each in zip(self._questions, completions, strict=True)]
        scores = on_first_rank(world, lambda: {scorer.name: scorer(answers) for scorer in self._scorers})
        means = {
            name: mean for scorer, own in scores.items() for name, mean in self._means(f"eval_{scorer}", own).items()
        }
        cut_off = sum(
            asked.has_end and not each.finished for asked, each in zip(self._questions, completions, strict=True)
        )
        if cut_off:
            log.info(f"step {step}  {cut_off:,} of {len(answers):,} answers were cut off. See eval.max_new_tokens.")
        shown = range(0, len(answers), -(-len(answers) // _SHOWN))
        lines = [
            {
                "step": step,
                "kind": "validation",
                **answers[place].record(),
                "scores": {name: own[place] for name, own in scores.items()},
            }
            for place in shown
        ]
        return means, lines

    def _means(self, name: str, scores: Sequence[Score]) -> dict[str, float]:
        """Return the mean where the scorer applies. A mix's sets each get theirs, and weigh as in the training."""
        applying = [
            (each.index, score) for each, score in zip(self._questions, scores, strict=True) if score is not None
        ]
        if not applying:
            return {}
        if not self._sets:
            return {name: statistics.fmean(score for _, score in applying)}
        by_set = ((own, [score for index, score in applying if index in own.indices]) for own in self._sets)
        means = [(own, statistics.fmean(found)) for own, found in by_set if found]
        total = statistics.fmean([mean for _, mean in means], [own.weight for own, _ in means])
        return {name: total} | {f"{name}/{own.label}": mean for own, mean in means}
