"""No kind of layer lets examples see each other. `tests/generation` checks that each can go on from its state."""

import numpy as np
import pytest
import torch

from ftkit.data.batching.packing import Packing, pack
from ftkit.data.example import Example
from tests.support.building import trainer_for
from tests.support.cases import make_row

KINDS = ["qwen3_5_text", "nemotron_h", "lfm2"]
FIRST, SECOND = (np.array(make_row(length, 0, length)["input_ids"]) for length in (19, 14))


def packed(network, *sequences):
    examples = {index: Example(ids, ids) for index, ids in enumerate(sequences)}
    return pack(examples, Packing(999, multiple=network.model_parallel_size, longest=32))


def hidden(network, batch):
    return network(batch, lambda outputs, _: outputs.hidden)


@torch.no_grad()
def after_a_change_to_the_first(overrides):
    with trainer_for(overrides) as (trainer, _):
        both = [packed(trainer.network, first, SECOND) for first in (FIRST, (FIRST + 1) % 90)]
        before, after = (hidden(trainer.network, batch) for batch in both)
    return (before - after).abs().amax(1).tolist()


@pytest.mark.parametrize("family", KINDS)
def test_a_change_to_one_example_moves_no_other(cases, family):
    (moved,) = cases.ranks.run(1, after_a_change_to_the_first, cases.overrides(family))
    assert min(moved[: len(FIRST)]) > 1e-2 and max(moved[len(FIRST) :]) < 1e-5
