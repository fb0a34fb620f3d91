"""Greedy decoding on the live, sharded network. Every rank makes the same calls, and gets the same tokens."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ftkit.batch import Batch, Forest, Segment
from ftkit.data.example import IGNORED, Example
from ftkit.data.packing import Packing, pack
from ftkit.models.attention import eager
from ftkit.models.attention.interface import Context
from ftkit.models.attention.spans import Scores, Situation, Spans
from ftkit.models.network import FastPath, Network, Outputs
from ftkit.parallel import fsdp


@torch.no_grad()
def greedy_answers(
    network: Network,
    prompts: Sequence[Example],
    limits: Sequence[int],
    stops: Collection[int],
    between_tokens: Callable[[], None],
) -> list[list[int]]:
    """Answer i ends with a token of `stops`, or after `limits[i]` tokens."""
    answers: list[list[int]] = [[] for _ in prompts]
    # Compiled blocks would need a graph for each new length.
    with torch.compiler.set_stance("force_eager"), _next_tokens(network) as next_tokens:
        going = {index: prompt for index, prompt in enumerate(prompts) if limits[index] > 0}
        while going:
            between_tokens()
            for index, token in zip(list(going), next_tokens(going), strict=True):
                answers[index].append(token)
                going[index] = _with_ids(going[index], np.append(going[index].input_ids, token))
                if token in stops or len(answers[index]) >= limits[index]:
                    del going[index]
    return answers


@contextlib.contextmanager
def _next_tokens(network: Network) -> Iterator[Callable[[Mapping[int, Example]], list[int]]]:
    fast, was_training = network.fast, network.training
    with contextlib.ExitStack() as undo:
        undo.callback(network.train, was_training)
        network.eval()
        if fast is None:
            yield functools.partial(_plain_tokens, network)
        else:
            # The eager backend takes any length on any device, with no compiled kernel.
            network.fast = dataclasses.replace(fast, backend="eager", most_spans=None)
            undo.callback(setattr, network, "fast", fast)
            cached = _CachedDecoder(network, fast)
            decoder = network.model.get_submodule(fast.decoder)
            undo.enter_context(decoder.register_forward_pre_hook(cached.hand_over, with_kwargs=True))
            yield cached.next_tokens
    fsdp.reshard(network)


def _plain_tokens(network: Network, sequences: Mapping[int, Example]) -> list[int]:
    """The whole sequence again for each token, since the state of such a model is its own affair."""
    batches = (_batch([sequence], multiple=1) for sequence in sequences.values())
    last = [network(batch, lambda outputs, own: outputs.hidden[-1 - own.padding].float()) for batch in batches]
    return _agree(torch.stack(last), torch.arange(len(last[0]), device=network.device))


class _CachedDecoder:
    """Holds every token so far as one growing forest. A pass computes the new tokens, which attend to the kept keys."""

    def __init__(self, network: Network, fast: FastPath) -> None:
        self.network, self.fast = network, fast
        self.segments: list[Segment] = []
        self.positions = torch.empty(0, dtype=torch.long)
        self.tips: dict[int, tuple[int, int]] = {}  # each sequence's newest segment, and its length so far
        self.kept: dict[int, tuple[Tensor, Tensor]] = {}  # keys and values, in the order in which layers attend
        self.views: list[Spans] = []
        self.calls = itertools.count()

    def next_tokens(self, sequences: Mapping[int, Example]) -> list[int]:
        network, before = self.network, len(self.positions)
        news = [Example(each.input_ids[-1:], each.labels[-1:]) if before else each for each in sequences.values()]
        batch = _batch(news, network.sharers)
        ends = list(itertools.accumulate(len(each.input_ids) for each in news))
        for index, (start, end) in zip(sequences, itertools.pairwise([0, *ends]), strict=True):
            parent, seen = self.tips.get(index, (None, 0))
            batch.position_ids[start:end] += seen
            self.tips[index] = len(self.segments), seen + end - start
            self.segments.append(Segment(before + start, before + end, parent))
        padding = range(before + ends[-1], before + len(batch.input_ids))
        self.segments += [Segment(place, place + 1, None) for place in padding]
        self.positions = torch.cat([self.positions, batch.position_ids])

        share = len(batch.input_ids) // network.cp.size
        first = network.cp.rank * share
        forest, own = Forest(tuple(self.segments)), range(before + first, before + first + share)
        situation = Situation(forest, self.positions, own, network.device, network.dtype, len(self.positions))
        self.views, self.calls = [eager.prepare(situation, reach) for reach in self.fast.reaches], itertools.count()
        return _agree(*network(batch, functools.partial(self._logits, torch.tensor(ends) - 1 - first)))

    def _logits(self, places: Tensor, outputs: Outputs, _: Batch) -> tuple[Tensor, Tensor]:
        hidden = outputs.hidden
        wanted = places.to(hidden.device)
        held = wanted.clamp(0, len(hidden) - 1)  # under CP, a sequence's last token is on one rank only
        logits, ids = self.network.model.get_submodule(self.fast.head).local_logits(hidden[held])
        return logits.masked_fill((held != wanted)[:, None], -torch.inf), ids

    def hand_over(self, _: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        given = kwargs["ftkit_context"]
        return args, kwargs | {"ftkit_context": Context(self._attend, self.views, given.positions, given.cp, given.tp)}

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, view: Spans, scores: Scores) -> Tensor:
        layer = next(self.calls)
        keys, values = self.kept.get(layer, (key[:0], value[:0]))
        self.kept[layer] = torch.cat([keys, key]), torch.cat([values, value])
        return eager.attend(query, *self.kept[layer], view, scores)


def _with_ids(example: Example, ids: np.ndarray) -> Example:
    return dataclasses.replace(example, input_ids=ids, labels=np.full(len(ids), IGNORED))


def _batch(sequences: Sequence[Example], multiple: int) -> Batch:
    tokens = sum(len(each.input_ids) for each in sequences)
    return pack(dict(enumerate(sequences)), Packing(tokens, multiple=multiple))


def _agree(logits: Tensor, ids: Tensor) -> list[int]:
    """The likeliest token of each row over all ranks. Ranks that chose alone could round differently, and part ways."""
    # Under TP, a rank may hold no row of a small vocabulary.
    scores, columns = torch.nn.functional.pad(logits, (0, 1), value=-torch.inf).max(1)
    own = torch.stack([scores, torch.nn.functional.pad(ids, (0, 1))[columns].float()])
    everyone = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, own)
    scores, tokens = torch.stack(everyone).unbind(1)
    return [int(token) for token in tokens.gather(0, scores.argmax(0, keepdim=True))[0].tolist()]
