"""What images change in a plan for a GPU."""

import dataclasses

import pytest

from ftkit.errors import UserError
from tests.plan.test_planner import GPUS, plan

ELSEWHERE = dataclasses.replace(GPUS, elsewhere=True)  # as for `ftkit plan`, which assumes Triton


def test_only_images_that_attend_in_both_directions_rule_flash_out():
    assert plan("gemma3_vision", ELSEWHERE).attention == "flash"
    assert plan("gemma3_vision", ELSEWHERE, image_share=0.5).attention == "flex"
    assert plan("qwen3_vl", ELSEWHERE, image_share=0.5).attention == "flash"
    with pytest.raises(UserError, match="no mask for bidirectional attention within an image"):
        plan("gemma3_vision", ELSEWHERE, "model.attention=flash", image_share=0.5)
