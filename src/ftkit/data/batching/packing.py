"""Sequence packing: joining examples into a `Batch`, with the tokens that begin several of them held once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ftkit.batch import Batch, Forest, Segment
from ftkit.data.batching.dealing import Prefixes, common_prefix, deal
from ftkit.data.example import IGNORED, Example
from ftkit.data.images.image import PackedImages, pack_images


@dataclass(frozen=True)
class Packing:
    """How examples are packed into micro-batches, as the plan has settled it."""

    micro_batch_tokens: int
    together: bool = True  # False gives each example a micro-batch of its own
    share_prefixes: bool = False
    multiple: int = 1  # TP and CP cut a micro-batch into equal slices
    fixed_sizes: tuple[int, ...] = ()  # when given, the only lengths that a micro-batch may have
    longest: int = 2  # of the run's sequences
    sides: int = 1  # sequences in each example
    causal: bool = True  # a label is predicted from the token before it, and otherwise from its own

    def padded_length(self, tokens: int) -> int:
        """Return the length to which a micro-batch of this many tokens is padded."""
        if self.fixed_sizes:
            return min(size for size in self.fixed_sizes if size >= tokens)
        # Dynamo compiles again for a dimension of 1, so every slice has at least two tokens.
        return max(2, -(-tokens // self.multiple)) * self.multiple


def micro_batches(examples: Mapping[int, Example], packing: Packing, rank: int = 0, ranks: int = 1) -> list[Batch]:
    """Return this data-parallel rank's micro-batches of a step. A rank with nothing to do gets empty ones."""
    indices = list(examples)
    limit = packing.micro_batch_tokens if packing.together else 1
    sharing = packing.share_prefixes and packing.together
    dealt = deal([_as_one(examples[index], sharing) for index in indices], ranks, limit, sharing)
    batches = []
    for groups in zip(*dealt, strict=True):  # the micro-batches that the ranks run together
        batch = pack({indices[place]: examples[indices[place]] for place in sorted(groups[rank])}, packing)
        sides = (side for group in groups for place in group for side in examples[indices[place]].sides)
        if batch.images is None and (seeing := next((side for side in sides if side.images), None)):
            batch = replace(batch, images=PackedImages(seeing.images[0].processor))
        batches.append(batch)
    return batches


def _as_one(example: Example, sharing: bool) -> np.ndarray:
    """Return one sequence that stands for an example in dealing, with the same length and the same prefixes."""
    if example.rejected is None:
        return example.keys
    shared = common_prefix(example.keys, example.rejected.keys) if sharing else 0
    fork = [2**31 + shared] if shared else []  # branches that start at different places have nothing in common
    return np.concatenate([example.keys, np.array(fork, np.int64), example.rejected.keys[shared:]])


def pack(examples: Mapping[int, Example], packing: Packing, at_least: int = 0) -> Batch:
    """Concatenate examples into one micro-batch, padded to `at_least` tokens or more.

    `input_ids` and `position_ids` are [tokens], and `labels` and `label_positions` are [supervised tokens]. With
    `packing.share_prefixes`, tokens that begin several examples appear once.
    """
    members = [side for example in examples.values() for side in example.sides]
    sequences = [example.keys for example in members]
    places: list[np.ndarray] = [np.empty(0, np.int64)] * len(members)  # of each example's tokens in the batch
    ids, positions, before = [], [], []  # `before` is the place of the token that a token follows, or -1
    length, previous = 0, np.empty(0, np.int64)
    for member, shared in _layout(sequences, packing.share_prefixes):
        fresh = len(sequences[member]) - shared
        places[member] = previous = np.concatenate([previous[:shared], np.arange(length, length + fresh)])
        ids.append(members[member].input_ids[shared:])
        positions.append(np.arange(shared, shared + fresh))
        before.append(np.concatenate([[-1], previous[:-1]])[shared:])
        length += fresh
    # Padding is examples of its own, none longer than a real one: no table of positions is overrun.
    padding = np.arange(packing.padded_length(max(length, at_least)) - length)
    padding_positions = padding % max(2, packing.longest)
    ids.append(np.zeros_like(padding))
    positions.append(padding_positions)
    before.append(np.where(padding_positions == 0, -1, length + padding - 1))

    shift = int(packing.causal)
    labelled = [np.flatnonzero(example.labels[shift:] != IGNORED) for example in members]
    targets = [example.target for example in examples.values() if example.target is not None]
    return Batch(
        input_ids=_joined(ids),
        position_ids=_joined(positions),
        forest=_forest(np.concatenate(before)),
        label_positions=_joined([place[where] for place, where in zip(places, labelled, strict=True)]),
        labels=_joined([example.labels[where + shift] for example, where in zip(members, labelled, strict=True)]),
        label_counts=tuple(map(len, labelled)),
        examples=tuple(examples),
        padding=len(padding),
        sides=packing.sides,
        sequences=places,
        targets=torch.from_numpy(np.stack(targets)) if targets else None,
        token_types=_token_types(members, places, length + len(padding)),
        images=pack_images(
            [(each.images, each.input_ids, at) for each, at in zip(members, places, strict=True) if each.images],
            length + len(padding),
        ),
    )


def _token_types(members: Sequence[Example], places: Sequence[np.ndarray], length: int) -> torch.Tensor | None:
    """Return each token's type [length], or None if all are 0."""
    if all(example.token_types is None for example in members):
        return None
    types = np.zeros(length, np.int64)
    for example, own in zip(members, places, strict=True):
        types[own] = 0 if example.token_types is None else example.token_types
    return torch.from_numpy(types)


def _layout(sequences: Sequence[np.ndarray], share_prefixes: bool) -> Iterator[tuple[int, int]]:
    """Yield each sequence's index in the batch's order, and how many tokens it shares with the one before."""
    if not share_prefixes:
        return ((member, 0) for member in range(len(sequences)))
    prefixes = Prefixes(sequences)
    return zip(prefixes.order, prefixes.shared, strict=True)


def _forest(before: np.ndarray) -> Forest:
    """Cut a batch into segments. `before`, of shape [tokens], has the place of each token's predecessor, or -1."""
    jumps = np.flatnonzero((before != np.arange(len(before)) - 1) | (before < 0))
    starts = np.union1d(jumps, before[jumps] + 1)  # a segment also ends where a later one branches off
    stops = [*starts[1:].tolist(), len(before)]
    ending_at = {stop - 1: index for index, stop in enumerate(stops)}
    bounds = zip(starts.tolist(), stops, strict=True)
    return Forest(tuple(Segment(start, stop, ending_at.get(int(before[start]))) for start, stop in bounds))


def _joined(parts: list[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([np.empty(0, np.int64), *parts], dtype=np.int64))
