"""The KV cache of a batch of sequences, with the states of the recurrent layers.

Each sequence has a slot, and a slot's tokens lie together, so decoding reads the cache in place. A prefix that all the
sequences share is held once, and all their queries read it in one matmul.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ftkit.models.context import RecurrentState
from ftkit.runtime.device import to_device

_GRANULARITY = 32  # tokens


class KVCache:
    """Storage only: `Prefill` and `DecodeStep` read and write it. A layer's tensors are made on its first call."""

    def __init__(self, slots: int, max_tokens: int, growth: float, device: torch.device) -> None:
        """A slot holds up to `max_tokens` after the prefix, and grows by the factor `growth` when it is full."""
        self.slots, self.device, self._max_tokens, self._growth = slots, device, max_tokens, growth
        self.capacity = 0  # tokens that each slot has room for now
        self.prefix_length = 0
        self.prefix: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # keys and values, [1, heads, prefix_length, size]
        self.prefix_states: dict[nn.Module, RecurrentState] = {}
        self._keys_and_values: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self.states: dict[nn.Module, RecurrentState] = {}  # with a row for each slot

    def keys_and_values(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return a layer's cache, [slots, heads, capacity, size] each. `key` and `value` are [1, heads, any, size]."""
        if layer not in self._keys_and_values:
            self._keys_and_values[layer] = (self._zeros(key), self._zeros(value))
        return self._keys_and_values[layer]

    def reserve(self, tokens: int) -> bool:
        """Make room for this many tokens in each slot. Returns whether the tensors were replaced."""
        if tokens <= self.capacity:
            return False
        wanted = -(-int(tokens * self._growth) // _GRANULARITY) * _GRANULARITY
        before, self.capacity = self.capacity, max(tokens, min(self._max_tokens, wanted))
        for layer, old in self._keys_and_values.items():  # one layer at a time exists twice
            new = self._keys_and_values[layer] = (self._zeros(old[0]), self._zeros(old[1]))
            for target, source in zip(new, old, strict=True):
                target[:, :, :before] = source
        return True

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy whole slots, to close the gaps that finished sequences leave."""
        from_slots, to_slots = to_device(torch.tensor([sources, targets]), self.device)
        for tensor in self._by_slot():
            tensor.index_copy_(0, to_slots, tensor.index_select(0, from_slots))

    def _by_slot(self) -> Iterator[Tensor]:
        pairs = (*self._keys_and_values.values(), *self.states.values())
        return (tensor for pair in pairs for tensor in pair if tensor is not None)

    def _zeros(self, like: Tensor) -> Tensor:
        """Masked places still enter the matmuls, so they must be finite."""
        return like.new_zeros(self.slots, like.shape[1], self.capacity, like.shape[3])
