"""A model and a data set on the hub stay at the commits that a run began with."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import oracle
from tests.support.cases import Result, write_rows
from tests.support.hub import Hub
from tests.support.ranks import TIMEOUT
from tests.support.resuming import assert_identical, auto, died_after


@pytest.mark.full
def test_a_requeued_run_and_its_adapter_keep_their_commits_after_a_push(cases, tmp_path):
    def ftkit(*words, status=0, **more):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= hub.environment(tmp_path / "home") | more
        command = [sys.executable, "-m", "ftkit.cli.main", *map(str, words)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr * bool(status)

    (data := tmp_path / "data").mkdir()
    write_rows(data / "train.jsonl", cases.rows)
    write_rows(data / "test.jsonl", cases.rows[:4])
    keys = ("model.path=owner/model", "dataset.path=owner/data", "lora.init_from=null", "checkpoint.every_steps=2")
    words, run = cases.overrides("llama", *keys), Result(tmp_path / "run")
    with Hub() as hub:
        commit, data_commit = hub.push("owner/model", cases.model("llama")), hub.push("owner/data", data)
        ftkit("run", *words, *auto(run))
        assert json.loads((run.folder / "adapter" / "adapter_config.json").read_text())["revision"] == commit

        write_rows(data / "train.jsonl", cases.rows[1:])
        write_rows(data / "test.jsonl", cases.rows[:1])
        hub.push("owner/data", data)
        other = oracle.load_base(cases.model("llama"))
        other.model.norm.weight.data += 1
        other.save_pretrained(tmp_path / "other")
        hub.push("owner/model", tmp_path / "other")
        for offline in "01":
            ftkit("run", *words, *auto(requeued := died_after(cases, run, 2)), HF_HUB_OFFLINE=offline)
            assert_identical(requeued, run)

        scoring = ("eval", run.folder, "dataset.path=owner/data", "train.self_check=off", "--json")
        loss = json.loads(ftkit(*scoring, "model.path=owner/model", f"dataset.revision={data_commit}"))["loss"]
        trained = oracle.load_adapted(cases.model("llama"), run.folder / "adapter")
        assert loss == pytest.approx(oracle.mean_loss(trained, cases.rows[:4]), rel=1e-5)
        assert "trained on other base weights" in ftkit(*scoring, "model.revision=main", status=2)
