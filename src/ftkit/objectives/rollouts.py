"""Rollouts: sampling the model's own answers to a step's prompts, rewarding them, and their advantages."""

import functools
import os
import statistics
import types
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ftkit.config.grpo import GrpoConfig
from ftkit.config.positions import position_limit
from ftkit.data.example import IGNORED, Example
from ftkit.data.model_limits import read_limits
from ftkit.data.user_function import files_run_once
from ftkit.errors import UserError
from ftkit.generation.requests import Completion, Request, SamplingOptions
from ftkit.generation.stopping import Stop, stop_of
from ftkit.objectives.context import RunContext, Setup
from ftkit.plan.workload import GenerationWork, Workload
from ftkit.scorers.builtin import BUILT_IN
from ftkit.scorers.questions import Question
from ftkit.scorers.reward_model import RewardModel, RewardModelScorer
from ftkit.scorers.scorer import Answer, Score, Scorer, check_names, load_scorer, on_first_rank

_EPSILON = 1e-4  # added to a group's standard deviation, as in TRL


def with_generation(setup: Setup, work: Workload, sequences: int, max_new_tokens: int) -> Workload:
    """Return `work` for a run that samples `sequences` answers in each step, and trains on them."""
    config = setup.description.config.get_text_config()  # `ftkit plan` may have no files to read the limit from
    limit = setup.config.dataset.max_seq_len or position_limit(config.to_dict()) or 2**31
    longest = max(work.longest, min(work.longest + max_new_tokens, limit))
    own = GenerationWork(sequences, longest, passes_each_step=max_new_tokens)
    return replace(work, longest=longest, generation=own.joined(work.generation))


def answered(prompt: Example, tokens: Sequence[int]) -> Example:
    """Return a prompt followed by an answer, of which only the answer is labelled."""
    labels = np.concatenate([np.full(len(prompt.input_ids), IGNORED), tokens])
    return replace(prompt, input_ids=np.concatenate([prompt.input_ids, tokens]), labels=labels)


class AnswerSampler:
    """Generates with the adapter as it is now. Every rank must make each call, and gets all the answers."""

    def __init__(self, context: RunContext, max_new_tokens: int) -> None:
        self._context, self._max_new_tokens = context, max_new_tokens

    @functools.cached_property
    def stop(self) -> Stop:
        return stop_of(self._context.config, self._context.tokenizer)

    @functools.cached_property
    def _limit(self) -> int:
        config = self._context.config
        return config.dataset.max_seq_len or read_limits(config, self._context.tokenizer).longest

    def sample(self, prompts: Mapping[int, Example], count: int, temperature: float) -> list[Completion]:
        """Return `count` answers to each prompt, prompt by prompt. They depend on the seed, the step and the row."""
        requests = []
        for index, prompt in prompts.items():
            ids = prompt.input_ids.tolist()
            limit = max(1, min(self._max_new_tokens, self._limit - len(ids)))
            requests += [Request(ids, limit, self.stop.reached, prompt.images, index, each) for each in range(count)]
        config, step = self._context.config, self._context.progress.step
        options = SamplingOptions(temperature, seed=config.seed, step=step, statistics=temperature > 0)
        return self._context.generate(requests, options)


@dataclass(frozen=True)
class Rollout:
    """One sampled answer."""

    answer: Answer
    completion: Completion
    scores: dict[str, Score]  # by each reward's name
    reward: float | None  # their weighted sum, or None if none applies
    advantage: float = 0.0

    def record(self, step: int) -> dict[str, Any]:
        """Return its line of `rollouts.jsonl`."""
        asked = self.answer.question
        ids = {"prompt_ids": asked.prompt, "completion_ids": self.completion.tokens}
        rewards = {"reward": self.reward, "scores": self.scores, "advantage": self.advantage}
        return {
            "step": step,
            "row": asked.index,
            **ids,
            **rewards,
            "finished": self.completion.finished,
        }


def load_rewards(config: GrpoConfig) -> list[Scorer]:
    """Load `grpo.rewards`: scorers, and reward models, whose weights are not read yet.

    A run loads them once, since a file may be slow to run and a scorer learns the data's columns. The next run has
    another `config` object, and so sees the files as they are then.
    """
    return _load_rewards(config, id(config))


