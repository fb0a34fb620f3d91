"""Sweeps, a user's own code and presets, and `ftkit ls`."""

import json
import sys

import pytest

from ftkit.cli import ls, plan, run
from ftkit.errors import UserError
from tests.cli.test_run import TORCHRUN, start
from tests.support import resuming
from tests.support.cases import Result, assert_same, write_rows

RECIPE = '''"""Trains on half of the loss."""
from halving import Halved

import ftkit

recipe = ftkit.Recipe(objective=Halved)
'''
OBJECTIVE = """
from ftkit.objectives.sft import NextTokenLoss


class Halved(NextTokenLoss):
    def count(self, examples):
        return 2 * super().count(examples)
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    files = {
        "recipe/halved.py": RECIPE,
        "recipe/halving.py": OBJECTIVE,
        "dataset/nested.yaml": f"path: {tmp_path}/nested.jsonl\ntransform: {tmp_path}/rows.py:unwrap\n",
        "model/broken.yaml": "path: [",
        "rows.py": "def unwrap(row):\n    return row['inner']\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.mark.parametrize("recipe", ["halved", "{own}/recipe/halved.py"])
def test_an_own_recipe_preset_and_transform(cases, own, recipe):
    write_rows(own / "nested.jsonl", [{"inner": row} for row in cases.rows])
    words = [word for word in cases.overrides("llama", "train.max_steps=1") if not word.startswith("dataset.path")]
    chosen = [f"recipe={recipe.format(own=own)}", "dataset=nested", f"output_dir={own / 'out'}"]
    run.main([*words, *chosen, "--config-dir", str(own)])
    assert Result(own / "out").column("loss") == pytest.approx([cases.expected("llama").losses[0] / 2], rel=1e-4)


def test_ls_shows_own_presets_without_running_them(own, capsys):
    ls.main(["--config-dir", str(own)])
    lines = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines() if " " in line)
    assert lines["recipe=halved"] == "(yours) Trains on half of the loss."
    assert lines["model=qwen3_8b"] == "Qwen/Qwen3-8B" and "cannot be read" in lines["model=broken"]


def test_ls_loads_no_torch():
    done = start(sys.executable, "-X", "importtime", "-m", "ftkit.cli.main", "ls")
    assert done.returncode == 0 and "recipe=lora_distributed" in done.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.full
def test_a_sweep_trains_each_run_as_if_alone_and_resumes(cases, tmp_path):
    words = ["--multirun", *cases.overrides("llama", f"output_dir={tmp_path}")]
    for word, message in [
        ("recipe=lora_distributed,missing.py", "does not exist"),
        (f"dataset.path={cases.data},missing.jsonl", "does not exist"),
        (f"model.path={cases.model('llama')},{tmp_path / 'missing'}", "neither a folder"),
        ("parallel.tp=1,2", "need 2 ranks"),
    ]:
        with pytest.raises(UserError, match=message):
            run.main([*words, word])
    assert not list(tmp_path.iterdir())

    run.main([*words, "optimizer.lr=0,1e-2"])
    assert_same(Result(tmp_path / "optimizer.lr=1e-2").outcome, cases.expected("llama"))
    assert Result(tmp_path / "optimizer.lr=0").column("lr") == [0, 0, 0]
    with pytest.raises(UserError, match="resume=auto"):
        run.main([*words, "optimizer.lr=1e-3,1e-2"])
    before = resuming.files_of(tmp_path / "optimizer.lr=1e-2")
    run.main([*words, "optimizer.lr=1e-3,1e-2", "resume=auto"])
    assert resuming.files_of(tmp_path / "optimizer.lr=1e-2") == before
    assert Result(tmp_path / "optimizer.lr=1e-3").column("lr") == [1e-3] * 3


@pytest.mark.full
def test_a_sweep_under_torchrun(cases, tmp_path):
    words = cases.overrides("llama", "lora.init_from=null", f"output_dir={tmp_path}", "lora.rank=8,4")
    done = start(*TORCHRUN, "--nproc_per_node=2", "-m", "ftkit.run", "--multirun", *words)
    assert done.returncode == 0 and done.stderr.count("Run 2 of 2") == 1, done.stderr
    for rank in (8, 4):
        assert json.loads((tmp_path / f"lora.rank={rank}/adapter/adapter_config.json").read_text())["r"] == rank
    alone = cases.train("llama", 1, "lora.init_from=null", "lora.rank=4")
    assert_same(Result(tmp_path / "lora.rank=4").outcome, alone.outcome)


@pytest.mark.parametrize(
    ("code", "message"),
    [("\ndef main(run:\n", r"SyntaxError.*mine\.py, line 2"), ("\n\nimport nowhere\n", "at line 3: No module named")],
)
def test_a_recipe_that_does_not_load_is_named_with_its_line(own, code, message):
    (own / "mine.py").write_text(code)
    with pytest.raises(UserError, match=message):
        run.main([f"recipe={own / 'mine.py'}"])


def test_a_recipe_that_does_not_exist_is_not_planned(own):
    with pytest.raises(UserError, match="does not exist"):
        plan.main([f"recipe={own / 'typo.py'}", "--device-memory", "80"])
