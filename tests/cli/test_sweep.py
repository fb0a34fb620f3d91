"""Sweeps that go on after a failed run, and Hydra's real launcher and sweeper plugins."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest
import yaml

from ftkit.cli import run
from ftkit.errors import UserError
from tests.cli.test_run import TORCHRUN, start
from tests.support import resuming
from tests.support.cases import Result, assert_same
from tests.support.slurm import slurm_cluster

DIVERGES = ("optimizer.name=sgd", "optimizer.max_grad_norm=null")


def validated(cases, folder, *words):
    return ["-m", *cases.overrides("llama", f"output_dir={folder}", f"dataset.val_path={cases.data}", *words)]


def last_validation(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line["eval_loss"] for line in lines if "eval_loss" in line][-1]


def table(text):
    """Return the first cell of each row of the closing table."""
    return [line.split()[0] for line in text.rpartition("Training loss")[2].splitlines() if re.match(r"\S+=", line)]


def test_a_run_that_diverges_is_marked_and_tried_again_only_with_other_keys(cases, tmp_path, capsys):
    words = validated(cases, tmp_path, *DIVERGES, "checkpoint.every_steps=1", "optimizer.lr=0,1e38,1e-2")
    run.main(words)
    assert last_validation(tmp_path / "optimizer.lr=1e-2") < last_validation(tmp_path / "optimizer.lr=0")
    assert table(capsys.readouterr().err) == ["optimizer.lr=1e-2", "optimizer.lr=0", "optimizer.lr=1e38"]
    failed = tmp_path / "optimizer.lr=1e38"
    assert "not finite" in (failed / "failed.json").read_text()

    before = resuming.files_of(tmp_path)
    run.main([*words, "resume=auto"])
    assert "It failed before" in capsys.readouterr().err and resuming.files_of(tmp_path) == before
    with pytest.raises(UserError, match="Every run of the sweep failed"):
        run.main([*words[:-1], f"output_dir={failed}", "optimizer.lr=1e38", "resume=auto", "seed=1"])
    assert yaml.safe_load((failed / "config.yaml").read_text())["seed"] == 1
    assert (tmp_path / "optimizer.lr=1e38.failed" / "failed.json").exists()


@pytest.mark.full
def test_runs_are_ranked_by_the_selected_metric_and_a_higher_one_is_better(cases, tmp_path, capsys):
    (scorer := tmp_path / "scorer.py").write_text(
        "def length(completion_ids):\n    return list(map(len, completion_ids))"
    )
    run.main(
        validated(
            cases,
            tmp_path / "out",
            f"eval.metrics=[{scorer}:length]",
            "eval.select=length",
            "eval.max_new_tokens=1,3,2",
        )
    )
    assert table(capsys.readouterr().err) == [f"eval.max_new_tokens={count}" for count in (3, 2, 1)]


@pytest.mark.full
def test_a_run_with_a_bad_row_is_tried_again_once_it_is_mended(cases, tmp_path):
    (bad := tmp_path / "bad.jsonl").write_text(cases.data.read_text() + '{"input_ids": [1,\n')
    words = ["-m", *cases.overrides("llama", f"output_dir={tmp_path / 'out'}", f"dataset.path={bad},{cases.data}")]
    run.main(words)
    (mark,) = tmp_path.glob("out/*/failed.json")
    assert "bad.jsonl:14" in mark.read_text() and len(list(tmp_path.glob("out/*/adapter"))) == 1
    bad.write_text(cases.data.read_text())
    run.main([*words, "resume=auto"])
    assert not mark.exists()
    assert_same(Result(mark.parent).outcome, cases.expected("llama"))


@pytest.mark.full
def test_a_sweep_from_a_checkpoint_can_be_repeated(cases, tmp_path):
    first = cases.train("llama", 1)
    words = ["-m", f"resume={first.folder}", f"output_dir={tmp_path}", "device=cpu", "train.self_check=off"]
    run.main([*words, "train.max_steps=4,5"])
    before = resuming.files_of(tmp_path)
    run.main([*words, "train.max_steps=4,5"])
    assert resuming.files_of(tmp_path) == before and len(Result(tmp_path / "train.max_steps=5").column("lr")) == 5


def test_a_file_can_hold_the_sweep(tmp_path, capsys):
    (file := tmp_path / "sweep.yaml").write_text(
        "hydra:\n  mode: MULTIRUN\n  sweep: {dir: out, subdir: 'n${hydra.job.num}'}\n"
        "  sweeper:\n    params:\n      lora.rank: 4,8\n      seed: 1,2\n      model: glob(qwen3_8*)"
    )
    run.main(["--config", str(file), "--cfg", "job", "seed=3"])
    configs = list(yaml.safe_load_all(capsys.readouterr().out))
    assert [(each["lora"]["rank"], each["seed"], each["output_dir"]) for each in configs] == [
        (4, 3, "out/n0"),
        (8, 3, "out/n1"),
    ]
    assert configs[0]["model"]["path"] == "Qwen/Qwen3-8B"


@pytest.mark.full
def test_optuna_searches_by_the_validation_loss(cases, tmp_path):
    search = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=3")
    words = (*search, "optimizer.lr=tag(log,interval(1e-5,1e-2))")
    with pytest.raises(UserError, match="no validation data"):
        run.main(["-m", *cases.overrides("llama", f"output_dir={tmp_path}", *words)])
    run.main(validated(cases, tmp_path, *words))
    losses = {folder.name: last_validation(folder) for folder in tmp_path.glob("optimizer.lr=*")}
    found = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert len(set(losses.values())) == 3 and found["best_value"] == min(losses.values())
    assert losses[f"optimizer.lr={found['best_params']['optimizer.lr']}"] == found["best_value"]
    run.main(validated(cases, tmp_path, *words, "resume=auto"))
    assert {folder.name for folder in tmp_path.glob("optimizer.lr=*")} == set(losses)


@pytest.mark.full
def test_submitit_sends_each_run_out_on_its_own_ranks(cases, tmp_path):
    launcher = ("hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2")
    run.main(["-m", *cases.overrides("llama", f"output_dir={tmp_path}", *launcher)])
    assert json.loads((tmp_path / "plan.json").read_text())["parallel"]["dp_shard"] == 2
    assert_same(Result(tmp_path).outcome, cases.expected("llama"))


@pytest.mark.full
def test_ranks_go_on_after_a_bad_row_in_a_search(cases, tmp_path):
    (bad := tmp_path / "bad.jsonl").write_text(cases.data.read_text() + '{"input_ids": [1,\n')
    search = ("hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", f"dataset.path={bad},{cases.data}")
    done = start(*TORCHRUN, "--nproc_per_node=2", "-m", "ftkit.run", *validated(cases, tmp_path / "out", *search))
    assert done.returncode == 0 and len(table(done.stderr)) == 2, done.stderr
    (mark,), (adapter,) = tmp_path.glob("out/*/failed.json"), tmp_path.glob("out/*/adapter")
    assert "bad.jsonl:14" in mark.read_text()
    assert_same(Result(adapter.parent).outcome, cases.expected("llama"))


@pytest.mark.full
@pytest.mark.parametrize("launcher", [[sys.executable], [*TORCHRUN, "--nproc_per_node=2"]], ids=["alone", "torchrun"])
def test_a_signal_stops_the_sweep_and_marks_nothing(cases, tmp_path, launcher):
    words = cases.overrides("llama", f"output_dir={tmp_path}", "train.max_steps=100000", "seed=1,2")
    metrics = tmp_path / "seed=1" / "metrics.jsonl"
    with open(tmp_path / "log", "w") as log:
        process = subprocess.Popen([*launcher, "-m", "ftkit.run", "-m", *words], stderr=log)
        while process.poll() is None and not (metrics.exists() and metrics.read_text()):
            time.sleep(0.2)
        os.kill(process.pid, signal.SIGTERM)
        assert process.wait(120) != 0
    assert (tmp_path / "log").read_text().count("Stopped by SIGTERM") == 1
    assert list(tmp_path.glob("seed=1/checkpoints/step_*"))
    assert not list(tmp_path.glob("*/failed.json")) and not (tmp_path / "seed=2").exists()


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_slurm_runs_each_run_on_two_nodes_and_one_diverges(cases, tmp_path):
    launcher = ("hydra/launcher=submitit_slurm", "hydra.launcher.nodes=2", "hydra.launcher.partition=plain")
    with slurm_cluster() as slurm:
        words = validated(cases, tmp_path, *DIVERGES, *launcher, "optimizer.lr=1e38,1e-2")
        slurm(sys.executable, "-m", "ftkit.run", *words, GLOO_SOCKET_IFNAME="lo")
    assert json.loads((tmp_path / "optimizer.lr=1e38" / "failed.json").read_text())["diverged"]
    assert json.loads((tmp_path / "optimizer.lr=1e-2" / "plan.json").read_text())["parallel"]["dp_shard"] == 2
    assert_same(Result(tmp_path / "optimizer.lr=1e-2").outcome, cases.train("llama", 1, *DIVERGES).outcome)
