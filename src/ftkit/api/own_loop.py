"""`ftkit.lora_model`: a parallel LoRA model for a loop of the user's own, which steps it and saves its adapter."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import xxhash

from ftkit.adapters.peft_format import to_peft
from ftkit.api.answers import check_sampling
from ftkit.api.overrides import Override, compose_overrides
from ftkit.api.shared_world import shared_world
from ftkit.checkpoint.adapter_files import companion_files, write_adapter
from ftkit.checkpoint.start_adapter import fitted_to_adapter
from ftkit.config.compose import Paths
from ftkit.config.layers import COMMAND_LINE, Composed
from ftkit.config.recipes import recipe_named
from ftkit.data.example import IGNORED, Example
from ftkit.data.given_rows import RowEncoder, iterate_rows
from ftkit.data.model_limits import read_limits
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from ftkit.generation.engine import Engine
from ftkit.generation.prompts import Prompt, Prompter
from ftkit.generation.requests import SamplingOptions
from ftkit.generation.stopping import stop_of
from ftkit.models.description import describe_model
from ftkit.objectives.sft import NextTokenLoss, supervised_tokens
from ftkit.plan.workload import ChatTokens, Workload, added_token_ids, with_missing_rows
from ftkit.runtime import log
from ftkit.runtime.device import accelerator_count, keep_freed_memory
from ftkit.runtime.seeds import derive_seed, seed_generators
from ftkit.train.compiling import warm_up
from ftkit.train.loading import load_network
from ftkit.train.output import Output
from ftkit.train.reporting import show_plan
from ftkit.train.run import Run
from ftkit.train.same_config import check_same_config
from ftkit.train.selfcheck.checked_plan import checked_plan
from ftkit.train.trainer import Trainer
from ftkit.train.workload_checks import untrained_chat_tokens

Rows = Iterable[Mapping[str, Any]] | Mapping[str, Any]  # rows, or a dict of columns

_TRAIN_KEYS = "global_batch_size micro_batch_tokens activation_checkpointing tile_tokens compile self_check"
_DATASET_KEYS = (
    "max_seq_len packing share_prefixes added_tokens chat_template system_prompt train_on split_turns format columns "
    "ignore_columns"
)
# The starts of their names. The other keys are about a run's files and schedule, which are the caller's here.
_KEYS_THAT_APPLY = (
    *("model.", "lora.", "optimizer.", "parallel.", "seed", "device"),
    *(f"train.{name}" for name in _TRAIN_KEYS.split()),
    *(f"dataset.{name}" for name in _DATASET_KEYS.split()),
)


class Step(NamedTuple):
    """The numbers of one optimizer step."""

    loss: float  # before the update: the mean over the supervised tokens
    grad_norm: float  # before clipping
    supervised_tokens: int


class LoraModel:
    """A model with adapters and an optimizer, on any layout. `lora_model` builds one.

    Every rank calls each method, with the same arguments. A row is a chat, a prompt with its completion, a text, or
    `input_ids` with unshifted `labels`.
    """

    def __init__(self, run: Run) -> None:
        config, self._run = run.config, run
        self.config, self.rank, self.world_size = config, run.world.rank, run.world.size
        self._description, self.tokenizer = describe_model(config.model), load_tokenizer(config)
        self._encoder = RowEncoder.of_config(config, self.tokenizer)
        self._longest = config.dataset.max_seq_len or read_limits(config, self.tokenizer).default_length
        added = with_missing_rows(config, added_token_ids(config, self.tokenizer), self._description.sizes.vocabulary)
        self._vocabulary = max([self._description.sizes.vocabulary, *(token + 1 for token in added)])
        self._work = Workload(config.train.global_batch_size, self._longest, self._longest, added_tokens=added)
        self._has_seen_text = False
        plan = checked_plan(run, self._description, self._work)
        show_plan(plan, run.world)
        trainer = Trainer(load_network(run, self._description, plan).train(), NextTokenLoss(), config.optimizer)
        keep_freed_memory(run.world.device)
        self._compiles = warm_up(trainer, evaluates=True)
        self._open_trainer: Trainer | None = trainer

    def step(self, rows: Rows, lr: float | None = None) -> Step:
        """Take one optimizer step on all of `rows`, which are dealt to the ranks. `lr` defaults to `optimizer.lr`."""
        trainer, progress = self._trainer, self._trainer.progress
        rate = self.config.optimizer.lr if lr is None else lr.item() if isinstance(lr, torch.Tensor) else lr
        if not (isinstance(rate, numbers.Real) and 0 <= float(rate) < math.inf):
            raise UserError(f"lr cannot be {lr!r}. It takes a number of 0 or more.")
        if len(examples := self._examples(rows)) > self.config.train.global_batch_size:
            raise UserError(f"The step has {len(examples)} examples. Set train.global_batch_size to that or more.")
        # The caller's own draws go on as they would have. Seeding reaches every device.
        with torch.random.fork_rng(devices=range(accelerator_count())), torch.enable_grad():
            seed_generators(derive_seed(self.config.seed, "dropout", progress.step, self.rank), self._run.world.device)
            result = trainer.gradients(trainer.pack(dict(enumerate(examples))))
        if not result.finite:
            raise UserError("The step's loss or gradient is not finite, so it changed nothing. Lower the rate.")
        trainer.update(result, float(rate))
        progress.step += 1
        self._compiles.check(progress.step)
        return Step(result.means["loss"], result.grad_norm, result.count)

    def loss(self, rows: Rows) -> float:
        """Return the mean loss of the supervised tokens of any number of rows, without dropout."""
        trainer = self._trainer
        if not supervised_tokens(examples := self._examples(rows)):
            raise UserError("The rows have no supervised token, so they have no loss.")
        return trainer.evaluate(examples, self.config.train.global_batch_size)["eval_loss"]

    def generate(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 512,
        temperature: float = 0.0,
        top_p: float = 1.0,
        tools: Sequence[Any] | None = None,
    ) -> list[str]:
        """Answer each prompt with the adapter as it is now. What is sampled depends on `seed` and the steps so far."""
        check_sampling(max_new_tokens, temperature, top_p)
        if self.tokenizer is None:
            raise UserError(f"generate takes text, and model.path={self.config.model.path} has no tokenizer files.")
        trainer, stop = self._trainer, stop_of(self.config, self.tokenizer)
        requests = Prompter(self.config, stop, self._vocabulary).requests(prompts, max_new_tokens, tools)
        options = SamplingOptions(temperature, top_p, self.config.seed, trainer.progress.step)
        return [
            stop.before(each.tokens) for each in Engine(trainer.network, self._run.world).generate(requests, options)
        ]

    def save_adapter(self, folder: str | Path, overwrite: bool = False) -> None:
        """Write the adapter in PEFT's format, with the tokenizer. Rank 0 writes it, and all learn of a fault."""
        folder, model, world = Path(folder).expanduser(), self._trainer.network.model, self._run.world
        if world.all_gather(folder.is_dir() and any(folder.iterdir()))[0] and not overwrite:
            raise UserError(f"{folder} is not empty. Choose another folder, or pass overwrite=True.")
        whole, fault = self._trainer.trainable.whole_values(), None
        if self.rank == 0:
            try:
                files = companion_files(model, self.config, self.tokenizer, self._run.record)
                write_adapter(folder, to_peft(model, whole), files)
            except OSError as error:
                fault = f"Cannot write the adapter to {folder}: {error}"
        if fault := world.all_gather(fault)[0]:
            raise UserError(fault)

    def close(self) -> None:
        """Free the model, and leave the process group if ftkit set it up. A second call does nothing."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self._open_trainer is not None:
            self._open_trainer = None
            shared_world.release(error)

    @property
    def _trainer(self) -> Trainer:
        if self._open_trainer is None:
            raise UserError(
                "This model is closed: its `with` block has ended, or close() was called. To keep one open across a "
                "notebook's cells, write model = ftkit.lora_model(...)."
            )
        return self._open_trainer

    def _examples(self, rows: Rows) -> list[Example]:
        """Encode the rows, and check that every rank has the same ones."""
        examples, checksum, has_text = [], xxhash.xxh3_64(), False
        for index, row in enumerate(iterate_rows(rows, "rows")):
            has_text |= "input_ids" not in row
            for example in self._encoder.examples_of(row, index):
                self._check(example, index)
                checksum.update(example.input_ids.tobytes() + example.labels.tobytes())
                examples.append(example)
        if not examples:
            raise UserError("There are no rows.")
        if len(set(self._run.world.all_gather(checksum.intdigest()))) > 1:
            raise UserError("The ranks were given different rows. Give each of them all the rows: ftkit deals them.")
        if has_text and not self._has_seen_text:
            self._has_seen_text = True
            self._check_chat_tokens(examples)
        return examples

    def _check(self, example: Example, index: int) -> None:
        """Refuse an example that is longer than the plan provides for, or has a token that the model lacks."""
        ids, labels = example.input_ids, example.labels
        if len(ids) > self._longest:
            raise UserError(f"Row {index} has {len(ids):,} tokens. Cut it, or set dataset.max_seq_len to that or more.")
        used = np.concatenate([ids, labels[labels != IGNORED]])
        if used.min() < 0 or used.max() >= self._vocabulary:
            raise UserError(f"Row {index} has a token outside the model's vocabulary of {self._vocabulary:,}.")

    def _check_chat_tokens(self, examples: list[Example]) -> None:
        """Warn of a template's tokens that the base model never learned. A run would train them, knowing its data."""
        assert self.tokenizer is not None
        names = {token: added.content for token, added in self.tokenizer.added_tokens_decoder.items()}
        read = {token for example in examples for token in example.input_ids.tolist() if token in names}
        written = {token for example in examples for token in example.labels[1:].tolist() if token in names}
        work = dataclasses.replace(self._work, chat_tokens=ChatTokens(names, tuple(read), tuple(written)))
        if untrained := untrained_chat_tokens(self.config, self._description, work):
            listed = ", ".join(repr(names[token]) for token in sorted(untrained))
            log.warn(
                f"The base model never learned the chat tokens {listed}, so it will not learn to stop. Train their "
                f"embeddings with dataset.added_tokens=[{listed}]."
            )


def lora_model(*overrides: Override, config_file: Paths = None, config_dir: Paths = None) -> LoraModel:
    """Plan, check and load a model with adapters, from the overrides of a run. Use it with `with`, or call `close()`.

    It joins the ranks of torchrun, or the caller's process group.
    """
    composed = compose_overrides(overrides, config_file, config_dir)
    _refuse_keys_without_effect(composed)
    world = shared_world.acquire(composed.config)
    try:
        check_same_config(composed.config, world)
        config = fitted_to_adapter(composed).config
        return LoraModel(Run(config, composed.origins, world, Output(Path(), writes=False)))
    except BaseException as error:
        shared_world.release(error)
        raise


def _refuse_keys_without_effect(composed: Composed) -> None:
    """Refuse such an override, or a recipe with another loss. A preset or a file may set any key."""
    has_other_loss = recipe_named(composed.config.recipe).objective is not NextTokenLoss
    for name, origin in composed.origins.items():
        is_asked_for = origin == COMMAND_LINE or (name == "recipe" and has_other_loss)
        if is_asked_for and not name.startswith(_KEYS_THAT_APPLY):
            raise UserError(f"{name} has no effect in a loop of your own. Leave it out.")
