import heapq

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ftkit.data.batching.dealing import deal
from ftkit.data.batching.packing import Packing, micro_batches, pack
from ftkit.data.example import IGNORED, Example

# Few distinct tokens, so that prefixes nest, repeat and contain each other.
TOKENS = st.lists(st.tuples(st.integers(1, 3), st.booleans()), min_size=1, max_size=12)
STEPS = st.lists(TOKENS, min_size=1, max_size=14).map(
    lambda rows: {
        100 + index: Example(np.array([id for id, _ in row]), np.array([id if on else IGNORED for id, on in row]))
        for index, row in enumerate(rows)
    }
)


def history(batch, place):
    """The tokens that one token may see, by the forest."""
    (span,) = batch.forest.spans(range(place, place + 1))
    return [int(batch.input_ids[key]) for run in span.keys for key in run]


@given(STEPS, st.integers(1, 9), st.integers(1, 40), st.booleans(), st.booleans(), st.integers(1, 4))
def test_every_example_goes_to_one_rank_once(examples, ranks, limit, together, share, multiple):
    packing = Packing(limit, together, share, multiple)
    dealt = [micro_batches(examples, packing, rank, ranks) for rank in range(ranks)]
    batches = [batch for own in dealt for batch in own]
    assert len({len(own) for own in dealt}) == 1
    assert sorted(index for batch in batches for index in batch.examples) == list(examples)
    for batch in batches:
        assert len(batch.input_ids) % multiple == 0 and batch.padding <= 2 * multiple
        assert len(batch.examples) <= 1 or (together and len(batch.input_ids) - batch.padding <= limit)


@given(STEPS, st.booleans())
def test_each_label_sees_exactly_its_own_example(examples, share):
    batch = pack(examples, Packing(999, share_prefixes=share, multiple=4))
    pairs = zip(batch.label_positions.tolist(), batch.labels.tolist(), strict=True)
    assert [(history(batch, place), label) for place, label in pairs] == [
        (example.input_ids[:end].tolist(), label)
        for example in examples.values()
        for end, label in enumerate(example.labels.tolist())
        if end and label != IGNORED
    ]
    assert batch.position_ids.tolist() == [len(history(batch, place)) - 1 for place in range(len(batch.input_ids))]


@given(STEPS)
def test_a_shared_batch_holds_each_distinct_prefix_once(examples):
    batch = pack(examples, Packing(999, share_prefixes=True))
    distinct = {tuple(each.input_ids[: end + 1]) for each in examples.values() for end in range(len(each.input_ids))}
    assert len(batch.input_ids) - batch.padding == len(distinct)


def test_related_examples_go_to_the_same_rank():
    rows = [np.array([index % 2] * 50 + [index] * (2 + index)) for index in range(8)]
    examples = {index: Example(ids, ids) for index, ids in enumerate(rows)}
    dealt = [micro_batches(examples, Packing(200, share_prefixes=True), rank, 2) for rank in range(2)]
    assert sorted(batch.examples for (batch,) in dealt) == [(0, 2, 4, 6), (1, 3, 5, 7)]


@pytest.mark.parametrize("count", [40, 4000])
def test_dealing_places_each_example_a_bounded_number_of_times(monkeypatch, count):
    placed, replace = [], heapq.heapreplace
    monkeypatch.setattr(heapq, "heapreplace", lambda *arguments: placed.append(replace(*arguments)))
    lengths = np.random.default_rng(0).integers(601, 900, count)  # two fit in a micro-batch, and never three
    (groups,) = deal([np.zeros(length, int) for length in lengths], 1, 1800, False)
    assert len(groups) == count / 2 and len(placed) <= 2 * count


def test_ranks_get_like_numbers_of_tokens():
    examples = {n: Example(np.full(n, n), np.full(n, n)) for n in (90, 10, 50, 40, 60, 20, 30, 100)}
    sizes = [len(micro_batches(examples, Packing(999), rank, 2)[0].input_ids) for rank in range(2)]
    assert sizes == [200, 200]
