"""Prefill: one packed forward pass over some prompts, which fills their slots of the KV cache.

It is a training micro-batch without gradients, on the run's own attention kernel. What prompts have in common is
computed once, and then copied to each one's slot.
"""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ftkit.batch import Batch, Forest, Segment, TokenShare
from ftkit.data.batching.packing import Packing, pack
from ftkit.data.example import Example
from ftkit.data.images.image import Image
from ftkit.generation.kv_cache import KVCache
from ftkit.kernels.attention.backends import BACKENDS, IMAGE_MASK
from ftkit.kernels.attention.inputs import AttentionInputs, MaskPattern, ScoreOptions
from ftkit.models.context import RecurrentState
from ftkit.models.network import Network, Outputs
from ftkit.runtime.device import to_device

Prompt = tuple[Sequence[int], Sequence[Image]]


class Prefill:
    """The `Cache` of one prefill pass. The `prompts` are what follows the cache's prefix, and go to `slots`.

    Without `slots`, the one prompt becomes the cache's prefix.
    """

    def __init__(self, network: Network, cache: KVCache, prompts: Sequence[Prompt], slots: Sequence[int] = ()) -> None:
        self._network, self._cache, self._is_prefix = network, cache, not slots
        self._views: dict[tuple[MaskPattern, int], Any] = {}
        self._longest = cache.prefix_length + max(2, *(len(tokens) for tokens, _ in prompts))
        self._batch = batch = _packed(prompts, cache.prefix_length, network.tp.size)
        lengths = np.array(batch.label_counts)
        last = batch.label_positions[lengths.cumsum() - 1]
        ending_at = {segment.stop - 1: index for index, segment in enumerate(batch.forest.segments)}

        def send(values: Any) -> Tensor:
            return to_device(torch.as_tensor(values, dtype=torch.long), network.device)

        # For each token of each prompt: its place in the micro-batch, its slot, and its place in that slot.
        self._sources = send(batch.label_positions)
        self._targets = (send(np.repeat(slots or 0, lengths)), send(np.concatenate([*map(np.arange, lengths)])))
        self._slots, self._last_segments = send(slots), send([ending_at[place] for place in last.tolist()])
        self._distinct_last, self._repeats = map(send, last.unique(return_inverse=True))

    def run(self) -> Tensor:
        """Run the pass. Returns the logits after each prompt, [prompts, vocabulary]."""
        logits = self._network(self._batch, self._last_logits, self)
        if self._is_prefix:
            self._cache.prefix_length = len(self._sources)
        return logits

    def _last_logits(self, outputs: Outputs, _: Batch) -> Tensor:
        return self._network.logits(outputs.hidden[self._distinct_last])[self._repeats]

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, pattern: MaskPattern, scores: ScoreOptions
    ) -> Tensor:
        cache = self._cache
        if self._is_prefix:
            cache.prefix[layer] = (key[:, :, self._sources], value[:, :, self._sources])
        else:
            for stored, new in zip(cache.keys_and_values(layer, key, value), (key, value), strict=True):
                stored[self._targets[0], :, self._targets[1]] = new[0].transpose(0, 1)[self._sources]
        if cache.prefix_length:
            key, value = (torch.cat(parts, 2) for parts in zip(cache.prefix[layer], (key, value), strict=True))
        assert self._network.fast is not None
        kind: Any = layer.ftkit_rule
        backend = BACKENDS[self._network.fast.attention[kind.view][1]]
        # With fixed sizes, each pass would compile. A backend that was chosen for text may have no mask for images.
        lacks_mask = pattern.bidirectional_images and self._batch.image_runs and IMAGE_MASK not in backend.features
        kernel = (BACKENDS["eager"] if backend.needs_fixed_sizes or lacks_mask else backend).kernel
        if (pattern, kind.view) not in self._views:
            self._views[pattern, kind.view] = kernel.prepare(self._attention_inputs(), pattern)
        return kernel.attend(query, key, value, self._views[pattern, kind.view], scores)

    def _attention_inputs(self) -> AttentionInputs:
        """The micro-batch's forest below one root, the prefix, whose tokens are keys and no queries."""
        batch, shift = self._batch, self._cache.prefix_length
        forest, positions = batch.forest, batch.position_ids
        if shift:
            moved = (Segment(a + shift, b + shift, 0 if up is None else up + 1) for a, b, up in forest.segments)
            forest, positions = Forest((Segment(0, shift, None), *moved)), torch.cat([torch.arange(shift), positions])
        queries = TokenShare((range(shift, len(positions)),))
        device, dtype = self._network.device, self._network.dtype
        # Prompts with images have no common prefix, so their runs need no shift.
        return AttentionInputs(forest, positions, queries, device, dtype, self._longest, images=batch.image_runs)

    def load(self, layer: nn.Module, empty: RecurrentState) -> RecurrentState:
        roots = sum(segment.parent is None for segment in self._batch.forest.segments)
        return self._cache.prefix_states.get(layer, empty).map(lambda each: each.expand(roots, *each.shape[1:]))

    def store(self, layer: nn.Module, state: RecurrentState) -> None:
        cache, final = self._cache, state.map(lambda each: each[self._last_segments])
        if self._is_prefix:
            cache.prefix_states[layer] = final
            return
        if layer not in cache.states:
            cache.states[layer] = final.map(lambda each: each.new_zeros(cache.slots, *each.shape[1:]))
        for stored, new in zip(cache.states[layer], final, strict=True):
            if stored is not None and new is not None:
                stored.index_copy_(0, self._slots, new)


def _packed(prompts: Sequence[Prompt], first_position: int, multiple: int) -> Batch:
    """Pack prompts so that each ends with a segment, and `label_positions` has the places of all their tokens."""
    arrays = ((np.array(tokens, np.int64), tuple(images)) for tokens, images in prompts)
    examples = {index: Example(ids, ids, images=images) for index, (ids, images) in enumerate(arrays)}
    batch = pack(examples, Packing(0, share_prefixes=True, multiple=multiple, causal=False))
    batch.position_ids[: len(batch.input_ids) - batch.padding] += first_position
    ends = batch.label_positions[np.cumsum(batch.label_counts) - 1] + 1
    return dataclasses.replace(batch, forest=_cut(batch.forest, set(ends.tolist())))


def _cut(forest: Forest, stops: Collection[int]) -> Forest:
    """Cut segments at `stops`. A prompt may end inside a longer one, and states are known only at segments' ends."""
    segments: list[Segment] = []
    last_pieces: list[int] = []
    for start, stop, parent in forest.segments:
        parent = None if parent is None else last_pieces[parent]
        for first, last in itertools.pairwise([start, *sorted(each for each in stops if start < each < stop), stop]):
            segments.append(Segment(first, last, parent))
            parent = len(segments) - 1
        last_pieces.append(len(segments) - 1)
    return Forest(tuple(segments))
