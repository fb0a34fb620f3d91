"""An objective's own parameters would be neither trained nor saved."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from ftkit.errors import UserError
from ftkit.objectives.sft import NextTokenLoss
from ftkit.train.objective_check import refuse_own_parameters
from tests.support.processes import FAULTY_RECIPE


def _closure():
    head = nn.Linear(2, 1)
    return lambda hidden: head(hidden)


@pytest.mark.parametrize(
    "held",
    [nn.Linear(2, 1), {"heads": [SimpleNamespace(own=nn.Linear(2, 1))]}, torch.ones(1, requires_grad=True), _closure()],
)
def test_a_parameter_is_found_wherever_the_objective_holds_it(held):
    objective, network = NextTokenLoss(), nn.Linear(2, 2)
    objective.allowed = (network, network.weight, nn.Linear(2, 1).requires_grad_(False))
    refuse_own_parameters(objective, network)
    objective.held = held
    with pytest.raises(UserError, match=r"NextTokenLoss\.held.* requires gradients"):
        refuse_own_parameters(objective, network)


def test_a_run_refuses_it(cases, tmp_path):
    recipe = FAULTY_RECIPE.read_text().replace(
        "strike(setup.config, 0)", "cls.head = __import__('torch').nn.Linear(2, 1)"
    )
    (tmp_path / "head.py").write_text(recipe)
    with pytest.raises(UserError, match=r"Faulty\.head\.weight requires gradients"):
        cases.train("llama", 1, f"recipe={tmp_path / 'head.py'}")
