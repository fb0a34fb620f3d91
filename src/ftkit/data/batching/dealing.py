"""Splitting a step's examples into micro-batches, the same number on each data-parallel rank.

Every rank computes the same split, so none needs a collective.
"""

import bisect
import heapq
import itertools
from collections.abc import Sequence

import numpy as np

Group = list[int]  # the indices of the sequences in one micro-batch
_FEW_ROUNDS = 32


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    """Return the number of tokens with which both sequences begin."""
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


class Prefixes:
    """Sequences in lexicographic order, in which each shares its longest prefix with a neighbour.

    `order` holds their indices, and `shared` the length of each one's common prefix with the one before it.
    """

    def __init__(self, sequences: Sequence[np.ndarray]) -> None:
        self.order = sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">u8").tobytes())
        self._sorted = [sequences[index] for index in self.order]
        self.lengths = list(map(len, self._sorted))
        self.shared = [0, *itertools.starmap(common_prefix, itertools.pairwise(self._sorted))][: len(sequences)]
        self._place = {index: place for place, index in enumerate(self.order)}

    def distinct_tokens(self, group: Group) -> int:
        """Return the length of a micro-batch that holds the group, with each shared prefix once."""
        places = sorted(self._place[index] for index in group)
        repeated = sum(
            self.shared[right] if left + 1 == right else common_prefix(self._sorted[left], self._sorted[right])
            for left, right in itertools.pairwise(places)
        )
        return sum(self.lengths[place] for place in places) - repeated

    def runs(self, limit: int) -> list[Group]:
        """Cut the sorted sequences into the fewest groups of at most `limit` distinct tokens each."""
        groups: list[Group] = []
        size = 0
        for index, length, shared in zip(self.order, self.lengths, self.shared, strict=True):
            size += length - shared
            if groups and size <= limit:
                groups[-1].append(index)
            else:
                groups.append([index])
                size = length
        return groups


def deal(sequences: Sequence[np.ndarray], ranks: int, limit: int, share_prefixes: bool) -> list[list[Group]]:
    """Return each rank's micro-batches, as indices into `sequences`. Only a lone sequence may exceed `limit`."""
    lengths = [len(sequence) for sequence in sequences]
    groups = _balance(lengths, ranks, limit)
    sizes = [sum(lengths[index] for index in group) for group in groups]
    if share_prefixes:
        prefixes = Prefixes(sequences)
        choices = [groups, _keep_related_together(prefixes, ranks, limit)]
        costs = [[prefixes.distinct_tokens(group) for group in choice] for choice in choices]
        groups, sizes = min(zip(choices, costs, strict=True), key=lambda choice: _duration(choice[1], ranks))
    # Ranks wait for each other in every micro-batch, so those that run together are of like size.
    by_size = [groups[index] for index in sorted(range(len(groups)), key=lambda index: -sizes[index])]
    by_size += [[] for _ in range(-len(groups) % ranks)]
    return [by_size[rank::ranks] for rank in range(ranks)]


def _duration(sizes: list[int], ranks: int) -> tuple[int, int]:
    """Estimate a step's time from its micro-batches' sizes: the slowest rank's tokens, then the rounds."""
    slowest = sorted(sizes, reverse=True)[::ranks]
    return sum(slowest), len(slowest)


def _balance(lengths: list[int], ranks: int, limit: int) -> list[Group]:
    """Spread the sequences evenly over few rounds of micro-batches, where a round has one for each rank.

    Best-fit packing says how many rounds are enough, so the cost is a few passes for a step of any size.
    """
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    tight = _best_fit(longest_first, lengths, limit)
    enough = max(1, -(-len(tight) // ranks))
    # An even spread sometimes needs a round less than best fit does. Only a short step would notice.
    for rounds in (enough - 1, enough) if 1 < enough <= _FEW_ROUNDS else (enough,):
        if (even := _spread(longest_first, lengths, limit, rounds * ranks)) is not None:
            return even
    return tight  # no even spread fits, so these are nearly all full


def _best_fit(order: list[int], lengths: list[int], limit: int) -> list[Group]:
    """Put each sequence, longest first, into the fullest group that has room for it, or else into a new one."""
    groups: list[Group] = []
    rooms: list[tuple[int, int]] = []  # each group's free tokens and its place, sorted
    for index in order:
        if (at := bisect.bisect_left(rooms, (lengths[index], 0))) < len(rooms):
            room, place = rooms.pop(at)
        else:
            room, place = limit, len(groups)
            groups.append([])
        groups[place].append(index)
        if (room := room - lengths[index]) >= lengths[order[-1]]:
            bisect.insort(rooms, (room, place))
    return groups


def _spread(order: list[int], lengths: list[int], limit: int, count: int) -> list[Group] | None:
    """Put each sequence into the lightest of `count` groups. Return None if one does not fit."""
    groups: list[Group] = [[] for _ in range(count)]
    loads = [(0, place) for place in range(count)]
    for index in order:
        load, place = loads[0]
        if load and load + lengths[index] > limit:
            return None
        groups[place].append(index)
        heapq.heapreplace(loads, (load + lengths[index], place))
    return [group for group in groups if group]


def _keep_related_together(prefixes: Prefixes, ranks: int, limit: int) -> list[Group]:
    """Group sequences with their lexicographic neighbours, as evenly as the fewest rounds allow."""
    count = len(prefixes.runs(limit))
    count += -count % ranks
    evenest = bisect.bisect_left(range(limit), True, key=lambda smaller: len(prefixes.runs(smaller)) <= count)
    return prefixes.runs(evenest)
