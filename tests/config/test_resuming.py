import shutil

import pytest

from ftkit.config.compose import compose
from ftkit.config.manifest import MANIFEST_FILE, Manifest, Progress, manifest_text
from ftkit.errors import UserError
from tests.support import resuming


def test_a_run_resumes_after_its_first_adapter_is_gone(cases):
    first = shutil.copytree(cases.adapter("llama"), cases.fresh_path())
    words = (f"lora.init_from={first}", "checkpoint.every_steps=2")
    whole = cases.train("llama", 1, *words)
    stopped = resuming.died_after(cases, whole, 2)
    shutil.rmtree(first)

    resuming.assert_identical(cases.train("llama", 1, *words, *resuming.auto(stopped)), whole)
    by_path = compose([f"resume={whole.folder}"], str(whole.folder / "config.yaml")).config.lora
    assert (by_path.rank, by_path.init_from) == (4, str(resuming.checkpoint(whole, 3)))
    with pytest.raises(UserError, match="no adapter in"):
        compose([*words, "resume=auto", f"output_dir={cases.fresh_path()}"])


def test_a_checkpoint_names_a_bundled_recipe_and_no_other(tmp_path):
    (folder := tmp_path / "checkpoints" / "step_000001").mkdir(parents=True)
    for saved, taken in (("lora_dpo_distributed", "lora_dpo_distributed"), ("theirs.py", "lora_distributed")):
        (folder / MANIFEST_FILE).write_text(manifest_text(Manifest(Progress(), {"recipe": saved}, {}, {})))
        assert compose([f"resume={tmp_path}"]).config.recipe == taken
    assert compose([f"resume={tmp_path}", "recipe=mine.py"]).config.recipe == "mine.py"
