"""The root module: a micro-batch in, an objective's sums out."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ftkit.adapters.peft_format import is_classifier
from ftkit.batch import Batch, TokenShare
from ftkit.errors import UserError
from ftkit.kernels import fla, linear_attention, short_convolution
from ftkit.kernels.attention.backends import BACKENDS
from ftkit.kernels.attention.inputs import AttentionInputs, MaskPattern
from ftkit.models.classifiers import packed_logits
from ftkit.models.context import Cache, Context
from ftkit.models.encoders import encoder_positions, is_encoder
from ftkit.models.vision import embed_with_images, prepare_encoders, with_padding_for_images
from ftkit.runtime.collectives import Group
from ftkit.runtime.device import to_device

T = TypeVar("T")

HEAD_TOKENS = 8192  # labels that the output head takes at a time, which bounds its float32 intermediates
# The kernels of the recurrence. Each has `prepare(segments, device, keeps_states)` and `scan`.
SCANS: dict[str, ModuleType] = {"torch": linear_attention, "fla": fla}


class Labelled(NamedTuple):
    """The labelled positions among this CP rank's tokens, for a loss that needs whole distributions."""

    states: Tensor  # [positions, width]
    labels: Tensor  # [positions]
    logits: Callable[[Tensor], tuple[Tensor, Tensor]]  # of some states: this TP rank's logits, and their token ids


@dataclass(frozen=True)
class Outputs:
    """What an objective may ask of one forward pass. Ranks that share a micro-batch get the same answers."""

    last_hidden_state: Tensor | None  # what `hidden` returns. The plain path has none
    label_log_probs: Callable[[], Tensor]  # of `batch.labels`, in float32
    labelled: Callable[[], Labelled] | None = None
    pooled: Tensor | None = None  # what `sequence_logits` returns

    @property
    def hidden(self) -> Tensor:
        """The input of the output head, [this CP rank's tokens, hidden]. Only the fast path has it."""
        if self.last_hidden_state is None:
            raise UserError("outputs.hidden needs the fast path. On the plain path, read outputs.label_log_probs().")
        return self.last_hidden_state

    @property
    def sequence_logits(self) -> Tensor:
        """A classifier's logits [sequences, outputs] in float32. A pair's two sides are two sequences."""
        if self.pooled is None:
            raise UserError(
                "outputs.sequence_logits needs a model with a head. Set trains_head = True in the objective."
            )
        return self.pooled


def _no_token_logits() -> Tensor:
    raise UserError("A model with a classifier's head predicts no tokens. Read outputs.sequence_logits.")


@dataclass(frozen=True)
class FastPath:
    """How the fast path runs one model: the paths of its decoder and head, and its kernels."""

    decoder: str
    head: str
    attention: list[tuple[MaskPattern, str]]  # each kind of attention layer, with its backend
    longest: int
    most_spans: int | None = None
    always_gather: bool = False
    complex_rope: bool = False
    convolution_widths: tuple[int, ...] = ()  # of the recurrent layers
    scan: str | None = None  # the kernel of their recurrence, if they have one
    m_rope: bool = False  # whether RoPE takes three positions for each token: time, height and width


