"""A quick estimate of a rank's tensor memory. A test holds it close to the trace of `ftkit plan`."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ftkit.adapters.targets import Targets
from ftkit.config.schema import Config
from ftkit.kernels.log_sum_exp import ACCELERATOR_LOGITS, CPU_LOGITS
from ftkit.models.description import ModelDescription
from ftkit.models.network import HEAD_TOKENS
from ftkit.models.sizes import Sizes
from ftkit.models.vision import kept_per_image_token
from ftkit.plan.footprint import Footprint, Split, footprint
from ftkit.plan.plan import Layout, Recomputation
from ftkit.runtime.world import World

_LARGE_OPTIMIZER_STATE = 2**30  # bytes
_SCAN_TENSORS = 16  # of the size of its values, in float32, that the torch form of a recurrence keeps


class _Gathering(NamedTuple):
    """Bytes of gathered weights and of the buffers that they arrive in, at three moments of a step."""

    last_block: float
    head: float
    backward: float


@dataclass(frozen=True)
class MemoryModel:
    """Formulas for a rank's memory, for one model, dtype and layout. All results are bytes, unless they say so."""

    sizes: Sizes
    layout: Layout
    element: int  # bytes of a weight or an activation
    on_accelerator: bool
    fast: bool
    parts: Footprint
    optimizer_states: int = 2
    widens: bool = False  # each matmul's operands, on a CPU without bfloat16 instructions
    dropout: bool = False
    dora: bool = False
    of_images: tuple[float, float] = (0, 0)  # the vision encoder's activations for a token; and with recomputation
    host_memory: float = math.inf  # bytes, for each rank
    routed_share: float = 1  # the tokens that this rank's experts get, against those of even routing

    @property
    def _offloaded(self) -> bool:
        return self.layout.cpu_offload and self.on_accelerator

    def weights(self, keep_gathered: bool) -> int:
        """Return the bytes of the frozen weights that a rank's device holds between steps."""
        parts, layout = self.parts, self.layout
        own = Split((parts.frozen.dense - parts.root) / layout.tp, parts.frozen.experts / layout.ep)
        shards = (layout.dense_shards, layout.expert_shards)
        held = [
            size if not gathered else 0 if self._offloaded else size / ranks
            for size, ranks, gathered in zip(own, shards, layout.gathers(keep_gathered), strict=True)
        ]
        return int(parts.root / layout.tp + sum(held))

    def gathered_each_pass(self, keep_gathered: bool) -> Split:
        """Return the bytes of the weights that FSDP all-gathers on a rank, over all the blocks."""
        parts, layout, gathers = self.parts, self.layout, self.layout.gathers(keep_gathered)
        dense = (parts.frozen.dense - parts.root - parts.towers) / layout.tp
        return Split(dense * gathers.dense, parts.frozen.experts / layout.ep * gathers.experts)

    @property
    def trained(self) -> Split:
        """The number of trainable parameters on a rank."""
        return self._own(self.parts.trained)

    def _own(self, trainable: Split) -> Split:
        # TP splits one of an adapter's two factors.
        return Split(trainable.dense * (1 + 1 / self.layout.tp) / 2, trainable.experts / self.layout.ep)

    def shards_optimizer(self, keep_gathered: bool) -> bool:
        """Return whether to shard the optimizer state: if it is large, or memory is tight. It costs a collective."""
        large = 4 * self.optimizer_states * sum(self.trained) > _LARGE_OPTIMIZER_STATE
        return self.layout.dp_replicate * self.layout.shards > 1 and (large or not keep_gathered)

    def fixed(self, keep_gathered: bool) -> int:
        """Return what is held between the forward and the backward pass, apart from activations."""
        return int(self._resting(keep_gathered) + self._gathering(keep_gathered).head)

    def per_token(self, recomputation: Recomputation) -> float:
        """Return the activations for each token of a micro-batch, in the backward pass of the last block."""
        kept, block, gradients = self._activations(recomputation)
        return kept + (block if recomputation else 0) + gradients

    def offloaded_activations(self, tokens: int) -> int:
        """Return the host memory for the blocks' inputs. torch allocates pinned memory in powers of two."""
        each = tokens * self.sizes.hidden * self.element // (self.layout.tp * self.layout.cp)
        return self.sizes.layers << (max(1, each) - 1).bit_length()

    def peak(self, tokens: int, recomputation: Recomputation, keep_gathered: bool, tile_tokens: int = 0) -> int:
        """Return a rank's memory at the worst moment of a step whose largest micro-batch has `tokens`."""
        at_once = min(1.0, (tile_tokens or tokens) * self.layout.cp / tokens)
        gathering, (kept, block, gradients) = self._gathering(keep_gathered), self._activations(recomputation, at_once)
        backward = gathering.backward + self._matrix_scratch()
        moments = (
            gathering.last_block + tokens * kept,
            gathering.head + tokens * kept + self._head(tokens / self.layout.cp),
            backward + tokens * (kept + block * bool(recomputation) + gradients),
            # In the first block, the micro-batch's gradients of all the compute copies exist.
            backward + tokens * (block + gradients) + self.element * sum(self._own(self.parts.copied)),
        )
        return int(self._resting(keep_gathered) + max(moments))

    def without_gradients(self, tokens: int, keep_gathered: bool) -> int:
        """Return a rank's memory in a forward pass over `tokens` that keeps nothing, such as a prefill."""
        block = self._activations(True)[1] * self.layout.cp  # each CP rank has tokens of its own there
        beside = self._gathering(keep_gathered).last_block + self._matrix_scratch()
        return int(self._resting(keep_gathered) + beside + tokens * block)

    def _resting(self, keep_gathered: bool) -> float:
        """Return what is held between steps: frozen weights, trainable state and the compute copies."""
        trained, ranks = self.trained, self.layout.dp_replicate * self.layout.shards
        stepped = sum(self.parts.trained) / ranks if self.shards_optimizer(keep_gathered) else sum(trained)
        with_the_optimizer = 0 if self._offloaded else sum(trained) + self.optimizer_states * stepped
        copies = self.element * sum(self._own(self.parts.copied))
        return self.weights(keep_gathered) + 4 * (sum(trained) + with_the_optimizer) + copies

    def _gathering(self, keep_gathered: bool) -> _Gathering:
        """Return what FSDP's all-gathers hold at three moments of a step."""
        parts, layout, gathers = self.parts, self.layout, self.layout.gathers(keep_gathered)
        block = Split(parts.block.dense / layout.tp * gathers.dense, parts.block.experts / layout.ep * gathers.experts)
        # Over one rank there is no buffer to arrive in.
        buffer = Split(block.dense * (layout.dense_shards > 1), block.experts * (layout.expert_shards > 1))
        # A buffer is freed only when the next has been emptied. Under TP or EP, the experts have their own.
        last = (buffer.experts or buffer.dense) if layout.tp * layout.ep > 1 else sum(buffer)
        reordered = block.experts * bool(self.sizes.experts % layout.expert_shards)  # they are cut along their rows
        arriving = sum(block) + sum(buffer)
        return _Gathering(arriving + sum(buffer) + reordered, last, arriving)

    def _activations(self, recomputation: Recomputation, at_once: float = 1) -> tuple[float, float, float]:
        """Return, for one token: what is kept for the backward pass, what one block keeps, and its gradients.

        `at_once` is the share of the tokens that a dense MLP or a norm takes at a time.
        """
        sizes, layout, element = self.sizes, self.layout, self.element
        hidden, head = sizes.hidden, sizes.head_size * sizes.attention_layers / sizes.layers
        queries, keys = sizes.heads * head, sizes.kv_heads * head
        channels, values = sizes.convolution_channels / sizes.layers, sizes.recurrent_values / sizes.layers
        # Of a gated MLP, or of all the experts that a token visits.
        inner = max(0, sizes.matmul_parameters / sizes.layers / hidden - 2 * (queries + keys + values) - channels) / 3
        routed = sizes.experts_per_token * hidden * bool(sizes.experts)
        per_expert = sizes.expert_parameters / max(1, sizes.experts) / sizes.layers / hidden / 3
        inner += (self.routed_share - 1) * sizes.experts_per_token * per_expert
        in_experts = self.routed_share * sizes.experts_per_token * per_expert  # these are not tiled
        inner = in_experts + (inner - in_experts) * at_once
        received = (self.routed_share - 1) * routed
        # A flash kernel's values are a view, which keeps the queries and keys from before their rotation too.
        attention = 2 * (queries + keys) + (queries + keys) * self.on_accelerator
        norms = (4 * at_once + element * (at_once < 1)) * self.parts.norm_widths / sizes.layers
        split = norms + element * (attention + 4 * inner + 2 * (routed + received))
        split += (recurrent := 3 * element * channels + 4 * _SCAN_TENSORS * values)
        split += self.dropout * (element + 1) * (queries + inner)
        # DoRA keeps each projection's output from before it is scaled, which a row-wise one has for all tokens.
        split += self.dora * element * (queries + 2 * keys + 2 * inner + 2 * hidden * layout.tp)
        # Attention and the MLP each gather their input under TP, and CP gathers the keys and values.
        whole = (
            (element + self.dropout) * hidden * (2 - (bool(sizes.experts) and routed > hidden) * (1 - 1 / layout.tp))
        )
        block = (split / layout.tp + whole) / layout.cp + (layout.cp > 1) * element * 2 * keys / layout.tp
        share = element / layout.tp / layout.cp
        inputs, products = hidden * share, (queries + 2 * keys + 2 * inner + 2 * hidden + 3 * routed) * share
        kept = {
            False: block,
            "selective": inputs + products,
            True: inputs,
            "offload": inputs * (2 / sizes.layers if self.on_accelerator else 1),  # one in use, and one on its way
        }
        gradients = (1.5 * inner + 2 * hidden + 3 * routed) * share * (3 if self.widens else 1)
        # So far a block is the average one. What is recomputed at a time is the heaviest.
        block += recurrent * (sizes.layers / max(1, sizes.recurrent_layers) - 1) / layout.tp
        gradients += recurrent * sizes.layers / max(1, sizes.recurrent_layers) / layout.tp / 8
        return kept[recomputation] * sizes.layers + self.of_images[bool(recomputation)] * share, block, gradients

    def _head(self, tokens: float) -> float:
        """Return the memory of the output head and the loss: all the logits, or on the fast path a slice of them."""
        sizes, layout = self.sizes, self.layout
        if sizes.outputs:  # a classifier: the last hidden states, and their gradient
            return self.element * self.parts.trained_ends + tokens * (4 + 2 * self.element) * sizes.hidden
        if not self.fast:
            return tokens * sizes.vocabulary * (self.element + 12)
        logits = min(tokens * sizes.vocabulary / layout.tp, ACCELERATOR_LOGITS if self.on_accelerator else CPU_LOGITS)
        gradient = self.element * self.parts.trained_ends / layout.tp
        states = tokens * (4 + 2 * self.element) + min(tokens, HEAD_TOKENS) * 4 / layout.tp
        return gradient + logits * (8 + self.element) + states * sizes.hidden

    def _matrix_scratch(self) -> float:
        """Return the scratch for one matrix that is dequantised or upcast for each use."""
        largest, unpacked = self.parts.largest_matrix, self.element * self.parts.quantised
        dense = largest.dense / self.layout.tp * (unpacked + 4 * self.widens)
        return max(dense, largest.experts / self.layout.ep * unpacked)


def memory_model(
    config: Config,
    model: ModelDescription,
    targets: Targets,
    layout: Layout,
    dtype: torch.dtype,
    fast: bool,
    world: World,
    image_share: float = 0.0,
) -> MemoryModel:
    """Build the `MemoryModel` of a run on one layout. `image_share` is the share of image tokens in an example."""
    learns = any(path in targets.linears or targets.trains_whole(path) for path in model.candidates.vision)
    kept = [image_share and image_share * kept_per_image_token(model.config, learns, each) for each in (False, True)]
    on_accelerator = world.device.type != "cpu"
    return MemoryModel(
        model.sizes,
        layout,
        dtype.itemsize,
        on_accelerator,
        fast,
        parts=footprint(config, model, targets, dtype, fast),
        optimizer_states=2 if config.optimizer.name == "adamw" else 0,
        widens=dtype == torch.bfloat16 and not on_accelerator and not world.fast_bfloat16,
        dropout=config.lora.dropout > 0,
        dora=config.lora.use_dora,
        host_memory=world.host_memory,
        of_images=(kept[0], kept[1]),
    )
