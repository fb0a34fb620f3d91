"""What all recurrent layers share: projections, a short convolution, perhaps a recurrence, and an output projection."""

import abc
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ftkit.kernels.short_convolution import Windows, convolve
from ftkit.models.context import Context, RecurrentState
from ftkit.models.families import Style
from ftkit.runtime.collectives import Group

# What `project` hands to the recurrence: query, key, value, log-decay and beta, as `linear_attention.scan` takes them.
ScanInputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]


class RecurrentLayer(nn.Module, abc.ABC):
    """Takes over a transformers layer's parameters and children, under the same names and with the same call.

    Its state starts afresh at each packed example, and a branch of a shared prefix starts from its parent's.
    """

    # The sets of names by which a transformers layer is recognised: all its children and its own parameters.
    PARTS: ClassVar[tuple[set[str], ...]]
    CONVOLUTION: ClassVar[str] = "conv1d"
    # The recurrence has a loop whose length changes, so compile takes the work before it and after it.
    COMPILED: ClassVar[tuple[str, ...]] = ("project", "finish")

    def __init__(self, original: Any) -> None:
        super().__init__()
        for name, part in (*original.named_children(), *original.named_parameters(recurse=False)):
            setattr(self, name, part)
        self.channels, _, self.width = getattr(original, self.CONVOLUTION).weight.shape
        self.heads_over = Group()  # tensor parallelism sets this
        self.channel_sections = [self.channels]  # the parts of the convolution's channels, each cut by heads
        self.state_shape: tuple[int, int, int] | None = None  # heads, key size and value size of the recurrence

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if {name for name, _ in (*module.named_children(), *own)} not in cls.PARTS:
            return False
        conv = getattr(module, cls.CONVOLUTION)
        return type(conv) is nn.Conv1d and conv.groups == conv.in_channels and conv.dilation == (1,)

    @abc.abstractmethod
    def tensor_styles(self, ranks: int) -> dict[str, tuple[Style, list[int]]] | None:
        """Return how TP cuts each projection, with its outputs' widths, or None if the heads do not divide."""

    @abc.abstractmethod
    def project(self, hidden: Tensor, windows: Windows, history: Tensor | None) -> tuple[Any, ...]:
        """Run what comes before the recurrence on [1, tokens, hidden].

        It returns `ScanInputs` or None, the convolution's new history, and what `finish` takes.
        """

    @abc.abstractmethod
    def finish(self, *tensors: Tensor) -> Tensor:
        """Turn the recurrence's output, if any, and the rest of `project`'s results into [1, tokens, hidden]."""

    def forward(self, hidden_states: Tensor, *, ftkit_context: Context | None = None, **_: Any) -> Tensor:
        """Run the layer on [1, tokens, hidden], from and into the cache's state if there is a cache."""
        if (context := ftkit_context) is None:
            raise NotImplementedError("its blocks hand no keyword arguments on to their recurrent layers")
        history, initial = (
            (None, None) if context.cache is None else context.cache.load(self, self._empty(hidden_states))
        )
        inputs, history, *rest = self.project(hidden_states, context.windows[self.width], history)
        final = None
        if inputs is not None:
            assert context.scan is not None
            output, final = context.scan(*inputs, initial=initial)
            rest = [output[None], *rest]
        if context.cache is not None:
            context.cache.store(self, RecurrentState(history, final))
        return self.finish(*rest)

    def _empty(self, like: Tensor) -> RecurrentState:
        ranks, recurrent = self.heads_over.size, None
        if self.state_shape is not None:
            heads, *sizes = self.state_shape
            recurrent = like.new_zeros(1, heads // ranks, *sizes, dtype=torch.float32)
        return RecurrentState(like.new_zeros(1, self.width - 1, self.channels // ranks), recurrent)

    def _convolve(self, inputs: Tensor, windows: Windows, history: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Convolve this rank's channels, [tokens, channels]. It also returns the new history."""
        conv = getattr(self, self.CONVOLUTION)
        bias = None if conv.bias is None else self._own(conv.bias, self.channel_sections)
        return convolve(inputs, self._own(conv.weight, self.channel_sections).squeeze(1), bias, windows, history)

    def _own(self, whole: Tensor, sections: list[int] | None = None) -> Tensor:
        """Return this rank's rows of a small parameter that TP leaves whole."""
        if self.heads_over.size == 1:
            return whole
        parts = whole.split(sections or whole.shape[0])
        return torch.cat([part.chunk(self.heads_over.size)[self.heads_over.rank] for part in parts])

    def _local(self, widths: list[int]) -> list[int]:
        return [width // self.heads_over.size for width in widths]