class Network(nn.Module):
    """Runs a transformers model on micro-batches, on the fast path or on the plain one."""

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
        self.classifies = is_classifier(type(model))
        self._no_cache = {} if self.bidirectional else {"use_cache": False}
        prepare_encoders(model, towers, dtype, fast is not None)

    @property
    def model_parallel_size(self) -> int:
        """How many ranks work on the same micro-batch. Each owns that fraction of its loss."""
        return self.cp.size * self.tp.size

    @property
    def is_first_model_parallel_rank(self) -> bool:
        """Whether this is the first of those ranks."""
        return self.cp.rank == self.tp.rank == 0

    def forward(self, batch: Batch, read: Callable[[Outputs, Batch], T], cache: Cache | None = None) -> T:
        """Run the model on one micro-batch, and return `read(outputs, batch)`.

        With a `cache`, which only the fast path takes, the layers go on from its state and leave theirs in it. Each CP
        rank then has a micro-batch of its own.
        """
        if self.fast is None:
            return read(self._plain(batch), batch)
        return read(self._packed(batch, self.fast, self.cp if cache is None else Group(), cache), batch)

    def decode(self, ids: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        """Run one new token of each sequence in `cache`. `ids` and `positions` are [rows]; it returns their logits.

        `positions` are RoPE's, which under M-RoPE fall behind the tokens' indices after an image.
        Everything is already on the device, and nothing is read back, so that a CUDA graph can hold the call.
        """
        assert self.fast is not None
        context = Context([], [], positions, Group(), self.tp, scan=linear_attention.step, cache=cache)
        for width in self.fast.convolution_widths:
            context.windows[width] = short_convolution.single_tokens(len(ids), width, self.device)
        return self.logits(self._hidden(self.fast, ids, {"input_ids": ids[None]}, positions, context))

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits [rows, vocabulary], in float32, of a few rows of the fast path's hidden states."""
        assert self.fast is not None
        head: Any = self.model.get_submodule(self.fast.head)
        return head.logits(hidden)

    def call_model(self, **inputs: Any) -> Any:
        """Call the transformers model of the plain path with its own arguments, such as its own cache."""
        return self.model(**inputs)

    def idle(self, batch: Batch) -> None:
        """Run an empty micro-batch, so that this rank takes part in the collectives of others' generation."""
        self._plain(batch) if self.fast is None else self._packed(batch, self.fast, Group(), None)

    def _plain(self, batch: Batch) -> Outputs:
        """Run each side of one example through the model's own forward pass. An idle rank calls it as often."""
        runs = batch.forest.segments[: batch.sides] if batch.examples else batch.forest.segments[:1] * batch.sides
        if self.classifies:
            logits = torch.cat([self._plain_sequence_logits(batch, start, stop) for start, stop, _ in runs])
            return Outputs(None, _no_token_logits, pooled=logits[: len(batch.sequences)].float())
        parts = [self._plain_logits(batch, start, stop) for start, stop, _ in runs]
        logits = parts[0] if len(parts) == 1 else torch.cat(parts)

        def labelled() -> Labelled:
            states, tokens = logits.index_select(0, self._send(batch.label_positions)), logits.shape[1]
            columns = torch.arange(tokens, device=self.device)
            return Labelled(states, self._send(batch.labels), lambda some: (some.float(), columns))

        def label_log_probs() -> Tensor:
            states, labels, _ = labelled()
            return -nn.functional.cross_entropy(states.float(), labels, reduction="none")

        return Outputs(None, label_log_probs, labelled)

    def _plain_logits(self, batch: Batch, start: int, stop: int) -> Tensor:
        """Return the logits [tokens, vocabulary] of the sequence that lies from `start` to `stop`."""
        ids = batch.input_ids[start:stop]
        inputs = {"input_ids": ids[None]} if batch.images is None else batch.images.inputs_of_sequence(ids, start)
        logits: Tensor = self.model(
            **{name: self._send(each) for name, each in inputs.items()}, **self._no_cache
        ).logits
        return logits[0, : len(ids)]

    def _plain_sequence_logits(self, batch: Batch, start: int, stop: int) -> Any:
        """Return a classifier's logits [1, outputs] of the sequence that lies from `start` to `stop`."""
        inputs = {"input_ids": self._send(batch.input_ids[None])} | self._token_types(batch)
        return self.model(**{name: each[:, start:stop] for name, each in inputs.items()}, **self._no_cache).logits

    def _token_types(self, batch: Batch) -> dict[str, Tensor]:
        """Return the argument by which an encoder such as BERT tells the two texts of a pair apart, if it takes one."""
        if batch.token_types is None or getattr(self.model.config, "type_vocab_size", 0) < 2:
            return {}
        return {"token_type_ids": self._send(batch.token_types[None])}

    def _packed(self, batch: Batch, fast: FastPath, cp: Group, cache: Cache | None) -> Outputs:
        """Run the fast path on this CP rank's share of a micro-batch."""
        own = TokenShare.of(len(batch.input_ids), cp.rank, cp.size, zigzag=cp.size > 1)
        ids = batch.input_ids if batch.images is None else with_padding_for_images(self.model, batch)
        ids, positions = self._send(own.take(ids)), self._send(own.take(batch.position_ids))
        context = Context([], [], positions, cp, self.tp, cache=cache)
        self._prepare_kernels(context, batch, own, fast)
        if self.bidirectional:
            positions = self._send(encoder_positions(self.model, batch))
        inputs: dict[str, Any] = {"input_ids": ids[None], **self._token_types(batch)}
        if batch.images is not None:
            inputs = embed_with_images(
                self.model, ids, batch.images, np.split(own.indices(), self.tp.size)[self.tp.rank]
            )
            if (offsets := batch.images.rope_offsets) is not None:
                positions = positions + self._send(torch.from_numpy(offsets[:, own.indices()]))
        hidden = self._hidden(fast, ids, inputs, positions, context)
        if self.classifies:
            logits = packed_logits(self.model, self.model.get_submodule(fast.head), hidden, batch, own, cp)
            return Outputs(hidden, _no_token_logits, pooled=logits)
        job = (hidden, batch, own, fast)
        return Outputs(hidden, lambda: self._label_log_probs(*job), lambda: self._labelled(*job))

    def _hidden(self, fast: FastPath, ids: Tensor, inputs: dict[str, Any], positions: Tensor, context: Context) -> Any:
        """Run the blocks on `inputs`, which holds `input_ids` or `inputs_embeds`. Returns [tokens, hidden].

        `positions` is [tokens], or under M-RoPE may be [3, tokens].
        """
        decoder = self.model.get_submodule(fast.decoder)
        if fast.complex_rope:
            context.rotation = torch.view_as_real(decoder.rotary_emb(positions, positions[None]))[0]
        if hasattr(decoder, "embed_tokens_per_layer"):  # Gemma 4 would look them up for the tokens of all TP ranks
            if "input_ids" in inputs:
                inputs = {"inputs_embeds": decoder.get_input_embeddings()(inputs["input_ids"])}
            own_ids = ids.chunk(self.tp.size)[self.tp.rank]
            inputs["per_layer_inputs"] = decoder.get_per_layer_inputs(own_ids[None], None)
        # An encoder's own layers before the output head must run too. Given no labels, our head hands their result on.
        body = self.model if self.bidirectional and not self.classifies else decoder
        position_ids = positions.expand(3, -1)[:, None] if fast.m_rope else positions[None]
        output = body(**inputs, position_ids=position_ids, ftkit_context=context, **self._no_cache)
        return self.tp.all_gather(output[0].squeeze(0))

    def _prepare_kernels(self, context: Context, batch: Batch, own: TokenShare, fast: FastPath) -> None:
        """Have each kind of layer's kernel lay the micro-batch out, once for all layers of that kind."""
        inputs = AttentionInputs(batch.forest, batch.position_ids, own, self.device, self.dtype, fast.longest)
        inputs = dataclasses.replace(
            inputs, most_spans=fast.most_spans, always_gather=fast.always_gather, images=batch.image_runs
        )
        for pattern, name in fast.attention if context.cache is None else ():
            context.attend.append(BACKENDS[name].kernel.attend)
            context.views.append(BACKENDS[name].kernel.prepare(inputs, pattern))
        segments = batch.forest.segments
        for width in fast.convolution_widths:
            context.windows[width] = short_convolution.prepare(segments, width, self.device)
        if fast.scan is not None:
            layout = SCANS[fast.scan].prepare(segments, self.device, keeps_states=context.cache is not None)
            context.scan = functools.partial(SCANS[fast.scan].scan, layout=layout)

    def _labelled(self, hidden: Tensor, batch: Batch, own: TokenShare, fast: FastPath) -> Labelled:
        here = (places := own.places(batch.label_positions)) >= 0
        states = hidden.index_select(0, self._send(places[here]))
        return Labelled(states, self._send(batch.labels[here]), self.model.get_submodule(fast.head).local_logits)

    def _label_log_probs(self, hidden: Tensor, batch: Batch, own: TokenShare, fast: FastPath) -> Tensor:
        """Return the log-probability of each of `batch.labels`, in float32, on every rank."""
        # A label inside a shared prefix belongs to several examples, and is computed once.
        wanted, repeats = (batch.label_positions << 32 | batch.labels).unique(return_inverse=True)
        here = (places := own.places(wanted >> 32)) >= 0
        states, labels = hidden.index_select(0, self._send(places[here])), self._send(wanted[here] & 0xFFFFFFFF)
        head = self.model.get_submodule(fast.head)
        if len(labels) <= HEAD_TOKENS:
            log_probs = head(states, labels)
        else:
            log_probs = torch.cat(list(map(head, states.split(HEAD_TOKENS), labels.split(HEAD_TOKENS))))
        if self.cp.size > 1:
            among_all = log_probs.new_zeros(len(wanted)).index_copy(0, self._send(here.nonzero()[:, 0]), log_probs)
            log_probs = self.cp.all_reduce(among_all)
        return log_probs.index_select(0, self._send(repeats))

    def _send(self, tensor: Tensor) -> Tensor:
        return to_device(tensor, self.device)
