"""The context of an objective in a traced step, whose tensors have shapes and no values."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ftkit.batch import Batch
from ftkit.config.manifest import Progress
from ftkit.data.batching.packing import Packing, micro_batches
from ftkit.data.example import Example
from ftkit.dry_run.job import Job
from ftkit.models.network import Outputs
from ftkit.objectives.context import LoadedModel, RunContext
from ftkit.parallel.network import ParallelNetwork


class _AnyTokenizer:
    """Stands in for a tokenizer that has not been downloaded, as far as masking needs one."""

    mask_token_id = 0

    def __len__(self) -> int:
        return 1


@dataclass(frozen=True)
class TracedContext(RunContext):
    """A `RunContext` for one rank's examples. It runs the model as a real one would, and every result is zero."""

    packing: Packing

    def infer(self, examples: Mapping[int, Example], read: Callable[[Outputs, Batch], Tensor]) -> dict[int, Any]:
        results = self._forward_all(self.pack(examples), read)
        return dict(zip(examples, np.zeros(results.shape).tolist(), strict=True))

    def pack(self, examples: Mapping[int, Example]) -> list[Batch]:
        """Pack examples without their images. Vision encoders read values, so they are estimated and not traced."""
        return [dataclasses.replace(batch, images=None) for batch in micro_batches(examples, self.packing)]


def traced_context(
    job: Job, network: ParallelNetwork, frozen: Mapping[str, LoadedModel], packing: Packing
) -> TracedContext:
    """Build the context of a traced step, with a stand-in for a tokenizer that is not on this machine."""
    setup = job.setup if job.tokenizer is not None else dataclasses.replace(job.setup, tokenizer=_AnyTokenizer())
    return TracedContext(
        **vars(setup), network=network, frozen=frozen, world=job.world, progress=Progress(), packing=packing
    )
