"""Generating for many prompts at once, with the result that each would get alone.

No batch is padded. Its rows advance position by position together, and a row whose prompt is longer is fed its own
next token instead of the model's. So there is no mask to get wrong, whatever windows, chunks or recurrent state a
model has.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ftkit.data.images.image import Image, model_inputs
from ftkit.models.description import ModelDescription

# How much longer than a batch's shortest prompt another may be, in tokens, unless its answer is longer still.
_SPREAD = 8
_CPU_TOKENS, _ACCELERATOR_TOKENS = 8192, 65536
_CACHE_NAMES = ("past_key_values", "cache", "cache_params")


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    limit: int  # of new tokens, at least 1
    done: Callable[[list[int]], bool]  # asked with the answer so far, after each token
    images: Sequence[Image] = ()  # those in the prompt; such a request goes alone


def greedy(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


class Decoder:
    def __init__(self, model: Any, description: ModelDescription, memory: int) -> None:
        self._model, self._description = model, description
        accepted = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in accepted), "")
        self._options = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in accepted else {})
        self._prefix: tuple[list[int], Cache | None] = ([], None)
        sizes, width = description.sizes, model.dtype.itemsize
        # Keys and values exist twice while a batch shrinks; the rest is a layer's activations.
        per_token = width * (4 * sizes.layers * sizes.kv_heads * sizes.head_size + 24 * sizes.hidden)
        most = _CPU_TOKENS if model.device.type == "cpu" else _ACCELERATOR_TOKENS
        self._tokens = min(most, (memory - width * sizes.parameters) // (2 * per_token))

    def complete(
        self, requests: Sequence[Request], batch_size: int = 1, choose: Callable[[Tensor], Tensor] = greedy
    ) -> Iterator[tuple[int, list[int]]]:
        """Each request's index and answer, as they finish."""
        for batch in self._batches(requests, batch_size):
            yield from zip(batch, self._complete([requests[index] for index in batch], choose), strict=True)

    def _batches(self, requests: Sequence[Request], size: int) -> Iterator[list[int]]:
        """The longest first, so that a lack of memory shows at once."""
        batch: list[int] = []
        longest = widest = 0
        for index in sorted(
            range(len(requests)), key=lambda each: (-len(requests[each].prompt), requests[each].prompt)
        ):
            request = requests[index]
            total = len(request.prompt) + request.limit
            spread = 0 if self._rope_changes(max(widest, total)) else max(_SPREAD, request.limit // 4)
            fits = len(batch) < size and (len(batch) + 1) * max(widest, total) <= self._tokens
            if batch and (
                request.images or requests[batch[0]].images or not fits or longest - len(request.prompt) > spread
            ):
                yield batch
                batch = []
            longest, widest = (longest, max(widest, total)) if batch else (len(request.prompt), total)
            batch.append(index)
        if batch:
            yield batch

    def _rope_changes(self, length: int) -> bool:
        """Then a prompt must go through in one piece, since its length decides its first tokens' positions too."""
        return self._description.rope_changes_after is not None and length > self._description.rope_changes_after

    @torch.no_grad()
    def _complete(self, requests: list[Request], choose: Callable[[Tensor], Tensor]) -> list[list[int]]:
        answers: list[list[int]] = [[] for _ in requests]
        tokens = [list(request.prompt) for request in requests]
        alive, position = list(range(len(requests))), min(map(len, tokens))
        fed, cache = self._shared_start(tokens, position - 1)
        while alive:
            images = () if fed else requests[0].images
            logits, cache = self._forward([tokens[row][fed:position] for row in alive], cache, images)
            staying = []
            for place, (row, token) in enumerate(zip(alive, choose(logits).tolist(), strict=True)):
                if len(tokens[row]) == position:
                    tokens[row].append(token)
                    answers[row].append(token)
                    if requests[row].done(answers[row]) or len(answers[row]) >= requests[row].limit:
                        continue
                staying.append(place)
            if cache is not None and 0 < len(staying) < len(alive):
                cache.reorder_cache(torch.tensor(staying))
            alive = [alive[place] for place in staying]
            fed, position = 0 if cache is None else position, position + 1
        return answers

    def _shared_start(self, prompts: list[list[int]], most: int) -> tuple[int, Cache | None]:
        """The length of the prompts' common prefix, and a cache in which each row has it. It is computed once."""
        # A recurrent layer may take only one token at a time once it has a state.
        if len(prompts) == 1 or self._description.plain_because or self._rope_changes(max(map(len, prompts))):
            return 0, None
        first, last = min(prompts), max(prompts)
        prefix = first[: next((place for place in range(most) if first[place] != last[place]), most)]
        if prefix != self._prefix[0]:
            self._prefix = prefix, self._forward([prefix], None)[1] if prefix else None
        if (cache := copy.deepcopy(self._prefix[1])) is None:
            return 0, None
        cache.reorder_cache(torch.zeros(len(prompts), dtype=torch.long))
        return len(prefix), cache

    def _forward(
        self, rows: list[list[int]], cache: Cache | None, images: Sequence[Image] = ()
    ) -> tuple[Tensor, Cache | None]:
        """A model that takes or gives back no cache is run from the start for each token."""
        ids = torch.tensor(rows, device=self._model.device)
        given: dict[str, Any] = {} if cache is None else {self._cache_name: cache}
        for name, value in model_inputs(images).items():
            is_pixels = isinstance(value, Tensor) and value.is_floating_point()
            given[name] = torch.as_tensor(value, dtype=self._model.dtype if is_pixels else None, device=ids.device)
        output = self._model(input_ids=ids, **self._options, **given)
        kept = next((each for each in output.values() if isinstance(each, Cache)), None)
        return output.logits[:, -1], kept if self._cache_name else None
