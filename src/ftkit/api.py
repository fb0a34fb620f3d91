"""ftkit inside a loop of the user's own: build a parallel LoRA model, step it, save its adapter."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from ftkit.adapters.lora import trainable_parameters
from ftkit.adapters.peft_format import to_peft
from ftkit.checkpoint.adapter_files import companion_files, write_adapter
from ftkit.config.compose import compose
from ftkit.data.example import IGNORED, Example
from ftkit.data.model_limits import read_limits
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from ftkit.models.description import describe_model
from ftkit.objectives.sft import NextTokenLoss, supervised_tokens
from ftkit.plan.workload import Workload, added_token_ids
from ftkit.runtime.device import accelerator_count, keep_freed_memory
from ftkit.runtime.seeds import derive_seed
from ftkit.runtime.shards import gather_whole
from ftkit.runtime.world import join_world
from ftkit.train.compiling import CompileWatch
from ftkit.train.evaluation import evaluate
from ftkit.train.loading import load_network
from ftkit.train.optimizer import build_optimizer
from ftkit.train.output import Output
from ftkit.train.planning import checked_plan
from ftkit.train.reporting import show_plan
from ftkit.train.run import Run
from ftkit.train.state import TrainState
from ftkit.train.step import Stepper

Rows = Sequence[Mapping[str, Sequence[int]]]
# The rest are about the data, the schedule and the files of a run, which are the caller's here.
_KEYS_THAT_APPLY = (
    *("model.", "lora.", "optimizer.", "parallel.", "seed", "device"),
    *(f"train.{name}" for name in ("global_batch_size", "micro_batch_tokens", "activation_checkpointing")),
    *(f"train.{name}" for name in ("compile", "self_check")),
    *(f"dataset.{name}" for name in ("max_seq_len", "packing", "share_prefixes", "added_tokens", "chat_template")),
)


class Step(NamedTuple):
    loss: float  # before the update: the mean over the supervised tokens
    grad_norm: float  # before clipping
    supervised_tokens: int


class LoraModel:
    """Every rank calls each method, with the same arguments. A row has `input_ids` and unshifted `labels`."""

    def __init__(self, run: Run) -> None:
        config, self._run = run.config, run
        self.config, self.rank, self.world_size = config, run.world.rank, run.world.size
        model, self.tokenizer = describe_model(config.model), load_tokenizer(config)
        self._longest = config.dataset.max_seq_len or read_limits(config, self.tokenizer).default_length
        added = added_token_ids(config, self.tokenizer)
        self._vocabulary = max([model.sizes.vocabulary, *(token + 1 for token in added)])
        work = Workload(config.train.global_batch_size, self._longest, self._longest, added_tokens=added)
        plan = checked_plan(run, model, work)
        show_plan(plan, run.world)
        network = load_network(run, model, plan).train()
        self._stepper = Stepper(network, NextTokenLoss(), plan, run.meshes(plan.layout))
        optimizer = build_optimizer(self._stepper.parameters, config.optimizer, plan.optimizer, network)
        self._state = TrainState(network, dict(trainable_parameters(network)), optimizer)
        keep_freed_memory(run.world.device)
        self._compiles = CompileWatch(self._stepper, evaluates=True)

    def step(self, rows: Rows, lr: float | None = None) -> Step:
        """One optimizer step on all of `rows`, which are dealt to the ranks. `lr` defaults to `optimizer.lr`."""
        examples, progress, optimizer = self._examples(rows), self._state.progress, self.config.optimizer
        if len(examples) > self.config.train.global_batch_size:
            raise UserError(f"The step has {len(examples)} rows. Set train.global_batch_size to that or more.")
        # The caller's own draws go on as they would have. Seeding reaches every device.
        with torch.random.fork_rng(devices=range(accelerator_count())):
            torch.manual_seed(derive_seed(self.config.seed, "dropout", progress.step, self.rank))
            result = self._stepper.gradients(dict(enumerate(examples)))
        if not result.finite:
            self._state.optimizer.zero_grad()
            raise UserError("The step's loss or gradient is not finite, so it changed nothing. Lower the rate.")
        self._state.update(result, optimizer.lr if lr is None else lr, optimizer.max_grad_norm)
        progress.step += 1
        self._compiles.check(progress.step)
        return Step(result.means["loss"], result.grad_norm, result.count)

    def loss(self, rows: Rows) -> float:
        """The mean over the supervised tokens of any number of rows, without dropout."""
        if not supervised_tokens(examples := self._examples(rows)):
            raise UserError("The rows have no supervised token, so they have no loss.")
        return evaluate(self._stepper, examples, self.config.train.global_batch_size)["eval_loss"]

    def save_adapter(self, folder: str | Path, overwrite: bool = False) -> None:
        """In PEFT's format, with the tokenizer. Rank 0 writes it."""
        folder, model = Path(folder).expanduser(), self._state.network.model
        if self._run.world.gather(folder.exists() and any(folder.iterdir()))[0] and not overwrite:
            raise UserError(f"{folder} is not empty. Choose another folder, or pass overwrite=True.")
        whole = gather_whole(self._state.parameters)
        if self.rank == 0:
            write_adapter(folder, to_peft(model, whole), companion_files(model, self.config, self.tokenizer))
        self._run.world.wait_for_all()

    def _examples(self, rows: Rows) -> list[Example]:
        if not rows:
            raise UserError("There are no rows.")
        examples, checksum = [self._example(index, row) for index, row in enumerate(rows)], xxhash.xxh3_64()
        for example in examples:
            checksum.update(example.input_ids.tobytes() + example.labels.tobytes())
        if len(set(self._run.world.gather(checksum.intdigest()))) > 1:
            raise UserError("The ranks were given different rows. Give each of them all the rows: ftkit deals them.")
        return examples

    def _example(self, index: int, row: Any) -> Example:
        ids, labels = (np.asarray(row.get(name, ()), np.int64) for name in ("input_ids", "labels"))
        if ids.ndim != 1 or not len(ids) or labels.shape != ids.shape:
            raise UserError(f"Row {index} needs input_ids and labels: two lists of the same length.")
        if len(ids) > self._longest:
            raise UserError(f"Row {index} has {len(ids):,} tokens. Cut it, or set dataset.max_seq_len to that or more.")
        used = np.concatenate([ids, labels[labels != IGNORED]])
        if used.min() < 0 or used.max() >= self._vocabulary:
            raise UserError(f"Row {index} has a token outside the model's vocabulary of {self._vocabulary:,}.")
        return Example(ids, labels)


@contextlib.contextmanager
def lora_model(*overrides: str, config_file: str | None = None) -> Iterator[LoraModel]:
    """Takes the `KEY=VALUE` words of a run. It joins the ranks of torchrun, or the caller's process group."""
    composed = compose(overrides, config_file)
    for name, origin in composed.origins.items():
        typed = origin == "command line" or (name == "recipe" and composed.config.recipe != "lora_distributed")
        if typed and (not name.startswith(_KEYS_THAT_APPLY) or name == "dataset.chat_template_kwargs"):
            raise UserError(f"{name} has no effect in a loop of your own. Leave it out.")
    config = composed.config
    with join_world(config.device, timedelta(minutes=config.parallel.timeout_minutes)) as world:
        yield LoraModel(Run(config, composed.origins, world, Output(Path(), writes=False)))
