"""What the layers need to know of one micro-batch, and the one interface through which they keep state."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from ftkit.kernels.attention.inputs import MaskPattern, ScoreOptions
from ftkit.kernels.short_convolution import Windows
from ftkit.runtime.collectives import Group


class RecurrentState(NamedTuple):
    """What a recurrent layer remembers of some sequences."""

    convolution: Tensor  # [sequences, width - 1, channels]: its convolution's last inputs
    recurrent: Tensor | None  # [sequences, heads, key size, value size], in float32; None for a mere convolution

    def map(self, function: Callable[[Tensor], Tensor]) -> "RecurrentState":
        return RecurrentState(function(self.convolution), None if self.recurrent is None else function(self.recurrent))


class Cache(Protocol):
    """The state of every layer between forward passes, as in decoding. Training passes have none.

    Each root of a micro-batch's forest continues a sequence that the cache knows, or begins one.
    """

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, pattern: MaskPattern, scores: ScoreOptions
    ) -> Tensor:
        """Add the micro-batch's keys and values to the layer's KV cache, and attend to all that each query may see."""

    def load(self, layer: nn.Module, empty: RecurrentState) -> RecurrentState:
        """Return the state that each root starts from. `empty` is that of one sequence with no tokens yet."""

    def store(self, layer: nn.Module, state: RecurrentState) -> None:
        """Take the state at the end of each segment."""


@dataclass
class Context:
    """The layout of one micro-batch. It travels down the model as the keyword argument `ftkit_context`."""

    attend: list[Callable[..., Tensor]]  # a backend's, for each kind of attention layer
    views: list[Any]  # what that backend has prepared
    positions: Tensor  # [tokens], within each example
    cp: Group
    tp: Group
    rotation: Tensor | None = None  # [tokens, size / 2, 2]: cosines and sines, for layers whose rule rotates
    windows: dict[int, Windows] = field(default_factory=dict)  # for each width of convolution
    scan: Callable[..., tuple[Tensor, Tensor | None]] | None = None  # the recurrence's kernel, with its layout bound
    cache: Cache | None = None
