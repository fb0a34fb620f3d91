"""The examples that a forecast is for: the user's own where they are at hand, else examples of the greatest length."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from ftkit.batch import Batch
from ftkit.config.schema import Config
from ftkit.data.example import MASK_LATER, Example
from ftkit.data.hub_layout import could_be_hub_id
from ftkit.data.locate import locate
from ftkit.data.model_limits import read_limits
from ftkit.data.packing import micro_batches
from ftkit.data.pairs import paired
from ftkit.data.prepare import Data, prepare_data, recipe_options
from ftkit.data.sources import Source, training_sources, validation_source
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from ftkit.plan.plan import Plan
from ftkit.plan.workload import Workload, measure_workload, training_order

Step = Mapping[int, Example]

_WANTS_TOKENIZER = re.compile("has no tokenizer|needs a tokenizer")  # rows of token ids do without one
_ASSUMED_STEPS = 1000
_PACKED_STEPS = 16  # of those with the most tokens, to find the largest micro-batch


class Lengths(Protocol):
    @property
    def work(self) -> Workload: ...

    @property
    def source(self) -> str:
        """Where they come from, in words."""

    def heaviest(self, config: Config, plan: Plan, opened: Callable[[Step], Step]) -> tuple[Batch, int]:
        """The largest micro-batch, and how many a rank takes in its step. `opened` is the objective's masking."""


@dataclass(frozen=True)
class Measured:
    work: Workload
    source: str
    data: Data

    def heaviest(self, config: Config, plan: Plan, opened: Callable[[Step], Step]) -> tuple[Batch, int]:
        order, lengths = training_order(config, len(self.data.train)), self.data.train.lengths
        steps = [order.take(position) for position in range(0, order.epoch_size, order.batch_size)[: plan.steps]]
        heavy = sorted(steps, key=lambda step: lengths[step].sum())[-_PACKED_STEPS:]
        heavy.append(max(steps, key=lambda step: lengths[step].max()))
        examples = (opened({index: self.data.train[index] for index in step}) for step in heavy)
        # Dealing gives the first rank the largest micro-batch of each round.
        dealt = (micro_batches(step, plan.packing, 0, plan.layout.data_parallel) for step in examples)
        found = ((batch, len(batches)) for batches in dealt for batch in batches)
        return max(found, key=lambda each: (len(each[0].input_ids), each[1]))


@dataclass(frozen=True)
class Assumed:
    """Every token is supervised, and no two sequences have a prefix in common."""

    work: Workload
    source: str

    def heaviest(self, config: Config, plan: Plan, opened: Callable[[Step], Step]) -> tuple[Batch, int]:
        ids = np.zeros(self.work.longest_sequence, np.int64)
        side = Example(ids, ids if plan.packing.causal else np.full_like(ids, MASK_LATER))
        example = dataclasses.replace(side, rejected=side) if self.work.sides > 1 else side
        share = -(-config.train.global_batch_size // plan.layout.data_parallel)
        fitting = max(1, plan.packing.micro_batch_tokens // self.work.longest) if plan.packing.together else 1
        apart = dataclasses.replace(plan.packing, share_prefixes=False)
        rounds = -(-share // fitting)
        return micro_batches(opened(dict.fromkeys(range(-(-share // rounds)), example)), apart)[0], rounds


def assume(config: Config, length: int, because: str) -> Assumed:
    sides = 2 if recipe_options(config)["pairs"] else 1
    examples = _ASSUMED_STEPS * config.train.global_batch_size
    work = Workload(examples, sides * length, sides * length, sides=sides, longest_side=length)
    return Assumed(work, f"{length:,} tokens for every sequence (dataset.max_seq_len), since {because}")


def find_lengths(config: Config) -> Lengths:
    default, options = read_limits(config, None).default_length, recipe_options(config)
    validation = validation_source(config.dataset, default)
    sources = [*training_sources(config.dataset, default), *([validation] if validation else [])]
    longest = max(source.max_seq_len for source in sources)
    if remote := [source.path for source in sources if _is_remote(source)]:
        return assume(config, longest, f"{remote[0]} is not a local file")
    if all(source.path.startswith("builtin:") for source in sources) and config.dataset.max_seq_len is not None:
        return assume(config, longest, "no data set is named")
    for source in sources:
        locate(source)  # a wrong path is a mistake, with or without a tokenizer
    try:
        tokenizer = load_tokenizer(config)
        data = prepare_data(config, tokenizer, **options)
    except UserError as error:
        if not _WANTS_TOKENIZER.search(str(error)):
            raise
        return assume(config, longest, "the model's tokenizer is not on this machine")
    data = paired(data) if options["pairs"] else data
    work = measure_workload(config, data, tokenizer)
    named = ", ".join(dict.fromkeys(source.path for source in sources))
    return Measured(work, f"{work.mean_length:,.0f} tokens on average and {work.longest:,} at most, in {named}", data)


def _is_remote(source: Source) -> bool:
    on_hub = not os.path.exists(Path(source.path).expanduser()) and could_be_hub_id(source.path)
    return on_hub or source.path.startswith("torchtune:")
