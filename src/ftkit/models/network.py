"""The module that FSDP wraps as its root: a micro-batch in, an objective's sums out."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ftkit.batch import Batch
from ftkit.models.attention.backends import BACKENDS
from ftkit.models.attention.interface import Context
from ftkit.models.attention.spans import Reach, Situation
from ftkit.runtime.collectives import Group
from ftkit.runtime.device import to_device

T = TypeVar("T")


@dataclass(frozen=True)
class Outputs:
    """What an objective may ask of one forward pass. Ranks that share a micro-batch get the same answers."""

    hidden: Tensor  # [this CP rank's tokens, hidden]; on the plain path, the logits
    label_log_probs: Callable[[], Tensor]  # of `batch.labels`, in float32


@dataclass(frozen=True)
class FastPath:
    decoder: str
    head: str
    backend: str
    reaches: list[Reach]
    longest: int
    most_spans: int | None = None
    always_gather: bool = False


class Network(nn.Module):
    def __init__(
        self,
        model: Any,
        device: torch.device,
        dtype: torch.dtype,
        fast: FastPath | None,
        towers: list[str],
        cp: Group,
        tp: Group,
    ) -> None:
        super().__init__()
        self.model = model
        self.device, self.dtype, self.fast = device, dtype, fast
        self.towers = towers  # paths of the parts that text never reaches
        self.cp, self.tp = cp, tp

    @property
    def sharers(self) -> int:
        """How many ranks work on the same micro-batch. Each owns that fraction of its loss."""
        return self.cp.size * self.tp.size

    @property
    def leads(self) -> bool:
        """Whether this is the first of those ranks."""
        return self.cp.rank == self.tp.rank == 0

    def forward(self, batch: Batch, read: Callable[[Outputs, Batch], T]) -> T:
        """`read` runs here, while the output head is gathered."""
        return read(self._plain(batch) if self.fast is None else self._packed(batch, self.fast), batch)

    def _plain(self, batch: Batch) -> Outputs:
        """One example through the model's own forward pass."""
        logits = self.model(input_ids=self._send(batch.input_ids)[None], use_cache=False).logits[0]

        def label_log_probs() -> Tensor:
            labelled = logits.index_select(0, self._send(batch.label_positions)).float()
            return -nn.functional.cross_entropy(labelled, self._send(batch.labels), reduction="none")

        return Outputs(logits, label_log_probs)

    def _packed(self, batch: Batch, fast: FastPath) -> Outputs:
        share = len(batch.input_ids) // self.cp.size
        own = range(self.cp.rank * share, (self.cp.rank + 1) * share)
        ids, positions = (self._send(each[own.start : own.stop]) for each in (batch.input_ids, batch.position_ids))
        situation = Situation(batch.forest, batch.position_ids, own, self.device, self.dtype, fast.longest)
        situation = dataclasses.replace(situation, most_spans=fast.most_spans, always_gather=fast.always_gather)
        kernel = BACKENDS[fast.backend].kernel
        views = [kernel.prepare(situation, reach) for reach in fast.reaches]
        context = Context(kernel.attend, views, positions, self.cp, self.tp)
        decoder = self.model.get_submodule(fast.decoder)
        output = decoder(input_ids=ids[None], position_ids=positions[None], use_cache=False, ftkit_context=context)
        hidden = self.tp.gather(output[0][0])
        return Outputs(hidden, lambda: self._label_log_probs(hidden, batch, own, fast))

    def _label_log_probs(self, hidden: Tensor, batch: Batch, own: range, fast: FastPath) -> Tensor:
        # A label inside a shared prefix belongs to several examples, and is computed once.
        wanted, repeats = (batch.label_positions << 32 | batch.labels).unique(return_inverse=True)
        first, last = torch.searchsorted(wanted >> 32, torch.tensor([own.start, own.stop])).tolist()
        places, labels = (wanted[first:last] >> 32) - own.start, wanted[first:last] & 0xFFFFFFFF
        head = self.model.get_submodule(fast.head)
        log_probs = head(hidden.index_select(0, self._send(places)), self._send(labels))
        everyone = self.cp.sum(nn.functional.pad(log_probs, (first, len(wanted) - last)))
        return everyone.index_select(0, self._send(repeats))

    def _send(self, tensor: Tensor) -> Tensor:
        return to_device(tensor, self.device)
