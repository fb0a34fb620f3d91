"""A step's examples into micro-batches, the same number on each rank. Every rank works out the same answer."""

import bisect
import heapq
import itertools
from collections.abc import Sequence

import numpy as np

Group = list[int]


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


class Prefixes:
    """Sequences in dictionary order, where what two of them share is the least that any neighbours between share."""

    def __init__(self, sequences: Sequence[np.ndarray]) -> None:
        self.order = sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">u8").tobytes())
        self.lengths = [len(sequences[index]) for index in self.order]
        neighbours = itertools.pairwise(sequences[index] for index in self.order)
        self.shared = [0, *itertools.starmap(common_prefix, neighbours)][: len(sequences)]
        self._place = {index: place for place, index in enumerate(self.order)}

    def distinct_tokens(self, group: Group) -> int:
        places = sorted(self._place[index] for index in group)
        repeated = sum(min(self.shared[left + 1 : right + 1]) for left, right in itertools.pairwise(places))
        return sum(self.lengths[place] for place in places) - repeated

    def runs(self, limit: int) -> list[Group]:
        """The fewest groups of neighbours with at most `limit` distinct tokens each."""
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
    """For each rank, its micro-batches as indices into `sequences`. Only a lone example may exceed `limit`."""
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
    slowest = sorted(sizes, reverse=True)[::ranks]
    return sum(slowest), len(slowest)


def _balance(lengths: list[int], ranks: int, limit: int) -> list[Group]:
    """Longest first, each to the lightest group, with as few rounds of micro-batches as that allows."""
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    fewest_rounds = -(-sum(min(length, limit) for length in lengths) // (limit * ranks))
    for rounds in itertools.count(max(1, fewest_rounds)):
        groups: list[Group] = [[] for _ in range(rounds * ranks)]
        loads = [(0, place) for place in range(len(groups))]
        for index in longest_first:
            load, place = loads[0]
            if load and load + lengths[index] > limit:
                break
            groups[place].append(index)
            heapq.heapreplace(loads, (load + lengths[index], place))
        else:
            break
    return [group for group in groups if group]


def _keep_related_together(prefixes: Prefixes, ranks: int, limit: int) -> list[Group]:
    count = len(prefixes.runs(limit))
    count += -count % ranks
    evenest = bisect.bisect_left(range(limit), True, key=lambda smaller: len(prefixes.runs(smaller)) <= count)
    return prefixes.runs(evenest)
