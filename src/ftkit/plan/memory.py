"""A quick estimate of a rank's tensor memory. A test holds it close to the trace of `ftkit plan`."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ftkit.adapters.targets import Targets
from ftkit.config.schema import Config
from ftkit.models.description import ModelDescription, Sizes
from ftkit.models.log_sum_exp import ACCELERATOR_LOGITS, CPU_LOGITS
from ftkit.models.vision import kept_per_image_token
from ftkit.plan.footprint import Footprint, Split, footprint, rough_footprint
from ftkit.plan.plan import Layout, Recomputation
from ftkit.runtime.world import World


class _Copies(NamedTuple):
    """Bytes of gathered weights and of the buffers that they arrive in: those that stay, and the others by moment."""

    staying: float
    first_gather: float
    last_gather: float
    head: float
    backward: float


@dataclass(frozen=True)
class MemoryModel:
    sizes: Sizes
    layout: Layout
    element: int  # bytes of a weight or an activation
    lora_rank: int
    on_accelerator: bool
    fast: bool
    counted: Footprint | None = None
    optimizer_states: int = 2
    widens: bool = False  # each matmul's operands, on a CPU without bfloat16 instructions
    dropout: bool = False
    dora: bool = False
    of_images: tuple[float, float] = (0, 0)  # the vision encoder's activations for a token; and with recomputation

    @functools.cached_property
    def _parts(self) -> Footprint:
        return self.counted or rough_footprint(self.sizes, self.element, self.lora_rank)

    @property
    def _offloaded(self) -> bool:
        return self.layout.cpu_offload and self.on_accelerator

    @property
    def shard(self) -> int:
        """The base weights that a rank holds between steps."""
        return 0 if self._offloaded else int(sum(self._parts.frozen)) // self.layout.shards

    @property
    def gathered(self) -> int:
        """All the base weights that a rank computes with."""
        return int(self._parts.frozen.over(self.layout.tp, self.layout.ep) - self._parts.towers / self.layout.tp)

    def fixed(self, keep_gathered: bool, accumulating: bool = True) -> int:
        """What is held between the forward and the backward pass, but for activations."""
        copies = self._copies(keep_gathered)
        return int(self.shard + self._trained(accumulating) + copies.staying + copies.head)

    def per_token(self, recomputation: Recomputation) -> float:
        """For each token of a micro-batch, in the backward pass of the last block."""
        kept, block, gradients = self._activations(recomputation)
        return kept + (block if recomputation else 0) + gradients

    def peak(self, tokens: int, recomputation: Recomputation, keep_gathered: bool, accumulating: bool = True) -> int:
        """`accumulating` is whether the step has more than one micro-batch."""
        copies, kept = self._copies(keep_gathered), tokens * self._activations(recomputation)[0]
        moments = (
            copies.first_gather,
            copies.last_gather + kept,
            copies.head + kept + self._head(tokens / self.layout.cp),
            copies.backward + tokens * self.per_token(recomputation) + self._matrix_scratch(),
        )
        return int(self.shard + self._trained(accumulating) + copies.staying + max(moments))

    def _trained(self, accumulating: bool) -> float:
        """In float32: shards with their optimizer state, and gradients, which are whole until a step's last pass."""
        trained, layout = self._parts.trained, self.layout
        # TP splits one of an adapter's two factors.
        own = trained.dense * (1 + 1 / layout.tp) / 2 + trained.experts / layout.ep
        shards = 0 if self._offloaded else sum(trained) / layout.shards
        return 4 * (shards * (1 + self.optimizer_states) + (own if accumulating else shards))

    def _copies(self, keep_gathered: bool) -> _Copies:
        parts, layout = self._parts, self.layout
        dense_ranks, expert_ranks = layout.dp_shard * layout.cp, layout.shards // layout.ep
        # Over one rank there is no buffer to arrive in, and the fast path reads frozen weights where they lie.
        copied = Split(*(ranks > 1 or layout.cpu_offload or not self.fast for ranks in (dense_ranks, expert_ranks)))
        block = Split(parts.block.dense / layout.tp * copied.dense, parts.block.experts / layout.ep * copied.experts)
        buffer = Split(block.dense * (dense_ranks > 1), block.experts * (expert_ranks > 1))
        # A buffer is freed only when the next has been emptied. Under TP or EP, the experts have their own.
        apart = layout.tp * layout.ep > 1
        previous, last = (0, buffer.experts or buffer.dense) if apart and buffer.experts else (sum(buffer),) * 2
        reordered = block.experts * bool(self.sizes.experts % expert_ranks)  # they are cut along their rows
        root = parts.root / layout.tp * copied.dense
        if keep_gathered:
            whole = Split((parts.frozen.dense - parts.towers) * copied.dense, parts.frozen.experts * copied.experts)
            staying = whole.over(layout.tp, layout.ep) + self.element * parts.trained.over(layout.tp, layout.ep)
            return _Copies(staying, 0, sum(buffer) + previous + reordered, last, 0)
        arriving = sum(block) + sum(buffer)
        first = root * (dense_ranks > 1) + (block.dense + buffer.dense if apart else arriving + reordered)
        return _Copies(root, first, arriving + previous + reordered, last, arriving)

    def _activations(self, recomputation: Recomputation) -> tuple[float, float, float]:
        """Bytes for a token: kept until the backward pass; all that one block keeps; that block's gradients."""
        sizes, layout, element = self.sizes, self.layout, self.element
        hidden, queries, keys = sizes.hidden, sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size
        # Of a gated MLP, or of all the experts that a token visits.
        inner = max(0, sizes.matmul_parameters / sizes.layers / hidden - 2 * (queries + keys)) / 3
        routed = sizes.experts_per_token * hidden * bool(sizes.experts)
        # A flash kernel's values are a view, which keeps the queries and keys from before their rotation too.
        attention = 2 * (queries + keys) + (queries + keys) * self.on_accelerator
        split = 4 * self._parts.norm_widths / sizes.layers + element * (attention + 4 * inner + 2 * routed)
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
            "offload": inputs * (not self.on_accelerator),
        }
        gradients = (1.5 * inner + 2 * hidden) * share * (3 if self.widens else 1)
        return kept[recomputation] * sizes.layers + self.of_images[bool(recomputation)] * share, block, gradients

    def _head(self, tokens: float) -> float:
        sizes, layout = self.sizes, self.layout
        if not self.fast:
            return tokens * sizes.vocabulary * (self.element + 12)
        logits = min(tokens * sizes.vocabulary / layout.tp, ACCELERATOR_LOGITS if self.on_accelerator else CPU_LOGITS)
        gradient = 4 * self._parts.trained_ends / layout.tp
        return gradient + logits * (8 + self.element) + tokens * sizes.hidden * (4 + 4 / layout.tp + 2 * self.element)

    def _matrix_scratch(self) -> float:
        """A matrix that is stored narrower than it is multiplied is widened for each use."""
        largest, unpacked = self._parts.largest_matrix, self.element * self._parts.quantised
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
    learns = any(path in targets.linears or targets.trains_whole(path) for path in model.candidates.vision)
    kept = [image_share and image_share * kept_per_image_token(model.config, learns, each) for each in (False, True)]
    on_accelerator = world.device.type != "cpu"
    return MemoryModel(
        model.sizes,
        layout,
        dtype.itemsize,
        config.lora.rank,
        on_accelerator,
        fast,
        counted=footprint(config, model, targets, dtype, fast),
        optimizer_states=2 if config.optimizer.name == "adamw" else 0,
        widens=dtype == torch.bfloat16 and not on_accelerator and not world.fast_bfloat16,
        dropout=config.lora.dropout > 0,
        dora=config.lora.use_dora,
        of_images=(kept[0], kept[1]),
    )
