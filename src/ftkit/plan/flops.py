"""The floating-point operations that LoRA needs: no gradient for frozen weights, no recomputation, no padding."""

from typing import NamedTuple

from ftkit.batch import Batch
from ftkit.models.sizes import Sizes


class Flops(NamedTuple):
    """A model's FLOPs for each token, each label and each pair of a query and a key, forward and backward."""

    per_token: float = 0
    per_label: float = 0
    per_pair: float = 0  # of a query and a key
    furthest: int | None = None  # keys that a query sees in a local layer
    local_layers: float = 0  # their share of the layers

    def of(self, batch: Batch) -> float:
        """Return the FLOPs that a micro-batch needs."""
        seen = batch.position_ids[: len(batch.position_ids) - batch.padding].numpy() + 1
        pairs = (1 - self.local_layers) * seen.sum() + self.local_layers * seen.clip(1, self.furthest).sum()
        return float(self.per_token * len(seen) + self.per_label * len(batch.labels) + self.per_pair * pairs)


def needed_flops(sizes: Sizes, lora_rank: int, adapted: float) -> Flops:
    """Count a model's FLOPs under LoRA. `adapted` is the share of the projections that have an adapter."""
    return Flops(
        per_token=4 * sizes.matmul_parameters + 6 * lora_rank * sizes.projection_widths * adapted,
        per_label=0 if sizes.outputs else 4 * sizes.hidden * sizes.vocabulary,
        per_pair=12 * sizes.attention_layers * sizes.heads * sizes.head_size,
        furthest=sizes.window,
        local_layers=sizes.local_layers / max(1, sizes.attention_layers),
    )
