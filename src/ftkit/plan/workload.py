"""What planning needs to know about the data."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from typing import Any

from ftkit.config.adapter_defaults import find_adapter, read_peft_config, trained_tokens
from ftkit.config.manifest import Progress
from ftkit.config.schema import Config
from ftkit.data.batching.dealing import Prefixes
from ftkit.data.batching.order import Order
from ftkit.data.prepare import Data
from ftkit.runtime.world import World

_SAMPLED_STEPS = 4


@dataclass(frozen=True)
class ChatTokens:
    """The tokenizer's added tokens, such as `<|im_end|>`, and what the training chats do with them."""

    names: Mapping[int, str] = field(default_factory=dict, hash=False)  # of all of them, by id
    occurring: tuple[int, ...] = ()
    written: tuple[int, ...] = ()  # those that the model is trained to write


@dataclass(frozen=True)
class GenerationWork:
    """What a run generates, at most."""

    sequences: int  # at a time, over all ranks
    longest: int  # tokens of a prompt and its answer
    passes_each_step: int = 0  # forward passes, if it generates in every training step

    def joined(self, other: "GenerationWork | None") -> "GenerationWork":
        """Return work that covers both. They never run at the same time."""
        return self if other is None else GenerationWork(*map(max, astuple(self), astuple(other)))


@dataclass(frozen=True)
class Workload:
    """The data's sizes in tokens, and what the objective adds to them."""

    examples: int
    mean_length: float
    longest: int
    shared: float = 0.0  # the share of a step's tokens that common prefixes would save
    added_tokens: tuple[int, ...] = ()  # the ids whose embeddings are trained
    done: Progress = field(default_factory=Progress)  # before the checkpoint that the run resumes
    sides: int = 1  # sequences in an example; `mean_length` and `longest` count them all
    samples: int = 1  # examples that a step makes of each of its rows
    longest_side: int | None = None
    image_share: float = 0.0  # of an example's tokens, at most
    longest_origin: str = "an example"  # its file and line
    chat_tokens: ChatTokens = ChatTokens()
    generation: GenerationWork | None = None
    # What a second model, such as a teacher, asks of the run.
    held_bytes: int = 0
    upcast_bytes: int = 0  # held on top of those, where the device has no bfloat16 instructions
    apart_because: str | None = None
    fixed_sizes: bool = False

    @property
    def generates_examples(self) -> bool:
        """Whether each step trains on answers that it generates."""
        return self.generation is not None and self.generation.passes_each_step > 0

    def held_on(self, world: World) -> int:
        """Return the bytes that a rank holds beside the trained model."""
        return self.held_bytes + self.upcast_bytes * (not world.fast_bfloat16)

    def step_examples(self, batch_size: int) -> int:
        """Return how many examples a step of `batch_size` rows trains on."""
        return min(batch_size, self.examples) * self.samples

    @property
    def longest_sequence(self) -> int:
        return self.longest_side or self.longest


def training_order(config: Config, examples: int) -> Order:
    """Return the order in which a run takes so many examples."""
    train, shuffle = config.train, config.dataset.shuffle
    return Order(examples, train.global_batch_size, shuffle, config.seed, train.drop_last, train.max_steps_per_epoch)


def measure_workload(config: Config, data: Data, tokenizer: Any) -> Workload:
    """Measure the prepared data. The share of common prefixes is sampled from the first few steps."""
    order = training_order(config, len(data.train))
    tokens = distinct = 0
    for position in range(0, order.epoch_size, order.batch_size)[:_SAMPLED_STEPS]:
        prefixes = Prefixes([side.keys for index in order.take(position) for side in data.train[index].sides])
        tokens += sum(prefixes.lengths)
        distinct += sum(prefixes.lengths) - sum(prefixes.shared)
    sides = len(data.train[0].sides)
    sets = (data.train, data.validation, data.train_rejected, data.validation_rejected)
    longest = max((each for each in (data.train, data.validation) if each), key=lambda each: each.lengths.max())
    samples = config.samples.count or 0
    return Workload(
        generation=GenerationWork(samples, int(longest.lengths.max()) + config.samples.max_new_tokens)
        if samples
        else None,
        examples=order.size,
        mean_length=float(data.train.lengths.mean()),
        longest=int(longest.lengths.max()),
        longest_origin=longest.origin(int(longest.lengths.argmax())),
        chat_tokens=_chat_tokens(data, tokenizer),
        shared=1 - distinct / tokens,
        added_tokens=added_token_ids(config, tokenizer),
        sides=sides,
        image_share=max(store.image_share for _, store in data.summary.sets),
        longest_side=max(int(each.column("length").max()) for each in sets if each) if sides > 1 else None,
    )


def _chat_tokens(data: Data, tokenizer: Any) -> ChatTokens:
    """Collect the added tokens that the training sets' chats contain, and those that they train."""
    if tokenizer is None:
        return ChatTokens()
    manifests = [store.manifest for _, store in data.summary.sets[: len(data.train.picks)]]
    return ChatTokens(
        {token: added.content for token, added in tokenizer.added_tokens_decoder.items()},
        tuple(sorted({token for manifest in manifests for token in manifest.chat_tokens})),
        tuple(sorted({token for manifest in manifests for token in manifest.written_chat_tokens})),
    )


def added_token_ids(config: Config, tokenizer: Any) -> tuple[int, ...]:
    """Return the ids of `dataset.added_tokens`, and of those whose rows the adapter of `lora.init_from` holds."""
    added = list(config.dataset.added_tokens)
    ids = set(tokenizer.convert_tokens_to_ids(added)) if added else set()
    if config.lora.init_from:
        ids |= stored_token_ids(config.lora.init_from)
    return tuple(sorted(ids))


def with_missing_rows(config: Config, tokens: tuple[int, ...], table_size: int) -> tuple[int, ...]:
    """Return `tokens` with every id between the end of the model's table and the last of them, for a new run.

    A tokenizer may have more tokens than the table has rows. Resizing the table for an added token gives those a row
    too, which takes part in the softmax, so training must have it as well. If the adapter in `lora.init_from` already
    has trained rows, `tokens` is returned as it is, since the run must train the same rows.
    """
    if not tokens or (config.lora.init_from and stored_token_ids(config.lora.init_from)):
        return tokens
    return tuple(sorted({*tokens, *range(table_size, max(tokens))}))


def stored_token_ids(adapter: str) -> set[int]:
    """Return the tokens for which an adapter or a checkpoint holds trained rows."""
    return set(trained_tokens(read_peft_config(find_adapter(adapter))))
