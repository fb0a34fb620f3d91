"""`ftkit prepare` leaves nothing slow for a run's start."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from ftkit.cli import prepare
from ftkit.data.cache import cache_folder
from ftkit.errors import UserError
from ftkit.runtime import hub
from tests.support.cases import make_row
from tests.support.hub import Hub
from tests.support.resuming import files_of


def test_a_prepared_run_tokenises_nothing(cases, capsys):
    words, before = cases.overrides("llama", rows=[make_row(9, 4, "prepared")]), files_of(cache_folder() / "data")
    prepare.main(words)
    prepared = files_of(cache_folder() / "data")
    assert len(prepared) > len(before) and str(cases.model("llama")) in capsys.readouterr().err
    cases.train("llama", 1, *words)
    assert files_of(cache_folder() / "data") == prepared


def test_it_fetches_the_weights_after_the_data_has_passed(cases, monkeypatch, tmp_path):
    fetched = []
    monkeypatch.setattr(hub, "_fetch", lambda _, __, weights: fetched.append(weights) or cases.model("llama"))
    with pytest.raises(UserError, match=r"absent\.jsonl"):
        prepare.main(["model.path=someone/model", f"dataset.path={tmp_path / 'absent.jsonl'}"])
    assert fetched and not any(fetched)
    prepare.main(["model.path=someone/model", f"dataset.path={cases.data}"])
    assert fetched[-1] is True


def test_a_broken_download_is_found_before_the_job_is_queued(cases, tmp_path):
    weights = shutil.copytree(cases.model("llama"), tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UserError, match="Cannot read the weights"):
        prepare.main([f"model.path={weights.parent}", f"dataset.path={cases.data}"])


def test_it_prepares_an_encoder_and_a_teacher(cases, capsys):
    data = f"dataset.path={cases.data}"
    prepare.main(["recipe=lora_mlm_distributed", f"model.path={cases.model('modernbert')}", data])
    student, teacher = cases.model("llama"), cases.model("gemma2")
    prepare.main(["recipe=lora_kd_distributed", f"model.path={student}", f"kd.teacher={teacher}", data])
    said = capsys.readouterr().err
    assert str(cases.model("modernbert")) in said and f"The teacher is in {teacher}" in said


@pytest.mark.full
def test_what_it_fetched_on_a_bad_day_trains_offline_after_the_hub_has_moved_on(cases, tmp_path):
    def push_rows(*seeds):
        lines = [json.dumps(make_row(9, 4, seed)).encode() for seed in seeds]
        return server.push("owner/set", dict(zip(("train.jsonl", "test.jsonl"), lines, strict=True)))

    def ftkit(*command, **variables):
        keys = ("model.path=owner/model", "dataset.path=owner/set", "dataset.val_split=test", "train.self_check=off")
        environment = os.environ | server.environment(tmp_path / "home") | variables
        done = subprocess.run([sys.executable, *command, *keys], env=environment, capture_output=True, timeout=300)
        assert done.returncode == 0, done.stderr.decode()

    with Hub() as server:
        prepared = {server.push("owner/model", cases.model("llama")), push_rows(1, 2)}
        server.fault = lambda number, *_: (503, 429)[number % 2] * (number % 7 == 0)
        ftkit("-m", "ftkit.cli.main", "prepare")
        server.push("owner/model", cases.model("gemma2"))
        server.fault = lambda *_: None
        ftkit("-m", "ftkit.cli.main", "data")  # it sees the newer model, and fetches no weights
        server.requests.clear()
        launch = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2")
        ftkit(*launch, "-m", "ftkit.run", f"output_dir={tmp_path / 'run'}", HF_HUB_OFFLINE="1")
    (manifest,) = tmp_path.glob("run/checkpoints/*/checkpoint.json")
    assert all(commit in manifest.read_text() for commit in prepared) and not server.requests
