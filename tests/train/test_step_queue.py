"""Each step is packed while the device runs the one before."""

import pytest

from ftkit.errors import UserError
from ftkit.objectives.sft import NextTokenLoss
from ftkit.train import trainer
from tests.support.cases import Result, run_ftkit


def order_of_events(overrides, opens_steps=False, fails_at=None):
    events, pack, read = [], trainer.Trainer.pack, trainer.read_numbers

    def noted_pack(self, examples, epoch):
        events.append("pack")
        if fails_at in examples:
            raise UserError("a bad row")
        return pack(self, examples, epoch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer.Trainer, "pack", noted_pack)
        patch.setattr(trainer, "read_numbers", lambda numbers: events.append("wait") or read(numbers))
        if opens_steps:
            patch.setattr(NextTokenLoss, "open_step", lambda _, examples, epoch: examples, raising=False)
        run_ftkit(overrides)
    return " ".join(events)


@pytest.mark.parametrize(
    ("opens_steps", "order"), [(False, "pack pack wait pack wait wait"), (True, "pack wait pack wait pack wait")]
)
def test_only_an_objective_that_may_need_the_model_waits_for_the_step_before(cases, opens_steps, order):
    assert cases.ranks.run(1, order_of_events, cases.overrides("llama"), opens_steps) == [order]


def test_a_bad_row_in_the_next_step_does_not_cost_this_one(cases):
    folder = cases.fresh_path()
    with pytest.raises(UserError, match="a bad row"):
        cases.ranks.run(1, order_of_events, cases.overrides("llama", f"output_dir={folder}"), False, 5)
    assert Result(folder).column("step") == [1]
