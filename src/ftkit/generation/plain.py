"""Generating on the plain path, with the model's own forward pass and its own cache.

No batch is padded. Its rows advance position by position together, and a row whose prompt is longer is fed its own
next token in place of the model's. So there is no mask to get wrong, whatever windows or recurrent state a model has.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ftkit.data.images.image import model_inputs
from ftkit.generation.requests import Generation, SamplingOptions
from ftkit.generation.sampling import append_tokens, noise_keys, sample
from ftkit.parallel.network import ParallelNetwork
from ftkit.runtime.device import to_device

_SPREAD = 8  # tokens by which the prompts of a batch may differ, unless their answers are much longer
_CACHE_NAMES = ("past_key_values", "cache", "cache_params")


def generate_plain(
    network: ParallelNetwork,
    generations: Sequence[Generation],
    options: SamplingOptions,
    batch_size: int,
    before_pass: Callable[[bool], None],
) -> None:
    """Generate to the end of each. `before_pass` is called before each forward pass, with whether it has images."""
    for running in _batches(network, generations, batch_size):
        cache, cached, position = None, 0, min(each.length for each in running)
        while running:
            before_pass(bool(running[0].request.images) and not cached)
            logits, cache = _forward(network, running, range(cached, position), cache)
            keys = to_device(torch.tensor(noise_keys(running, options)), network.device)
            sampled = sample(logits, keys, options).tolist()
            due = [row for row, each in enumerate(running) if each.length == position]
            append_tokens([running[row] for row in due], [sampled[row] for row in due])
            staying = [row for row, each in enumerate(running) if not each.is_over]
            if cache is not None and 0 < len(staying) < len(running):
                cache.reorder_cache(to_device(torch.tensor(staying), network.device))
            running = [running[row] for row in staying]
            cached, position = 0 if cache is None else position, position + 1


def _batches(network: ParallelNetwork, generations: Sequence[Generation], size: int) -> Iterator[list[Generation]]:
    """Group prompts of nearly one length. The longest come first, so that a lack of memory shows at once."""
    plan = network.plan.generation
    batch: list[Generation] = []
    for generation in sorted(generations, key=lambda each: (-each.length, each.request.prompt)):
        if batch:
            longest = max(each.max_length for each in (*batch, generation))
            # Past that length, a prompt must go through in one piece, since its length decides its RoPE.
            rope_changes = plan.rope_changes_after is not None and longest > plan.rope_changes_after
            spread = 0 if rope_changes else max(_SPREAD, generation.request.max_new_tokens // 4)
            most = min(size, plan.sequences_that_fit(2 * longest), 4 * plan.prefill_tokens // batch[0].length)
            has_images = generation.request.images or batch[0].request.images
            if has_images or len(batch) >= most or batch[0].length - generation.length > spread:
                yield batch
                batch = []
        batch.append(generation)
    if batch:
        yield batch


def _forward(
    network: ParallelNetwork, running: Sequence[Generation], new: range, cache: Cache | None
) -> tuple[Tensor, Cache | None]:
    """Feed the tokens at the positions `new`. Returns the last logits [rows, vocabulary], and the cache if any."""
    rows, images = [each.tokens[new.start : new.stop] for each in running], running[0].request.images
    accepted = inspect.signature(network.model.forward).parameters
    cache_name = next((name for name in _CACHE_NAMES if name in accepted), None)
    inputs: dict[str, Any] = {"input_ids": to_device(torch.tensor(rows), network.device), "use_cache": True}
    if "logits_to_keep" in accepted:
        inputs["logits_to_keep"] = 1
    # Some models count from 0 in each call. With images, a model may have positions of its own.
    if "position_ids" in accepted and not images:
        inputs["position_ids"] = torch.arange(new.start, new.stop, device=network.device).expand(len(rows), -1)
    if cache_name and cache is not None:
        inputs[cache_name] = cache
    for name, value in model_inputs(() if new.start else images, inputs["input_ids"]).items():
        is_pixels = isinstance(value, Tensor) and value.is_floating_point()
        inputs[name] = torch.as_tensor(value, dtype=network.dtype if is_pixels else None, device=network.device)
    output = network.call_model(**inputs)
    kept = next((each for each in output.values() if isinstance(each, Cache)), None)
    return output.logits[:, -1].float(), kept if cache_name else None
