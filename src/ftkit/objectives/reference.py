"""DPO's reference: the network with the adapter that it had at step 0, and what it thinks of each pair."""

import contextlib
import threading
from collections.abc import Iterator, Mapping

import numpy as np
import torch
import xxhash
from torch import Tensor

from ftkit.adapters.lora import trainable_parameters
from ftkit.batch import Batch
from ftkit.data.example import Example
from ftkit.data.packing import micro_batches
from ftkit.models.network import Network, Outputs
from ftkit.parallel import fsdp
from ftkit.parallel.mesh import Meshes
from ftkit.plan.plan import Plan
from ftkit.runtime.shards import local
from ftkit.runtime.world import World

_PAIRS, _LOG_PROBS, _BITS = "pairs", "log_probs", "bits"


def answer_log_probs(outputs: Outputs, batch: Batch) -> Tensor:
    """[pairs, 2]: of the chosen answer, and of the rejected one."""
    # The empty last piece keeps a micro-batch without pairs joined to the backward pass.
    pieces = outputs.label_log_probs().split([*batch.label_counts, 0])
    return torch.stack([piece.sum() for piece in pieces])[:-1].view(-1, 2)


class Reference:
    """It shares the base weights, and holds its own copy of this rank's shards of the adapter."""

    def __init__(self, network: Network, plan: Plan, meshes: Meshes, world: World) -> None:
        self.network, self.plan, self.meshes, self.world = network, plan, meshes, world
        self._policy = dict(trainable_parameters(network))
        self._adapter = {name: each.detach().clone() for name, each in self._policy.items()}
        self._known: dict[int, list[float]] = {}  # by a pair's content, whichever data set or rank it turns up in
        self._bits = torch.finfo(plan.dtype).bits
        self._lent = threading.Lock()

    def log_probs(self, pairs: Mapping[int, Example]) -> dict[int, list[float]]:
        """Every rank gives the same pairs. Only those that no rank has seen before go through the model."""
        keys = {index: _key(pair) for index, pair in pairs.items()}
        if new := {index: pair for index, pair in pairs.items() if keys[index] not in self._known}:
            found = self.world.gather(self._run(new))
            with self._lent:
                self._known |= {keys[index]: values for share in found for index, values in share.items()}
        return {index: self._known[key] for index, key in keys.items()}

    @torch.no_grad()
    def _run(self, pairs: Mapping[int, Example]) -> dict[int, list[float]]:
        # Packed as the policy will pack them, so that at step 0 the two agree to the last bit.
        batches = micro_batches(pairs, self.plan.packing, self.meshes.data_rank, self.plan.layout.data_parallel)
        with self._in_place_of_the_policy():
            values = torch.cat([self.network(batch, answer_log_probs) for batch in batches])
        return dict(zip((index for batch in batches for index in batch.examples), values.tolist(), strict=True))

    @contextlib.contextmanager
    def _in_place_of_the_policy(self) -> Iterator[None]:
        training = self.network.training
        with self._lent:
            self._exchange()
            try:
                self.network.eval()
                yield
            finally:
                self.network.train(training)
                self._exchange()

    def _exchange(self) -> None:
        fsdp.reshard(self.network)  # whatever is still gathered has the old values
        if self.plan.layout.cpu_offload and self.network.device.type != "cpu":
            torch.accelerator.synchronize()  # the device may still be reading these shards
        ours, theirs = ([local(each) for each in side.values()] for side in (self._adapter, self._policy))
        held = torch._foreach_mul(ours, 1)  # a copy, in one kernel
        torch._foreach_copy_(ours, theirs)
        torch._foreach_copy_(theirs, held)

    @contextlib.contextmanager
    def memory(self) -> Iterator[Mapping[str, Tensor]]:
        with self._lent:
            # A run that is told to stop may find some ranks a step further in this table than others.
            known = self._known if self.world.rank == 0 else {}
            table = {_PAIRS: torch.tensor(list(known)), _LOG_PROBS: torch.tensor(list(known.values()))}
            table[_BITS] = torch.tensor([self._bits])
            yield self._adapter | (table if known else {})

    def recall(self, stored: Mapping[str, Tensor]) -> None:
        """Figures from another dtype, or an unknown one, are computed again: their rounding would shift each margin."""
        if _BITS in stored and int(stored[_BITS]) == self._bits:
            self._known = dict(zip(stored[_PAIRS].tolist(), stored[_LOG_PROBS].tolist(), strict=True))


def _key(pair: Example) -> int:
    parts = [part for side in pair.sides for part in ([len(side.input_ids)], side.keys, side.labels)]
    return xxhash.xxh3_64_intdigest(np.concatenate(parts, dtype="<i8").tobytes()) >> 1
