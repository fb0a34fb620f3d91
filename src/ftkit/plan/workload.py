"""What planning needs to know about the data."""

from dataclasses import dataclass, field
from typing import Any

from ftkit.config.manifest import Progress
from ftkit.config.schema import Config
from ftkit.data.dealing import Prefixes
from ftkit.data.order import Order
from ftkit.data.prepare import Data

_SAMPLED_STEPS = 4


@dataclass(frozen=True)
class Workload:
    examples: int
    mean_length: float
    longest: int
    shared: float = 0.0  # the share of a step's tokens that common prefixes would save
    added_tokens: tuple[int, ...] = ()
    done: Progress = field(default_factory=Progress)  # before the checkpoint that the run resumes
    sides: int = 1  # sequences in an example; `mean_length` and `longest` count them all
    longest_side: int | None = None
    image_share: float = 0.0  # of an example's tokens, at most
    # What a second model, such as a teacher, asks of the run.
    held_bytes: int = 0
    apart_because: str | None = None
    fixed_sizes: bool = False

    @property
    def longest_sequence(self) -> int:
        return self.longest_side or self.longest


def training_order(config: Config, examples: int) -> Order:
    train, shuffle = config.train, config.dataset.shuffle
    return Order(examples, train.global_batch_size, shuffle, config.seed, train.drop_last, train.max_steps_per_epoch)


def measure_workload(config: Config, data: Data, tokenizer: Any) -> Workload:
    order = training_order(config, len(data.train))
    tokens = distinct = 0
    for position in range(0, order.epoch_size, order.batch_size)[:_SAMPLED_STEPS]:
        prefixes = Prefixes([side.keys for index in order.take(position) for side in data.train[index].sides])
        tokens += sum(prefixes.lengths)
        distinct += sum(prefixes.lengths) - sum(prefixes.shared)
    sides = len(data.train[0].sides)
    sets = (data.train, data.validation, data.train_rejected, data.validation_rejected)
    return Workload(
        examples=order.size,
        mean_length=float(data.train.lengths.mean()),
        longest=max(int(each.lengths.max()) for each in (data.train, data.validation) if each),
        shared=1 - distinct / tokens,
        added_tokens=added_token_ids(config, tokenizer),
        sides=sides,
        image_share=max(store.image_share for _, store in data.summary.sets),
        longest_side=max(int(each.column("length").max()) for each in sets if each) if sides > 1 else None,
    )


def added_token_ids(config: Config, tokenizer: Any) -> tuple[int, ...]:
    added = list(config.dataset.added_tokens)
    return tuple(sorted(set(tokenizer.convert_tokens_to_ids(added)))) if added else ()
