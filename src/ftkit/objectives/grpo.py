"""GRPO: sample several answers to each prompt, and make those with a reward above their group's mean likelier."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ftkit.batch import Batch
from ftkit.data.example import Example
from ftkit.data.prepare import Data
from ftkit.errors import UserError
from ftkit.generation.stopping import stop_of
from ftkit.models.network import Network, Outputs
from ftkit.objectives.context import RunContext, Setup
from ftkit.objectives.objective import Objective
from ftkit.objectives.rollouts import (
    AnswerSampler,
    Rewarder,
    Rollout,
    answered,
    load_rewards,
    question_of,
    rollout_figures,
    with_advantages,
    with_generation,
    with_reward_models,
)
from ftkit.objectives.sft import NextTokenLoss
from ftkit.plan.workload import Workload
from ftkit.scorers.scorer import Answer

_CHECKED_PROMPTS = 1000  # spread over the data, for what the rewards need of it


class PolicyGradientLoss(Objective):
    """The clipped policy-gradient loss of GRPO, as a mean over all the completion tokens of a step."""

    config_sections = ("grpo",)
    metrics = ("reward",)
    traced_as = NextTokenLoss
    model_dropout = False  # the answers are sampled without it

    @classmethod
    def check(cls, setup: Setup) -> None:
        config = setup.config.grpo
        if setup.description.bidirectional:
            raise UserError(f"GRPO samples answers, and model.path={setup.config.model.path} generates none.")
        for name in ("clip", "clip_high", "ratio") if config.updates == 1 else ():
            if getattr(config, name) != getattr(type(config), name):
                raise UserError(f"grpo.{name} acts from a step's second update on. Set grpo.updates=2 or more.")
        load_rewards(config)

    @classmethod
    def check_data(cls, setup: Setup, data: Data) -> None:
        if data.train[0].row is None or not data.train[0].row.is_prompt:
            raise UserError(f'{cls.__name__} needs prompts. Give its recipe data="prompts".')
        stop, some = (
            stop_of(setup.config, setup.tokenizer),
            range(0, len(data.train), 1 + len(data.train) // _CHECKED_PROMPTS),
        )
        for scorer in load_rewards(setup.config.grpo):
            scorer.check([question_of(data.train[index], index, stop) for index in some])

    @classmethod
    def workload(cls, setup: Setup, work: Workload) -> Workload:
        """Plan for each prompt's whole group, whose answers are taken to be half as long as they may be."""
        config, prompt = setup.config.grpo, work.mean_length
        answers = setup.config.train.global_batch_size * config.samples
        work = with_reward_models(config, with_generation(setup, work, answers, config.max_new_tokens), answers)
        length = min(prompt + config.max_new_tokens / 2, work.longest)
        distinct = prompt * (1 - work.shared) + config.samples * (length - prompt)
        shared = 1 - distinct / (config.samples * length)
        return dataclasses.replace(work, mean_length=length, shared=shared, samples=config.samples)

    def __init__(self, context: RunContext) -> None:
        self.config, self._progress = context.config.grpo, context.progress
        self.updates_each_step = self.config.updates
        self._sampler, self._rewarder = (
            AnswerSampler(context, self.config.max_new_tokens),
            Rewarder(context, self.config),
        )
        self._network, self._trainable = context.network, context.network.trainable
        self._reference = self._trainable.copy_values() if self.config.beta else None  # the adapter at step 0
        # Of the open step.
        self._rollouts: list[Rollout] = []
        self._figures: dict[str, float] = {}
        self._tokens = self._trained_tokens = 0
        self._is_first_update = True
        # By a micro-batch's examples: the log-probabilities before the step's first update, and the reference's.
        self._old: dict[tuple[int, ...], Tensor] = {}
        self._of_reference: dict[tuple[int, ...], Tensor] = {}

    def open_step(self, examples: Mapping[int, Example], epoch: int | None) -> Mapping[int, Example]:
        """Sample and reward each prompt's group, and return the answers that have a gradient."""
        config, prompts = self.config, dict(sorted(examples.items()))
        groups, logged = self._roll_out(prompts, config.samples, config.temperature)
        groups = [with_advantages(group, config.scale_advantages) for group in groups]
        self._rollouts, self._is_first_update = [each for group in groups for each in group], True
        self._old, self._of_reference = {}, {}
        counted = [
            place for place, each in enumerate(self._rollouts) if each.completion.finished or not config.mask_cut_off
        ]
        self._tokens = sum(len(self._rollouts[place].completion.tokens) for place in counted)
        self._figures = rollout_figures(groups) | logged
        self._figures["completion_tokens"] = sum(len(each.completion.tokens) for each in self._rollouts)
        # The speed counts every answer that was sampled, with its prompt, and not only those that are trained on.
        prompt_tokens = config.samples * sum(len(prompt.input_ids) for prompt in prompts.values())
        self._figures["tokens"] = prompt_tokens + self._figures["completion_tokens"]

        # Without the KL term, an advantage of 0 gives no gradient. Its tokens still count in the divisor.
        kept = [place for place in counted if config.beta or self._rollouts[place].advantage]
        lengths = {place: len(self._rollouts[place].completion.tokens) for place in kept}
        # The optimizer still steps, on a gradient of zeros, which one token with no advantage gives it.
        lengths = lengths or {counted[0] if counted else 0: 1}
        self._trained_tokens = sum(lengths.values())
        trained = ((place, self._rollouts[place], length) for place, length in lengths.items())
        return {
            place: answered(prompts[own.answer.question.index], own.completion.tokens[:length])
            for place, own, length in trained
        }

    def _roll_out(
        self, prompts: Mapping[int, Example], count: int, temperature: float
    ) -> tuple[list[list[Rollout]], dict[str, float]]:
        """Return a group of `count` rewarded answers for each prompt, and the figures that the rewards logged."""
        completions = self._sampler.sample(prompts, count, temperature)
        questions = (
            each
            for index, prompt in prompts.items()
            for each in [question_of(prompt, index, self._sampler.stop)] * count
        )
        answers = [Answer(question, each.tokens) for question, each in zip(questions, completions, strict=True)]
        rollouts, logged = self._rewarder(answers, completions)
        return [rollouts[first : first + count] for first in range(0, len(rollouts), count)], logged

    def count(self, examples: Sequence[Example]) -> int:
        return self._tokens

    def prepare(self, batch: Batch, network: Network) -> Batch:
        """Add each label's `advantage`, its log-probability when it was `sampled`, and the `sequence` that it is in."""
        own = list(zip((self._rollouts[place] for place in batch.examples), batch.label_counts, strict=True))
        counts = torch.tensor(batch.label_counts, dtype=torch.long)
        sampled = itertools.chain.from_iterable(each.completion.log_probs[:count] for each, count in own)
        if self._reference is not None and self._is_first_update:
            self._of_reference[batch.examples] = self._reference_log_probs(batch, network)
        return batch.with_extras(
            advantage=torch.tensor([each.advantage for each, _ in own]).repeat_interleave(counts),
            sampled=torch.tensor(list(sampled)),
            sequence=torch.arange(len(own)).repeat_interleave(counts),
            lengths=counts.float(),
        )

    @torch.no_grad()
    def _reference_log_probs(self, batch: Batch, network: Network) -> Tensor:
        """Return the labels' log-probabilities [labels] with the adapter of step 0."""
        assert self._reference is not None
        try:
            with self._trainable.using(self._reference):
                return network.eval()(batch, lambda outputs, _: self._log_probs(outputs))
        finally:
            network.train()

    def _log_probs(self, outputs: Outputs) -> Tensor:
        """Return the labels' log-probabilities [labels] in the distribution that they were sampled from."""
        network, temperature = self._network, self.config.temperature
        if network.fast is not None:
            head: Any = network.model.get_submodule(network.fast.head)
            with head.at_temperature(temperature):
                return outputs.label_log_probs()
        assert outputs.labelled is not None
        logits, labels, _ = outputs.labelled()
        return -cross_entropy(logits.float() / temperature, labels, reduction="none")

    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """Return the sum of each token's clipped loss and KL term, and the sums that are logged."""
        config, log_probs = self.config, self._log_probs(outputs)
        advantage, sampled, sequence, lengths = (
            batch.extra(name, log_probs.device) for name in ("advantage", "sampled", "sequence", "lengths")
        )
        # The trainer's own first pass is the old policy, so the first update's ratio is exactly 1.
        old = self._old.setdefault(batch.examples, log_probs.detach())
        log_ratio = log_probs - old
        ratio = token_ratio = log_ratio.exp()
        if config.ratio == "sequence":
            ratio = (torch.zeros_like(lengths).index_add(0, sequence, log_ratio) / lengths).exp()[sequence]
        clipped = ratio.clamp(1 - config.clip, 1 + (config.clip_high or config.clip))
        losses = -torch.minimum(ratio * advantage, clipped * advantage)
        # A mean over the tokens that are trained, where every sum is divided by all that were sampled.
        sums = {"sampler_gap": (old - sampled).abs().sum() * self._tokens / max(1, self._trained_tokens)}
        if config.updates > 1:
            sums["clipped"] = (clipped * advantage < ratio * advantage).sum()
        if self._reference is not None:
            gap = self._of_reference[batch.examples] - log_probs
            # With each token's own ratio, its gradient is that of the KL divergence.
            divergence = (gap.exp() - gap - 1) * token_ratio
            losses, sums["kl"] = losses + config.beta * divergence, divergence.sum()
        # If every answer is masked, the one token that stands in for them adds nothing.
        return {name: each * bool(self._tokens) for name, each in {"loss": losses.sum(), **sums}.items()}

    def close_step(self, means: Mapping[str, float]) -> None:
        self._is_first_update = False

    def step_figures(self) -> Mapping[str, float]:
        return self._figures

    def step_records(self) -> Mapping[str, Sequence[Mapping[str, Any]]]:
        """Return the step's best and worst answer, and with `grpo.log_rollouts` all of them."""
        step, rewarded = self._progress.step, [each for each in self._rollouts if each.reward is not None]
        ends = {
            kind: pick(rewarded, key=lambda each: each.reward or 0.0)
            for kind, pick in (("best", max), ("worst", min))
            if rewarded
        }
        answers = [
            {"step": step, "kind": kind, **each.answer.record(), "scores": {"reward": each.reward}}
            for kind, each in ends.items()
        ]
        rollouts = [each.record(step) for each in self._rollouts] if self.config.log_rollouts else []
        return {"answers": answers, "rollouts": rollouts}

    def validate(self, examples: Mapping[int, Example]) -> Mapping[str, float]:
        """Reward one greedy answer to each prompt.

        The `loss` is the mean reward's negative, so that lower is better.
        """
        figures = rollout_figures(self._roll_out(examples, count=1, temperature=0.0)[0])
        if "reward" not in figures:
            raise UserError("No reward applies to any answer to the validation prompts: every one gave None.")
        return {"loss": -figures["reward"], **figures}

    def state_dict(self) -> Mapping[str, Tensor]:
        return {} if self._reference is None else self._reference.named
