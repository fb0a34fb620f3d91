"""The examples that `ftkit plan` plans for: the user's own if they are at hand, else the longest possible."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ftkit.config.schema import Config
from ftkit.data.batching.packing import Packing, micro_batches
from ftkit.data.example import MASK_LATER, Example
from ftkit.data.kinds import READINGS, read_data
from ftkit.data.model_limits import read_limits
from ftkit.data.pairs import paired
from ftkit.data.prepare import Data
from ftkit.data.sources.hub_layout import is_on_hub
from ftkit.data.sources.locate import locate
from ftkit.data.sources.source import Source, training_sources, validation_source, validation_sources_of_mix
from ftkit.errors import MissingTokenizer
from ftkit.plan.plan import Plan
from ftkit.plan.workload import Workload, measure_workload, training_order
from ftkit.recipe import Recipe

_ASSUMED_STEPS = 1000
_PACKED_STEPS = 16  # of those with the most tokens, to find the largest micro-batch


class Heaviest(NamedTuple):
    """The largest micro-batch that a rank gets."""

    examples: Mapping[int, Example]
    packing: Packing
    tokens: int
    micro_batches: int  # that the rank takes in that step


class Lengths(Protocol):
    """The lengths of a run's examples, measured or assumed."""

    @property
    def work(self) -> Workload: ...

    @property
    def source(self) -> str:
        """Where they come from, in words."""

    def heaviest(self, config: Config, plan: Plan) -> Heaviest:
        """Return the largest micro-batch that a rank gets under this plan."""


@dataclass(frozen=True)
class Measured:
    """The user's own examples."""

    work: Workload
    source: str
    data: Data

    def heaviest(self, config: Config, plan: Plan) -> Heaviest:
        order, lengths = training_order(config, len(self.data.train)), self.data.train.lengths
        steps = [order.take(position) for position in range(0, order.epoch_size, order.batch_size)[: plan.steps]]
        heavy = sorted(steps, key=lambda step: lengths[step].sum())[-_PACKED_STEPS:]
        heavy.append(max(steps, key=lambda step: lengths[step].max()))
        examples = ({index: self.data.train[index] for index in step} for step in heavy)
        # Dealing gives the first rank the largest micro-batch of each round.
        dealt = (micro_batches(step, plan.packing, 0, plan.layout.data_parallel) for step in examples)
        found = ((batch, len(batches)) for batches in dealt for batch in batches)
        batch, count = max(found, key=lambda each: (len(each[0].input_ids), each[1]))
        own = {index: self.data.train[index] for index in batch.examples}
        return Heaviest(own, plan.packing, len(batch.input_ids), count)


@dataclass(frozen=True)
class Assumed:
    """Every token is supervised, and no two sequences have a prefix in common."""

    work: Workload
    source: str

    def heaviest(self, config: Config, plan: Plan) -> Heaviest:
        ids = np.zeros(self.work.longest_sequence, np.int64)
        side = Example(ids, ids if plan.packing.causal else np.full_like(ids, MASK_LATER))
        example = dataclasses.replace(side, rejected=side) if self.work.sides > 1 else side
        share = -(-self.work.step_examples(config.train.global_batch_size) // plan.layout.data_parallel)
        fitting = max(1, plan.packing.micro_batch_tokens // self.work.longest) if plan.packing.together else 1
        apart = dataclasses.replace(plan.packing, share_prefixes=False)
        rounds = -(-share // fitting)
        # Sampled answers of other lengths may be dealt in fewer rounds, and so fill a micro-batch.
        count = min(share, fitting) if self.work.generates_examples else -(-share // rounds)
        examples = dict.fromkeys(range(count), example)
        return Heaviest(examples, apart, len(micro_batches(examples, apart)[0].input_ids), rounds)


def assume(recipe: Recipe, config: Config, length: int, because: str) -> Assumed:
    """Take every sequence to have `length` tokens."""
    sides = 2 if READINGS[recipe.data].pairs else 1
    examples = _ASSUMED_STEPS * config.train.global_batch_size
    work = Workload(examples, sides * length, sides * length, sides=sides, longest_side=length)
    return Assumed(work, f"{length:,} tokens for every sequence (dataset.max_seq_len), since {because}")


def find_lengths(recipe: Recipe, config: Config, tokenizer: Any) -> Lengths:
    """Measure the data if it and its tokenizer are on this machine, and assume the longest examples if not."""
    default = read_limits(config, None).default_length
    validation = validation_source(config.dataset, default)
    sources = training_sources(config.dataset, default)
    sources += [*validation_sources_of_mix(config.dataset, sources).values(), *filter(None, [validation])]
    longest = max(source.max_seq_len for source in sources)
    if remote := [source.path for source in sources if _is_remote(source)]:
        return assume(recipe, config, longest, f"{remote[0]} is not a local file")
    if all(source.path.startswith("builtin:") for source in sources) and config.dataset.max_seq_len is not None:
        return assume(recipe, config, longest, "no data set is named")
    for source in sources:
        locate(source)  # a wrong path is a mistake, with or without a tokenizer
    try:
        data = read_data(recipe, config, tokenizer)
    except MissingTokenizer:  # rows of token ids do without one
        return assume(recipe, config, longest, "the model's tokenizer is not on this machine")
    data = paired(data) if READINGS[recipe.data].pairs else data
    work = measure_workload(config, data, tokenizer)
    named = ", ".join(dict.fromkeys(source.path for source in sources))
    return Measured(work, f"{work.mean_length:,.0f} tokens on average and {work.longest:,} at most, in {named}", data)


def _is_remote(source: Source) -> bool:
    return is_on_hub(source) or source.builder is not None
