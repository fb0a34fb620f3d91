"""The real client: offline, read back from its files, and online against a server on the loopback interface."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ftkit.cli import run
from ftkit.config.compose import compose
from ftkit.errors import UserError
from ftkit.train.tracking.checks import check_trackers
from ftkit.train.tracking.lines import read_samples
from tests.support.cases import Result, assert_same
from tests.support.processes import Nodes, wait_until
from tests.support.resuming import auto, checkpoint, died_after
from tests.support.tracking import Server, logged_in, run_in, sealed_environment

full = pytest.mark.full
LOGIN = {"WANDB_API_KEY": "a" * 40}
OFFLINE = ("wandb.project=tests", "wandb.mode=offline")
ONLINE = ("wandb.project=tests",)
EVERY_STEP = ("checkpoint.every_steps=1", "checkpoint.keep_last=null")


@pytest.fixture(scope="module")
def train(cases, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")

    def run(*overrides, size=1, **environment):
        words = cases.overrides("llama", "samples.max_new_tokens=3", *EVERY_STEP, *overrides)
        said = cases.ranks.run(size, run_in, sealed_environment(home, **environment), words)[0]
        return Result(Path([word for word in words if word.startswith("output_dir=")][-1].partition("=")[2])), said

    return run


@pytest.fixture(scope="module")
def first(cases, train):
    more = ("wandb.entity=team", "wandb.log_adapter=true", f"dataset.val_path={cases.data}", "eval.every_steps=2")
    return train(*OFFLINE, *more, "samples.count=4", size=2)


def test_one_rank_logs_the_config_metrics_samples_and_adapter(cases, first):
    result, said = first
    assert_same(result.outcome, cases.expected("llama"))
    (logged,) = logged_in(result.folder)
    assert (logged.run.project, logged.run.entity, logged.run.display_name) == ("tests", "team", result.folder.name)
    assert logged.config["optimizer"]["lr"] == 1e-2 and logged.config["plan"]["ranks"] == 2
    rows = [{name: value for name, value in row.items() if name[0] != "_"} for row in logged.rows]
    assert [row for row in rows if "samples.path" not in row] == result.lines
    samples = read_samples(result.folder)
    assert logged.tables == [samples[:4], samples[4:], samples] and len(samples) == 8
    (adapter,) = [artifact for artifact in logged.all("artifact") if artifact.type == "model"]
    stored = {entry.path: Path(entry.local_path).read_bytes() for entry in adapter.manifest.contents}
    assert stored == {file.name: file.read_bytes() for file in (result.folder / "adapter").iterdir()}
    assert [each.exit_code for each in logged.all("exit")] == [0]
    assert f"wandb sync {logged.folder}" in said and "warning: W&B" not in said


def test_a_copied_earlier_checkpoint_continues_the_run_in_another_folder(cases, train, first):
    copy = shutil.copytree(checkpoint(first[0], 1), cases.fresh_path())
    result, _ = train(*OFFLINE, f"resume={copy}", "optimizer.lr=0.5")
    (before,), (after,) = logged_in(first[0].folder), logged_in(result.folder)
    assert (after.run.run_id, after.run.display_name) == (before.run.run_id, before.run.display_name)
    assert after.column("lr") == [(2, 0.5), (3, 0.5)]
    assert not [artifact for artifact in after.all("artifact") if artifact.type == "model"]


@full
def test_the_runs_of_a_sweep_from_one_checkpoint_each_get_their_own(cases, first, tmp_path, monkeypatch):
    for name, value in sealed_environment(tmp_path).items():
        monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
    words = (*OFFLINE, f"resume={checkpoint(first[0], 2)}", f"output_dir={tmp_path / 'sweep'}", "optimizer.lr=0.1,0.2")
    run.main(["-m", *cases.overrides("llama", *words, f"dataset.val_path={cases.data}")])
    folders = (first[0].folder, *(tmp_path / "sweep").iterdir())
    assert len({logged_in(folder)[0].run.run_id for folder in folders}) == 3


def _steps_logged(folder):
    return [(row["step"], "lr" in row) for part in logged_in(folder) for row in part.rows]


@pytest.mark.parametrize("lost", ["nothing", "the last rows", pytest.param("all", marks=full)])
def test_offline_each_step_is_logged_once_after_a_kill(cases, train, lost):
    words = (*OFFLINE, f"dataset.val_path={cases.data}", "eval.every_steps=1")
    result = died_after(cases, train(*words)[0], 2)
    expected = _steps_logged(result.folder)
    (file,) = result.folder.glob("wandb/offline-run-*/*.wandb")
    content = file.read_bytes()
    file.write_bytes(content[: {"nothing": None, "the last rows": content.index(b"\x09eval_loss"), "all": 0}[lost]])
    next(result.folder.glob("wandb/ftkit-logged-*")).unlink()  # only a finished start writes its last step there
    assert (_steps_logged(result.folder) == expected) == (lost == "nothing")
    train(*words, *auto(result))
    assert _steps_logged(result.folder) == expected and len(expected) == 7
    assert not read_samples(result.folder)  # a tracker gets no rows unless they are asked for


def test_a_checkpoint_sends_no_run_to_its_own_project(train, first):
    resume = f"resume={checkpoint(first[0], 2)}"
    assert compose([resume]).config.wandb == compose([]).config.wandb
    result, said = train(resume)
    assert not (result.folder / "wandb").exists() and "wandb.project=tests" in said and "Changed: wandb" not in said


@full
@pytest.mark.parametrize("other", ["wandb.project=mine", "wandb.name=branch"])
def test_another_project_or_name_is_a_new_run_with_the_whole_history(train, first, other):
    result, _ = train(*OFFLINE, other, f"resume={checkpoint(first[0], 2)}")
    (logged,) = logged_in(result.folder)
    assert logged.run.run_id != logged_in(first[0].folder)[0].run.run_id and not logged.run.entity
    assert [step for step, _ in logged.column("loss")] == [1, 2, 3]


def test_disabled_starts_nothing_and_a_bad_project_is_refused(train):
    assert not (train("wandb.project=tests", WANDB_MODE="disabled")[0].folder / "wandb").exists()
    with pytest.raises(UserError, match=r"wandb\.entity"):
        check_trackers(compose(["wandb.project=team/tests"]).config)


@full
def test_online_a_resume_from_before_the_last_logged_step_loses_no_row(cases, train):
    with Server() as server:
        result, said = train(*ONLINE, "wandb.wait_seconds=100", url=server.url, **LOGIN)
        assert "/team/tests/runs/" in said and "warning" not in said
        again = auto(died_after(cases, result, 1))
        train(*ONLINE, "wandb.wait_seconds=100", *again, "optimizer.lr=0.5", url=server.url, **LOGIN)
    assert [(row["step"], row["lr"]) for row in server.rows] == [(1, 0.01), (2, 0.01), (3, 0.01), (2, 0.5), (3, 0.5)]
    assert [row["_step"] for row in server.rows] == [0, 1, 2, 3, 4]
    assert len(server.ids) == 1 and server.exits == [0, 0]


@full
def test_the_offline_parts_of_a_resumed_run_sync_into_one(train, tmp_path):
    result, _ = train(*ONLINE, "wandb.mode=offline", "train.max_steps=2")
    train(*ONLINE, "wandb.mode=offline", *auto(result))
    with Server() as server:
        environment = os.environ | sealed_environment(tmp_path, server.url, **LOGIN)
        for part in logged_in(result.folder):
            command = [sys.executable, "-m", "wandb", "sync", part.folder]
            given = {name: value for name, value in environment.items() if value is not None}
            subprocess.run(command, env=given, cwd=tmp_path, stdin=subprocess.DEVNULL, check=True, timeout=100)
    assert [(row["_step"], row["step"]) for row in server.rows] == [(0, 1), (1, 2), (2, 3)] and len(server.ids) == 1


@full
@pytest.mark.parametrize("fault", ["no login", "wrong key", "closed port", "silent server"])
def test_without_a_server_the_run_is_logged_offline(cases, train, fault):
    with Server() as refusing, socket.create_server(("127.0.0.1", 0)) as silent:
        refusing.failing, refusing.status = ["/"], 401
        urls = {"wrong key": refusing.url, "silent server": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        wait = f"wandb.wait_seconds={100 if fault in ('no login', 'wrong key') else 1}"
        result, said = train(*ONLINE, wait, url=urls.get(fault), **({} if fault == "no login" else LOGIN))
    assert_same(result.outcome, cases.expected("llama"))
    (logged,) = logged_in(result.folder)
    assert [loss for _, loss in logged.column("loss")] == result.column("loss") and logged.all("exit")
    assert {"no login": "wandb login", "wrong key": "--relogin"}.get(fault, "has not answered") in said


@full
def test_an_upload_that_the_server_holds_up_ends_after_the_run(train):
    with Server() as server:
        server.failing = ["file_stream"]
        _, said = train(*ONLINE, "wandb.wait_seconds=5", url=server.url, **LOGIN)
        assert "in the background" in said and not server.rows
        server.failing = []
        wait_until(lambda: server.exits)
    assert [row["step"] for row in server.rows] == [1, 2, 3]


@full
def test_it_catches_up_after_an_outage_and_a_signal_ends_the_run_as_ever(cases, tmp_path):
    words = cases.overrides("llama", *ONLINE, "train.max_steps=1000000", f"output_dir={tmp_path / 'run'}")
    with Server() as server:
        server.failing, server.status = ["/"], 404
        environment = {
            name: value for name, value in sealed_environment(tmp_path, server.url, **LOGIN).items() if value
        }
        with Nodes(tmp_path / "nodes", 1, words, environment) as nodes:
            wait_until(lambda: server.refused and "cannot be reached" in nodes.said())
            server.failing = []
            wait_until(lambda: "/team/tests/runs/" in nodes.said())
            os.kill(nodes.processes[0].pid, signal.SIGTERM)
            assert nodes.wait() == [143] and "is saved in" in nodes.said() and "wandb:" not in nodes.said()
        wait_until(lambda: server.exits)
    assert [row["loss"] for row in server.rows] == Result(tmp_path / "run").column("loss") and server.exits == [1]


@full
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_offline_each_step_is_logged_once_when_every_process_of_the_job_is_signalled(cases, train, tmp_path, number):
    run, keys = Result(tmp_path / "run"), (*OFFLINE, "train.max_steps=400", "checkpoint.every_steps=7")
    environment = {name: value for name, value in sealed_environment(tmp_path).items() if value}
    with Nodes(tmp_path / "nodes", 1, cases.overrides("llama", *keys, *auto(run)), environment) as nodes:
        wait_until(lambda: any(each.rows for each in logged_in(run.folder)) or (run.folder / "adapter").exists())
        rank = psutil.Process(nodes.processes[0].pid)
        for process in (job := [rank, *rank.children(recursive=True)]):
            process.send_signal(number)
        nodes.wait()
        for process in psutil.wait_procs(job[1:], timeout=1)[1]:  # as a scheduler does when the job has ended
            process.kill()
    train(*keys, "checkpoint.keep_last=1", *auto(run))
    assert [step for step, _ in _steps_logged(run.folder)] == list(range(1, 401))
