"""Decode: one new token for each of the first slots of the KV cache.

Nothing here reads a value on the host, and shapes depend only on the numbers of rows and of keys. So a step can be
captured as a CUDA graph.
"""

import torch
from torch import Tensor, nn

from ftkit.generation.kv_cache import KVCache
from ftkit.kernels.attention.inputs import MaskPattern, ScoreOptions
from ftkit.models.context import RecurrentState


class DecodeStep:
    """The `Cache` of one decode pass. Row i is slot i, and its token has the index `positions[i]` in its sequence."""

    def __init__(self, cache: KVCache, positions: Tensor, keys: int) -> None:
        """`keys` is how many places of each slot are read, which must reach every row's new token."""
        self._cache, self._positions, self._keys, self._rows = cache, positions, keys, len(positions)
        self._new = (torch.arange(self._rows, device=positions.device), positions - cache.prefix_length)
        self._masks: dict[MaskPattern, Tensor] = {}

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, pattern: MaskPattern, scores: ScoreOptions
    ) -> Tensor:
        """Take [1, heads, rows, size] each, and return [1, rows, heads, size]."""
        cache, rows, shared = self._cache, self._rows, self._cache.prefix_length
        keys, values = cache.keys_and_values(layer, key, value)
        keys[self._new[0], :, self._new[1]] = key[0].transpose(0, 1)
        values[self._new[0], :, self._new[1]] = value[0].transpose(0, 1)
        keys, values = keys[:rows, :, : self._keys], values[:rows, :, : self._keys]

        # The query heads that share a key head are the rows of its matmul: [rows, key heads, group, ...].
        grouped = query[0].transpose(0, 1).unflatten(1, (keys.shape[1], -1))
        logits = _float32_product(grouped, keys.mT)
        if shared:
            logits = torch.cat([_with_prefix(grouped, cache.prefix[layer][0].mT), logits], -1)
        if scores.softcap is None:
            logits = torch.add(self._mask(pattern), logits, alpha=scores.scale)
        else:
            logits = (logits * (scores.scale / scores.softcap)).tanh_().mul_(scores.softcap).add_(self._mask(pattern))
        if scores.sinks is not None:  # one more column, which takes probability and has no value
            sinks = scores.sinks.float().view(1, *logits.shape[1:3], 1)
            logits = torch.cat([logits, sinks.expand(rows, -1, -1, -1)], -1)
        weights = logits.softmax(-1)

        output = _float32_product(weights[..., shared : shared + self._keys], values)
        if shared:
            output += _with_prefix(weights[..., :shared], cache.prefix[layer][1])
        return output.to(value.dtype).flatten(1, 2)[None]

    def _mask(self, pattern: MaskPattern) -> Tensor:
        """0 where a row may see a key and -inf elsewhere, [rows, 1, 1, prefix and own keys]."""
        if pattern not in self._masks:
            own = self._positions[:, None, None, None]
            others = torch.arange(self._cache.prefix_length + self._keys, device=own.device)
            hidden = others > own
            if pattern.window:
                hidden |= others <= own - pattern.window
            if pattern.chunk:
                hidden |= others < own - own % pattern.chunk
            self._masks[pattern] = torch.zeros_like(hidden, dtype=torch.float32).masked_fill_(hidden, -torch.inf)
        return self._masks[pattern]

    def load(self, layer: nn.Module, empty: RecurrentState) -> RecurrentState:
        return self._cache.states[layer].map(lambda each: each[: self._rows])

    def store(self, layer: nn.Module, state: RecurrentState) -> None:
        """The recurrence's one-token form has updated its own state in place."""
        self._cache.states[layer].convolution[: self._rows] = state.convolution


def _with_prefix(rows: Tensor, shared: Tensor) -> Tensor:
    """Multiply [rows, heads, group, n] by [1, heads, n, m], reading `shared` once for all the rows."""
    product = _float32_product(rows.transpose(0, 1).flatten(1, 2)[None], shared)
    return product[0].unflatten(1, (len(rows), -1)).transpose(0, 1)


def _float32_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` over two batch axes, with a float32 result as in a fused kernel. `right` is the large one."""
    batch, right = left.shape[:2], right.flatten(0, 1)
    if right.is_cuda and right.dtype != torch.float32:
        return torch.bmm(left.to(right.dtype).flatten(0, 1), right, out_dtype=torch.float32).unflatten(0, batch)
    return torch.bmm(left.float().flatten(0, 1), right.float()).unflatten(0, batch)
