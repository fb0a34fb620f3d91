import pytest

from ftkit.config.compose import Request
from ftkit.config.sweep import read_sweep
from ftkit.errors import UserError


def sweep(*words):
    trials = read_sweep(Request(words)).grid()
    for trial in trials:
        trial.compose()
    return trials


def test_each_combination_has_a_folder_named_after_it():
    trials = sweep("seed=range(1,3)", "output_dir=out", "optimizer.lr=1e-4,3e-4")
    configs = [trial.compose().config for trial in trials]
    assert [(each.seed, each.optimizer.lr) for each in configs] == [(1, 1e-4), (1, 3e-4), (2, 1e-4), (2, 3e-4)]
    assert configs[1].output_dir == "out/optimizer.lr=3e-4__seed=1"


def test_folders_that_differ_already_are_kept():
    trials = sweep("lora.rank=8,16", "output_dir=out/r${lora.rank}")
    assert [trial.compose().config.output_dir for trial in trials] == ["out/r8", "out/r16"]


def test_lists_quotes_and_paths():
    trials = sweep("lora.target_modules=[q_proj,v_proj],all-linear", "dataset.system_prompt='Be brief, kind'")
    assert [trial.compose().config.lora.target_modules for trial in trials] == [("q_proj", "v_proj"), "all-linear"]
    assert trials[0].compose().config.dataset.system_prompt == "Be brief, kind"
    first, second = sweep("dataset.path=../it's/é,../it's/è", "output_dir=out")
    assert second.compose().config.dataset.path == "../it's/è"
    assert first.folder != second.folder and {str(first.folder.parent), str(second.folder.parent)} == {"out"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["lora.rank=8,0"], "lora.rank cannot be 0"),
        (["lora.rank=8,"], "empty value"),
        (["lora.rank=8,8"], "each value once"),
        (["seed=range(0,10000000000)"], "more than 1,000"),
        (["seed=range(a)"], "Cannot read the values"),
        (["seed=1,2", "resume=auto"], "output_dir, which is not set"),
        (["dpo.beta=0.1,0.2"], "With dpo.beta=0.2: "),
    ],
)
def test_a_mistake_in_any_combination(words, message):
    with pytest.raises(UserError, match=message):
        sweep(*words)
