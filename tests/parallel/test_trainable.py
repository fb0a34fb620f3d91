"""The owner of the trainable parameters, in the ways that only bfloat16 or several ranks can show."""

import numpy as np
import pytest
import torch

from ftkit.data.example import Example
from ftkit.errors import UserError
from ftkit.parallel.verification import verify_gradients
from tests.support.building import trainer_for
from tests.support.cases import RESIDENT, SHARDED, make_row

BFLOAT16 = "model.dtype=bfloat16"
ROW = Example(*map(np.array, make_row(12, 8, 0).values()))


def gradients_of_copies(overrides, counts):
    with trainer_for(overrides) as (trainer, _):
        found = []
        for count in counts:
            trainer.gradients(trainer.pack(dict.fromkeys(range(count), ROW)))
            found.append(torch.cat([each.flatten() for each in trainer.trainable.whole_gradients().values()]).tolist())
    return found


def test_micro_batches_add_up_in_float32(cases):
    """With a power of two, each micro-batch's gradient is exactly that share of the one row's."""
    words = cases.overrides("llama", BFLOAT16, "dataset.packing=false")
    one, many = map(torch.tensor, cases.ranks.run(1, gradients_of_copies, words, (1, 32))[0])
    assert (many - one).norm() < 1e-6 * one.norm()


def losses_around_a_reference(overrides):
    with trainer_for(overrides) as (trainer, examples):

        def loss():
            return trainer.evaluate(list(examples.values()), 8)["eval_loss"]

        first, reference = loss(), trainer.trainable.copy_values()
        trainer.update(trainer.gradients(trainer.pack(examples)), 0.01)
        with trainer.trainable.using(reference):  # before any pass has seen the new values
            of_the_reference = loss()
        return first, of_the_reference, loss()


@pytest.mark.parametrize(("size", "residence"), [(1, RESIDENT), (2, SHARDED)])
def test_the_compute_copy_follows_a_reference_in_and_out(cases, size, residence):
    words = cases.overrides("llama", BFLOAT16, residence)
    first, of_the_reference, trained = cases.ranks.run(size, losses_around_a_reference, words)[0]
    assert of_the_reference == first and trained < first - 0.01


def compute_dtypes(overrides):
    with trainer_for(overrides) as (trainer, _):
        lora = trainer.network.model.model.layers[0].mlp.down_proj.loras[0]
        return [str(each.dtype) for each in (lora.A, lora.B, lora.magnitude, *lora.parameters())]


def test_doras_magnitudes_are_never_rounded(cases):
    words = cases.overrides("llama", BFLOAT16, "lora.init_from=null", "lora.use_dora=true")
    assert cases.ranks.run(1, compute_dtypes, words)[0] == ["torch.bfloat16"] * 2 + ["torch.float32"] * 4


def step_past_the_last_mlp(overrides):
    """The second step skips a layer. Returns whether that moved the layer's adapters and others, and step counts."""
    with trainer_for(overrides) as (trainer, examples):
        trainable, step = trainer.trainable, trainer.pack(examples)
        trainer.update(trainer.gradients(step), 0.01)
        before = trainable.whole_values()
        trainer.network.model.model.layers[1].mlp.forward = torch.zeros_like
        trainer.update(result := trainer.gradients(step), 0.01)
        norm = torch.cat([each.flatten() for each in trainable.whole_gradients().values()]).norm()
        assert float(norm) == pytest.approx(min(0.5, result.grad_norm), rel=1e-4)  # the first step's are not in it
        after = trainable.whole_values()
        return {
            name: (not after[name].equal(before[name]), float(trainable.optimizer_of(name).state_of(name)["step"]))
            for name in before
        }


@pytest.mark.parametrize(("size", "residence"), [(1, RESIDENT), (2, SHARDED)])
def test_an_adapter_without_a_gradient_is_neither_stepped_nor_decayed(cases, size, residence):
    found = cases.ranks.run(size, step_past_the_last_mlp, cases.overrides("llama", residence))[0]
    assert found == {name: (False, 1) if "layers.1.mlp" in name else (True, 2) for name in found}


def verify_with_no_layer_called(overrides):
    with trainer_for(overrides) as (trainer, examples):
        for layer in trainer.network.model.model.layers:
            layer.forward = lambda hidden, **_: hidden
        trainer.gradients(trainer.pack(examples))
        verify_gradients(trainer.trainable, ())


def test_adapters_that_no_gradient_reaches_are_found(cases):
    with pytest.raises(UserError, match="got no gradient"):
        cases.ranks.run(1, verify_with_no_layer_called, cases.overrides("llama"))
