"""Each recipe on a GPU, with variants of the adapter mixed in, against the oracle on the CPU."""

import pytest

from tests.gpu.runs import DeviceCases
from tests.support.cases import BATCH_SIZE
from tests.support.jobs import Jobs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
RECIPES = ["dora", "qlora", "dpo", "mlm", "kd", "idefics3", "llama4"]


def check(folder, device, name):
    cases = DeviceCases(folder, device)
    job, steps = Jobs(cases)(name), 3
    result = cases.start("llama", 1, *job.keys, f"train.max_steps={steps}")
    expected = job.expected(steps, BATCH_SIZE, **cases.optimizer)
    assert result.column("loss") == pytest.approx(expected.losses, rel=1e-3)
    assert result.column("grad_norm") == pytest.approx(expected.grad_norms, rel=5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe(tmp_path, name):
    check(tmp_path, "cuda", name)


@pytest.mark.full
def test_the_comparison_itself_on_a_cpu(tmp_path):
    check(tmp_path, "cpu", "dpo")