@functools.lru_cache(maxsize=1)
def _load_rewards(config: GrpoConfig, _identity: int) -> list[Scorer]:
    if not config.rewards:
        raise UserError("GRPO needs a reward. Set grpo.rewards=[final_number], or [FILE.py:function] for your own.")
    if config.reward_weights and len(config.reward_weights) != len(config.rewards):
        raise UserError(f"grpo.reward_weights needs {len(config.rewards)} numbers, one for each of grpo.rewards.")
    scorers: list[Scorer] = []
    with files_run_once():
        for name in config.rewards:
            if name not in BUILT_IN and (os.path.isdir(os.path.expanduser(name)) or ("/" in name and ":" not in name)):
                number = 1 + sum(isinstance(each, RewardModelScorer) for each in scorers)
                scorers.append(RewardModelScorer("reward_model" + f"_{number}" * (number > 1), RewardModel(name)))
            else:
                scorers.append(load_scorer(name, "grpo.rewards"))
    check_names([each.name for each in scorers], "grpo.rewards")
    return scorers


def with_reward_models(config: GrpoConfig, work: Workload, answers: int) -> Workload:
    """Return `work` with the memory of the reward models, which rank 0 holds and which score `answers` at a time."""
    models = [each.model for each in load_rewards(config) if isinstance(each, RewardModelScorer)]
    usual, upcast = (sum(each.memory(answers, work.longest, fast) for each in models) for fast in (True, False))
    return replace(work, held_bytes=work.held_bytes + usual, upcast_bytes=work.upcast_bytes + upcast - usual)


def question_of(prompt: Example, index: int, stop: Stop) -> Question:
    """Return a prompt in the form that a scorer takes."""
    assert prompt.row is not None
    reader = None if stop.tokenizer is None else stop
    return Question(index, prompt.input_ids.tolist(), None, reader, prompt.images, prompt.row.origin, prompt.row)


class Rewarder:
    """Scores answers on rank 0, and gives every rank the same rollouts, or the same error."""

    def __init__(self, context: RunContext, config: GrpoConfig) -> None:
        self._context, device = context, context.world.device
        self._scorers = [
            each.on(device) if isinstance(each, RewardModelScorer) else each for each in load_rewards(config)
        ]
        self._weights = config.reward_weights or [1.0] * len(self._scorers)

    def __call__(
        self, answers: Sequence[Answer], completions: Sequence[Completion]
    ) -> tuple[list[Rollout], dict[str, float]]:
        """Return the rollouts, and the means of what the reward functions gave to TRL's `log_metric`."""
        by_name, logged = on_first_rank(self._context.world, lambda: self._score(answers))
        rollouts = []
        for place, (answer, completion) in enumerate(zip(answers, completions, strict=True)):
            scores = {name: own[place] for name, own in by_name.items()}
            terms = [
                weight * score
                for weight, score in zip(self._weights, scores.values(), strict=True)
                if score is not None
            ]
            rollouts.append(Rollout(answer, completion, scores, sum(terms) if terms else None))
        return rollouts, logged

    def _score(self, answers: Sequence[Answer]) -> tuple[dict[str, list[Score]], dict[str, float]]:
        """Call each reward, with the keywords that TRL's trainer adds."""
        logged: dict[str, list[float]] = defaultdict(list)
        state = types.SimpleNamespace(
            global_step=self._context.progress.step, max_steps=self._context.network.plan.steps
        )
        extras = {"trainer_state": state, "log_metric": lambda name, value: logged[str(name)].append(float(value))}
        scores = {scorer.name: scorer(answers, extras) for scorer in self._scorers}
        return scores, {f"logged/{name}": statistics.fmean(values) for name, values in logged.items()}


def with_advantages(group: Sequence[Rollout], scaled: bool) -> list[Rollout]:
    """Give each answer to one prompt its reward less the group's mean. An answer without a reward gets 0."""
    rewards = [each.reward for each in group if each.reward is not None]
    if len(set(rewards)) < 2:
        return list(group)
    mean, divisor = statistics.fmean(rewards), statistics.stdev(rewards) + _EPSILON if scaled else 1.0
    return [each if each.reward is None else replace(each, advantage=(each.reward - mean) / divisor) for each in group]


def rollout_figures(groups: Sequence[Sequence[Rollout]]) -> dict[str, float]:
    """Return the means that are logged of some groups of rollouts. Those of no value at all are left out."""
    rollouts = [each for group in groups for each in group]
    rewards = [[each.reward for each in group if each.reward is not None] for group in groups]
    values: dict[str, Sequence[float]] = {
        "reward": [reward for own in rewards for reward in own],
        "reward_std": [statistics.stdev(own) for own in rewards if len(own) > 1],
        **{
            f"reward/{name}": [score for each in rollouts if (score := each.scores[name]) is not None]
            for name in rollouts[0].scores
        },
        "equal_groups": [len(set(own)) < 2 for own in rewards if len(groups[0]) > 1],
        "completion_length": [len(each.completion.tokens) for each in rollouts],
        "cut_off": [not each.completion.finished for each in rollouts],
        "entropy": [value for each in rollouts for value in each.completion.entropies],
    }
    return {name: statistics.fmean(own) for name, own in values.items() if own}
