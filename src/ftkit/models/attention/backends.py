"""What each attention backend can do. All of them take windows, chunks and forests."""

import importlib.util
from dataclasses import dataclass
from types import ModuleType

import torch

from ftkit.models.attention import eager, flash, flex, sdpa


@dataclass(frozen=True)
class Backend:
    kernel: ModuleType  # has `prepare(situation, reach)` and `attend(query, key, value, view, scores)`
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
        largest_head=256,
        cuda_graphs=True,
    ),
    "flex": Backend(
        flex,
        frozenset({"softcap", "sinks"}),
        devices=("cuda", "xpu"),
        largest_head=256,
        cuda_graphs=True,
        needs_fixed_sizes=True,
        needs_triton=True,
    ),
    "sdpa": Backend(sdpa, frozenset({"dropout"}), compiles=False),
    "eager": Backend(eager, frozenset({"softcap", "sinks", "dropout"})),
}


def fastest_first(device: torch.device) -> tuple[str, ...]:
    return ("eager", "sdpa") if device.type == "cpu" else tuple(BACKENDS)
