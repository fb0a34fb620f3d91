"""What an objective is given: a `Setup` before the weights are read, and a `RunContext` when it is built."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftkit.batch import Batch
from ftkit.config.manifest import Progress
from ftkit.config.schema import Config
from ftkit.data.batching.packing import micro_batches
from ftkit.data.example import Example
from ftkit.generation.engine import Engine
from ftkit.generation.requests import Completion, Request, SamplingOptions
from ftkit.kernels.attention.sdpa import without_cudnn
from ftkit.models.description import ModelDescription
from ftkit.models.network import Network, Outputs
from ftkit.parallel.network import ParallelNetwork
from ftkit.runtime.world import World


@dataclass(frozen=True)
class FrozenModel:
    """A second model that an objective runs on the step's micro-batches, such as a teacher.

    It must have the trained model's tokenizer. It is planned, downloaded, checked and sharded like the trained model.
    """

    name: str  # in messages, in checkpoints, and in `RunContext.frozen`
    path: str  # a folder or a hub id
    revision: str | None = None
    key: str = ""  # the config key that gave `path`, for messages; that of `revision` is taken to be KEY_revision


class LoadedModel(NamedTuple):
    """A `FrozenModel` on its ranks."""

    network: Network
    vocabulary: int  # how many tokens it shares with the trained model; any other row of either is padding


@dataclass(frozen=True)
class Setup:
    """What is known of a run before its weights are read."""

    config: Config
    section: Any  # the recipe's own config section, or None if it has none
    tokenizer: Any  # None for a model without one
    description: ModelDescription  # the model's transformers config, in `.config`, and its sizes


@dataclass(frozen=True)
class RunContext(Setup):
    """What an objective's constructor is given: the `Setup`, and the loaded models."""

    network: ParallelNetwork  # `network(batch, read)` runs a micro-batch, and returns `read(outputs, batch)`
    frozen: Mapping[str, LoadedModel]
    world: World
    progress: Progress  # it is live: `progress.step` is the number of steps done

    @property
    def model(self) -> Any:
        """The transformers model with its adapters. It takes packed micro-batches, so run it through `network`."""
        return self.network.model

    def infer(self, examples: Mapping[int, Example], read: Callable[[Outputs, Batch], Tensor]) -> dict[int, Any]:
        """Run the model on `examples` without gradients or dropout, and return each one's result on every rank.

        `read` returns [the micro-batch's examples, ...], and an example's result is its row, as Python numbers.
        Every rank must make this call with the same examples. They are dealt and packed as a training step's are,
        so the results agree with the step's own forward pass to the last bit.
        """
        network, plan = self.network, self.network.plan
        batches = micro_batches(examples, plan.packing, network.meshes.data_rank, plan.layout.data_parallel)
        rows = self._forward_all(batches, read).tolist()
        own = dict(zip((index for batch in batches for index in batch.examples), rows, strict=True))
        return {index: row for share in self.world.all_gather(own) for index, row in share.items()}

    def generate(self, requests: Sequence[Request], options: SamplingOptions | None = None) -> list[Completion]:
        """Answer the requests with the adapter as it is now.

        Every rank must make this call, and gets all the answers.
        """
        return Engine(self.network, self.world).generate(requests, options)

    @torch.no_grad()
    def _forward_all(self, batches: list[Batch], read: Callable[[Outputs, Batch], Tensor]) -> Tensor:
        """Run micro-batches in eval mode, and concatenate what `read` returns for each."""
        was_training = self.network.training
        try:
            with without_cudnn(self.network.device):
                self.network.eval()
                return torch.cat([self.network(batch, read) for batch in batches])
        finally:
            self.network.train(was_training)
