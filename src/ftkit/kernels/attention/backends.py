"""The table of attention backends, and what each can do. All of them take windows, chunks and shared prefixes."""

import importlib.util
from dataclasses import dataclass
from types import ModuleType

import torch

from ftkit.kernels.attention import eager, flash, flex, sdpa

WIDEST_FUSED_HEAD = 256  # that flash and flex have a kernel for
IMAGE_MASK = "mask for bidirectional attention within an image"  # a feature


@dataclass(frozen=True)
class Backend:
    """One backend's module and its limits, which the planner, the self-check and `ftkit doctor` read."""

    # It has `prepare(inputs, pattern)` and `attend(query, key, value, metadata, scores)`. As in transformers, `attend`
    # takes [1, heads, tokens, size] and returns [1, tokens, heads, size].
    kernel: ModuleType
    features: frozenset[str]
    devices: tuple[str, ...] | None = None  # None is any
    float32: bool = True
    largest_head: int | None = None
    compiles: bool = True  # with no new graph for a new mix of lengths
    cuda_graphs: bool = False
    needs_fixed_sizes: bool = False
    needs_triton: bool = False

    def obstacle(
        self, device: torch.device, dtype: str, features: frozenset[str], head_size: int, elsewhere: bool = False
    ) -> str | None:
        """Return why it cannot run a model with these features here, or None.

        With `elsewhere`, the run is planned for another machine, so this one's packages do not count.
        """
        if self.devices is not None and device.type not in self.devices:
            return f"it trains only on {' or '.join(self.devices)}"
        if dtype == "float32" and not self.float32:
            return "it has no float32 kernel"
        if missing := features - self.features:
            return f"it has no {' and no '.join(sorted(missing))}"
        if self.largest_head is not None and (head_size > self.largest_head or head_size % 8 or head_size < 16):
            return f"it has no kernel for heads of size {head_size}"
        if self.needs_triton and not elsewhere and importlib.util.find_spec("triton") is None:
            return "it needs Triton"
        return None


BACKENDS = {
    "flash": Backend(
        flash,
        frozenset({"softcap", "dropout"} if flash.HAS_FLASH_ATTN else ()),
        devices=("cuda",),
        float32=False,
        largest_head=WIDEST_FUSED_HEAD,
        cuda_graphs=True,
    ),
    "flex": Backend(
        flex,
        frozenset({"softcap", "sinks", IMAGE_MASK}),
        devices=("cuda", "xpu"),
        largest_head=WIDEST_FUSED_HEAD,
        cuda_graphs=True,
        needs_fixed_sizes=True,
        needs_triton=True,
    ),
    "sdpa": Backend(sdpa, frozenset({"dropout", IMAGE_MASK}), compiles=False),
    "eager": Backend(eager, frozenset({"softcap", "sinks", "dropout", IMAGE_MASK})),
}


def fastest_first(device: torch.device) -> tuple[str, ...]:
    """Return the backends' names in the order in which `auto` tries them on this device."""
    return ("eager", "sdpa") if device.type == "cpu" else tuple(BACKENDS)
