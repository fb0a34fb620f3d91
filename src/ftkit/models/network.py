"""The module that FSDP wraps as its root: a micro-batch in, an objective's sums out."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ftkit.batch import Batch
from ftkit.models.attention.backends import BACKENDS
from ftkit.models.attention.interface import Context
from ftkit.models.attention.spans import Reach, Situation
from ftkit.models.encoders import encoder_positions, is_encoder
from ftkit.models.vision import embed_with_images, prepare_encoders
from ftkit.runtime.collectives import Group
from ftkit.runtime.device import to_device

T = TypeVar("T")


class Labelled(NamedTuple):
    """The labelled positions among this CP rank's tokens, for a loss that needs whole distributions."""

    states: Tensor  # [positions, width]
    labels: Tensor  # [positions]
    logits: Callable[[Tensor], tuple[Tensor, Tensor]]  # of some states: this TP rank's logits, and their token ids


@dataclass(frozen=True)
class Outputs:
    """What an objective may ask of one forward pass. Ranks that share a micro-batch get the same answers."""

    hidden: Tensor  # [this CP rank's tokens, hidden]; on the plain path, the logits
    label_log_probs: Callable[[], Tensor]  # of `batch.labels`, in float32
    labelled: Callable[[], Labelled] | None = None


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
        self.bidirectional = is_encoder(type(model), model.config)
        self._no_cache = {} if self.bidirectional else {"use_cache": False}
        prepare_encoders(model, towers, dtype, fast is not None)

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
        """Each side of one example through the model's own forward pass. A rank with no example calls it as often."""
        runs = batch.forest.segments[: batch.sides] if batch.examples else batch.forest.segments[:1] * batch.sides
        name, given = self._input(batch, self._send(batch.input_ids), range(len(batch.input_ids)))
        parts = [self.model(**{name: given[:, start:stop]}, **self._no_cache).logits[0] for start, stop, _ in runs]
        logits = parts[0] if len(parts) == 1 else torch.cat(parts)

        def labelled() -> Labelled:
            states, tokens = logits.index_select(0, self._send(batch.label_positions)), logits.shape[1]
            columns = torch.arange(tokens, device=self.device)
            return Labelled(states, self._send(batch.labels), lambda some: (some.float(), columns))

        def label_log_probs() -> Tensor:
            states, labels, _ = labelled()
            return -nn.functional.cross_entropy(states.float(), labels, reduction="none")

        return Outputs(logits, label_log_probs, labelled)

    def _packed(self, batch: Batch, fast: FastPath) -> Outputs:
        share = len(batch.input_ids) // self.cp.size
        own = range(self.cp.rank * share, (self.cp.rank + 1) * share)
        ids, positions = (self._send(each[own.start : own.stop]) for each in (batch.input_ids, batch.position_ids))
        situation = Situation(batch.forest, batch.position_ids, own, self.device, self.dtype, fast.longest)
        situation = dataclasses.replace(situation, most_spans=fast.most_spans, always_gather=fast.always_gather)
        kernel = BACKENDS[fast.backend].kernel
        views = [kernel.prepare(situation, reach) for reach in fast.reaches]
        context = Context(kernel.attend, views, positions, self.cp, self.tp)
        body = self.model.get_submodule(fast.decoder)
        if self.bidirectional:
            # Its own layers before the output head must run too. Given no labels, our head hands their result on.
            body, positions = self.model, self._send(encoder_positions(self.model, batch))
        name, given = self._input(batch, ids, own)
        output = body(**{name: given}, position_ids=positions[None], ftkit_context=context, **self._no_cache)
        hidden = self.tp.gather(output[0][0])
        job = (hidden, batch, own, fast)
        return Outputs(hidden, lambda: self._label_log_probs(*job), lambda: self._labelled(*job))

    def _input(self, batch: Batch, ids: Tensor, own: range) -> tuple[str, Tensor]:
        if batch.images is None:
            return "input_ids", ids[None]
        share = len(own) // self.tp.size
        return "inputs_embeds", embed_with_images(self.model, ids, batch.images, own[self.tp.rank * share :][:share])

    def _labelled(self, hidden: Tensor, batch: Batch, own: range, fast: FastPath) -> Labelled:
        here = (batch.label_positions >= own.start) & (batch.label_positions < own.stop)
        states = hidden.index_select(0, self._send(batch.label_positions[here] - own.start))
        return Labelled(states, self._send(batch.labels[here]), self.model.get_submodule(fast.head).local_logits)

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
