"""Continuous batching on the fast path: as answers end, waiting prompts are prefilled into their slots."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ftkit.data.batching.dealing import common_prefix
from ftkit.generation.cuda_graphs import DecodeGraphs
from ftkit.generation.decode import DecodeStep
from ftkit.generation.kv_cache import KVCache
from ftkit.generation.prefill import Prefill
from ftkit.generation.requests import Generation, SamplingOptions
from ftkit.generation.sampling import append_tokens, noise_keys, sample
from ftkit.parallel.network import ParallelNetwork
from ftkit.runtime.device import to_device

_SHORTEST_PREFIX = 16  # tokens that are worth two more matmuls in each layer
_REFILL = 8  # a prefill waits until one slot in this many is free, so that it has enough tokens to be efficient
_KEYS_FOR_A_TOKEN = 16  # prefill gathers the prefix for each prompt; this many keys take the memory of one token
_GROWTH, _GROWTH_WITH_GRAPHS = 1.25, 2.0  # of the cache. Each growth means capturing again


def generate_batched(
    network: ParallelNetwork,
    generations: Sequence[Generation],
    options: SamplingOptions,
    batch_size: int,
    before_pass: Callable[[bool], None],
    graphs: DecodeGraphs | None,
) -> None:
    """Generate to the end of each. `before_pass` is called before each forward pass, with whether it has images."""
    plan, limit = network.plan.generation, network.plan.generation.rope_changes_after

    def run(members: Sequence[Generation], size: int, until: int | None) -> None:
        _Batch(network, members, options, size, until, before_pass, graphs).run()

    # The longest come first, so that a lack of memory shows at once. Among the like, neighbours share prefixes.
    waiting = [each for each in generations if limit is None or each.length <= limit]
    waiting.sort(key=lambda each: (-each.max_length.bit_length(), each.request.prompt))
    while waiting:
        size = plan.sequences_that_fit(max(each.max_length for each in waiting) - len(_common_prefix(waiting)))
        # Slots are all of one length. Where that limits their number, much shorter sequences get a cache of their own.
        is_limited, longest = size < min(batch_size, len(waiting)), waiting[0].max_length.bit_length()
        count = sum(not is_limited or each.max_length.bit_length() == longest for each in waiting)
        run(waiting[:count], min(size, batch_size), limit)
        waiting = waiting[count:]
    for generation in generations:
        if not generation.is_over:  # its RoPE now depends on its length, so it is prefilled again, and goes on alone
            run([generation], 1, None)


def _common_prefix(generations: Sequence[Generation]) -> list[int]:
    """The tokens that all begin with, if they are worth holding once. Each keeps a last token, for its logits."""
    if len(generations) < 2 or any(each.request.images for each in generations):
        return []
    prompts = [each.request.prompt[:-1] for each in generations]
    length = common_prefix(np.array(min(prompts)), np.array(max(prompts)))
    return prompts[0][:length] if length >= _SHORTEST_PREFIX else []


class _Batch:
    """Some generations and their KV cache. One leaves when it is over, or has more than `until` tokens."""

    def __init__(
        self,
        network: ParallelNetwork,
        generations: Sequence[Generation],
        options: SamplingOptions,
        size: int,
        until: int | None,
        before_pass: Callable[[bool], None],
        graphs: DecodeGraphs | None,
    ) -> None:
        self._network, self._options, self._before_pass, self._graphs = network, options, before_pass, graphs
        self._size, self._until = min(size, len(generations)), until
        self._waiting = collections.deque(generations)
        self._running: dict[int, Generation] = {}  # by slot
        self._prefix = _common_prefix(generations)
        max_tokens = max(each.max_length for each in generations) - len(self._prefix)
        slots = -(-self._size // network.tp.size) * network.tp.size
        self._cache = KVCache(slots, max_tokens, _GROWTH_WITH_GRAPHS if graphs else _GROWTH, network.device)

    def run(self) -> None:
        if self._prefix:
            self._before_pass(False)
            Prefill(self._network, self._cache, [(self._prefix, ())]).run()
        while self._waiting or self._running:
            if admitted := self._admit():
                self._prefill(admitted)
            else:
                self._decode()
            self._running = {slot: each for slot, each in self._running.items() if self._stays(each)}

    def _stays(self, generation: Generation) -> bool:
        return not generation.is_over and (self._until is None or generation.length <= self._until)

    def _admit(self) -> list[Generation]:
        """Take the waiting generations for one prefill pass. Samples of one prompt go together, to share it."""
        admitted: list[Generation] = []
        free, tokens = self._size - len(self._running), 0
        if free < min(len(self._waiting), self._size // _REFILL):
            return []
        previous, most_tokens = self._prefix, self._network.plan.generation.prefill_tokens
        for prompt, members in itertools.groupby(self._waiting, key=lambda each: each.tokens):
            group = list(itertools.islice(members, self._size))
            shared = common_prefix(np.array(previous), np.array(prompt))
            tokens += len(prompt) - shared * (not group[0].request.images) + len(prompt) // _KEYS_FOR_A_TOKEN
            if len(admitted) + len(group) > free or (admitted and tokens > most_tokens):
                break
            admitted += group
            previous = prompt
        return [self._waiting.popleft() for _ in admitted]

    def _prefill(self, admitted: Sequence[Generation]) -> None:
        slots = list(itertools.islice(self._free_slots(), len(admitted)))
        prompts = [(each.tokens[len(self._prefix) :], each.request.images) for each in admitted]
        self._reserve(max(len(tokens) for tokens, _ in prompts))
        self._before_pass(any(images for _, images in prompts))
        logits = Prefill(self._network, self._cache, prompts, slots).run()
        keys = to_device(torch.tensor(noise_keys(admitted, self._options)), self._network.device)
        append_tokens(admitted, sample(logits, keys, self._options).tolist())
        self._running |= zip(slots, admitted, strict=True)

    def _decode(self) -> None:
        rows = self._compact()
        slots, running = list(self._running), list(self._running.values())
        keys = max(each.length for each in running) - len(self._prefix)
        self._reserve(keys)
        # For each row: its token, that token's index and its position for RoPE, and its two noise keys. An idle row
        # writes into its own free slot.
        inputs = torch.tensor([0, len(self._prefix), 0, 0, 0])[:, None].repeat(1, rows)
        last = [[each.answer[-1] for each in running], [each.length - 1 for each in running]]
        last.append([each.length - 1 - sum(image.rope_lag for image in each.request.images) for each in running])
        inputs[:, slots] = torch.tensor(last + noise_keys(running, self._options))
        inputs = to_device(inputs, self._network.device)
        self._before_pass(False)
        if self._graphs is None:
            sampled = self._step(keys, inputs).tolist()
        else:
            sampled = self._graphs.run(rows, functools.partial(self._step, self._cache.capacity), inputs).tolist()
        append_tokens(running, [sampled[slot] for slot in slots])

    def _step(self, keys: int, inputs: Tensor) -> Tensor:
        logits = self._network.decode(inputs[0], inputs[2], DecodeStep(self._cache, inputs[1], keys))
        return sample(logits, inputs[3:], self._options)

    def _compact(self) -> int:
        """Move the running sequences into the first slots. Returns how many rows the decode step has."""
        count, multiple = len(self._running), self._network.tp.size
        rows = min(self._cache.slots, 1 << (count - 1).bit_length()) if self._graphs else count
        rows = -(-rows // multiple) * multiple
        if sources := [slot for slot in self._running if slot >= rows]:
            targets = list(itertools.islice(self._free_slots(), len(sources)))
            self._cache.move(sources, targets)
            for source, target in zip(sources, targets, strict=True):
                self._running[target] = self._running.pop(source)
        return rows

    def _free_slots(self) -> Iterator[int]:
        return (slot for slot in range(self._cache.slots) if slot not in self._running)

    def _reserve(self, tokens: int) -> None:
        if self._cache.reserve(tokens) and self._graphs:
            self._graphs.clear()
