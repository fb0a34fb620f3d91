"""A quick estimate of a rank's memory, from the model's sizes."""

from dataclasses import dataclass

from ftkit.models.description import Sizes
from ftkit.plan.plan import Layout, Recomputation

# What a block keeps for its backward pass, relative to the inputs and outputs of its matrices.
_KEPT, _KEPT_SELECTIVELY = 1.15, 0.55
_WORKSPACE = 2**30  # an accelerator's logits, kernels and communication buffers


@dataclass(frozen=True)
class MemoryModel:
    sizes: Sizes
    layout: Layout
    element: int  # bytes of a weight or an activation
    lora_rank: int
    on_accelerator: bool
    fast: bool

    @property
    def shard(self) -> int:
        """The base weights that a rank holds between steps."""
        offloaded = self.layout.cpu_offload and self.on_accelerator
        return 0 if offloaded else self.sizes.parameters * self.element // self.layout.shards

    @property
    def gathered(self) -> int:
        """All the base weights that a rank computes with."""
        dense = self.sizes.parameters - self.sizes.expert_parameters
        return (dense // self.layout.tp + self.sizes.expert_parameters // self.layout.ep) * self.element

    def fixed(self, keep_gathered: bool) -> int:
        """Everything but activations."""
        sizes, layout = self.sizes, self.layout
        block = sizes.largest_block * self.gathered // sizes.parameters
        # The block that runs, the next one, and the buffer that it arrives in.
        in_use = sizes.embedding_parameters * self.element // layout.tp + 3 * block
        if self.fast and layout.dp_shard * layout.cp == 1 and not layout.cpu_offload:
            in_use = 3 * block if sizes.experts and layout.ep < layout.tp else 0  # the others are read in place
        adapters = self.lora_rank * sizes.adapter_widths
        trained = adapters * 16 // layout.shards + adapters * 4 // min(
            layout.tp, layout.ep if sizes.experts else layout.tp
        )
        weights = self.shard + (self.gathered + block if keep_gathered else in_use)
        return weights + trained + _WORKSPACE * self.on_accelerator

    def per_token(self, recomputation: Recomputation) -> float:
        """For each token of a micro-batch."""
        sizes, layout = self.sizes, self.layout
        block_inputs = sizes.layers * sizes.hidden / layout.tp
        gathered_inputs = 2 * sizes.layers * sizes.hidden if layout.tp > 1 else 0
        whole = _KEPT * sizes.projection_widths / layout.tp + gathered_inputs
        one_block = whole / sizes.layers
        kept = {
            False: whole + one_block,
            "selective": _KEPT_SELECTIVELY * sizes.projection_widths / layout.tp + block_inputs + 2 * one_block,
            True: block_inputs + 2 * one_block,
            "offload": 2 * one_block + (0 if self.on_accelerator else block_inputs),
        }[recomputation]
        head = 12 * sizes.hidden if self.fast else 14 * sizes.vocabulary
        return (kept * self.element + head) / layout.cp
