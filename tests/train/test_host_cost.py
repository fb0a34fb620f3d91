"""Operations in a step, beside transformers + PEFT. They are what a GPU waits for, and exact on any machine."""

import pytest
import torch

from benchmarks import host_time
from tests.support.building import trainer_for


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return host_time.save_model(tmp_path_factory.mktemp("narrow"))


@pytest.mark.parametrize(
    ("size", "compiled", "most"),
    [
        (1, False, 0.6),
        pytest.param(2, False, 0.5, marks=pytest.mark.full),
        pytest.param(1, True, 0.25, marks=pytest.mark.full),
    ],
)
def test_a_step_has_far_fewer_operations_than_pefts(ranks, model, size, compiled, most):
    words = (f"train.compile={compiled}", "train.self_check=off")
    ours, theirs = ranks.run(size, host_time.operation_counts, model, size, *words)[0]
    assert ours <= most * theirs


def base_matmuls(overrides):
    """Those with the gate-and-up matrix of the tiny Llama, in one step of one micro-batch."""
    with trainer_for(overrides) as (trainer, examples), torch.profiler.profile(record_shapes=True) as profile:
        trainer.gradients(trainer.pack(examples))
        shape = list(trainer.network.model.model.layers[0].mlp.gate_proj.weight.shape)
    return sum(each.name == "aten::linear" and each.input_shapes[1] == shape for each in profile.events())


def test_selective_checkpointing_keeps_the_projections(cases):
    modes = [f"train.activation_checkpointing={mode}" for mode in ("false", "selective", "true")]
    assert [cases.ranks.run(1, base_matmuls, cases.overrides("llama", mode))[0] for mode in modes] == [2, 2, 4]
