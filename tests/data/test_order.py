from hypothesis import given
from hypothesis import strategies as st

from ftkit.data.batching.order import Order


def steps_of(order, epochs, position=0):
    for _ in range(order.steps_to_finish(epochs, position)):
        yield (step := order.take(position))
        position += len(step)


@given(st.integers(1, 60), st.integers(1, 70), st.booleans(), st.integers(0, 5), st.integers(1, 3))
def test_every_example_comes_once_in_each_epoch(size, batch_size, shuffle, seed, epochs):
    steps = list(steps_of(Order(size, batch_size, shuffle, seed), epochs))
    taken = [index for step in steps for index in step]
    assert [sorted(taken[first : first + size]) for first in range(0, len(taken), size)] == [list(range(size))] * epochs
    assert {len(step) for step in steps} <= {min(size, batch_size), size % batch_size}


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 9), st.integers(0, 119))
def test_a_position_is_all_that_another_batch_size_needs(size, before, after, position):
    whole = [index for step in steps_of(Order(size, before, True), 3) for index in step]
    assert [index for step in steps_of(Order(size, after, True), 3, position) for index in step] == whole[position:]


def test_the_order_changes_with_the_seed_and_the_epoch():
    orders = [Order(50, 50, True, seed).take(50 * epoch) for seed in (0, 1) for epoch in (0, 1)]
    assert len({tuple(order) for order in orders}) == 4
    assert Order(50, 50).take(50) == list(range(50))


def test_an_epoch_can_end_before_its_examples_do():
    assert list(steps_of(Order(5, 2, drop_last=True), 2)) == [[0, 1], [2, 3]] * 2
    assert list(steps_of(Order(5, 2, most_steps=1), 2)) == [[0, 1]] * 2
    assert list(steps_of(Order(3, 4, drop_last=True), 1)) == [[0, 1, 2]]
    assert len({index for step in steps_of(Order(9, 2, True, most_steps=2), 9) for index in step}) > 4
