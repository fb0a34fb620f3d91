"""launch/slurm.sbatch: its decisions against stand-ins for SLURM's commands, and whole jobs on a real SLURM."""

import os
import signal
import time
from pathlib import Path

import pytest

from ftkit.runtime.job_progress import record_progress
from tests.support.cases import Result
from tests.support.launching import ROOT, SETTINGS, faulty, launched
from tests.support.processes import faults, wait_until
from tests.support.ranks import TIMEOUT
from tests.support.resuming import assert_identical, checkpoint, saved_names
from tests.support.slurm import NODES, slurm_cluster

SCRIPT = ROOT / "launch/slurm.sbatch"

# srun runs until it is signalled, unless ENDS_WITH gives its status.
_STAND_INS = {
    "srun": (
        'trap "sleep 0.3; echo saved >> calls; exit $STOPS_WITH" USR1 TERM; echo "$HEAD_NODE $NNODES $*" >> calls; '
        'echo $$ > pid; [ -n "$ENDS_WITH" ] && exit "$ENDS_WITH"; while :; do sleep 0.05; done'
    ),
    "scancel": '[ "$*" = "--signal=USR1 77" ] && kill -USR1 "$(cat pid)"',
    "scontrol": (
        'case "$*" in "show hostnames "*) printf "n1\\nn2\\n";; "show job 77") echo "PreemptTime=$PREEMPTED";; '
        '*) echo "$*" >> calls;; esac'
    ),
}


@pytest.fixture
def start_job(tmp_path, monkeypatch):
    """Run the script once as job 77, let `event` happen, and return its status and its calls of the stand-ins."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FTKIT_PROGRESS_DIR", str(tmp_path / ".ftkit-job-77"))  # as the ranks have it
    for name, script in _STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def start(event=None, steps=0, **variables):
        environment = {
            "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
            "SLURM_JOB_ID": "77",
            "SLURM_JOB_NODELIST": "n[1-2]",
            "SLURM_JOB_NUM_NODES": "2",
            "PREEMPTED": "2026-01-01T00:00:00" if event == "pre-emption" else "None",
            "STOPS_WITH": "143",
            "ENDS_WITH": "",
        }
        for name in ("pid", "calls"):
            Path(name).write_text("")
        with launched([SCRIPT, "output_dir=a b"], tmp_path / "log", environment | variables) as job:
            if event:
                wait_until(Path("pid").read_text)
                record_progress("train", steps)
                job.send_signal(signal.SIGUSR1 if event == "time limit" else signal.SIGTERM)
            if event in ("pre-emption", "scancel"):
                os.kill(int(Path("pid").read_text()), signal.SIGTERM)
            return job.wait(TIMEOUT), Path("calls").read_text().splitlines()

    return start


@pytest.mark.parametrize(
    ("event", "steps", "variables", "status", "calls"),
    [
        ("time limit", 5, {}, 143, ["saved", "requeue 77"]),
        ("time limit", 0, {}, 2, ["saved"]),
        ("time limit", 5, {"STOPS_WITH": "2"}, 2, ["saved"]),
        ("pre-emption", 0, {}, 143, ["saved", "requeue 77"]),
        ("scancel", 5, {}, 143, ["saved"]),
        *((None, 0, {"ENDS_WITH": str(status)}, status, []) for status in (0, 1, 2)),
    ],
)
def test_only_an_interrupted_job_is_requeued(start_job, event, steps, variables, status, calls):
    srun = "n1 2 --kill-on-bad-exit=0 python -m ftkit.cli.main launch output_dir=a b"
    assert start_job(event, steps, **variables) == (status, [srun, *calls])
    assert Path(".ftkit-job-77").exists() == ("requeue 77" in calls)


def test_work_that_an_earlier_start_had_done_is_no_progress(start_job):
    assert [start_job("time limit", steps)[0] for steps in (5, 6, 6)] == [143, 143, 2]


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        ("a.sif", "apptainer exec --nv --bind {mounts} --pwd {here} a.sif"),
        ("team/ftkit:1", "--container-image=team/ftkit:1 --container-mounts={mounts} --container-workdir={here}"),
    ],
)
def test_the_ranks_run_in_the_container(start_job, tmp_path, image, expected):
    _, (srun,) = start_job(ENDS_WITH="0", CONTAINER_IMAGE=image, CONTAINER_MOUNTS="/a:/b")
    mounts = f"{tmp_path}:{tmp_path},{tmp_path}/.ftkit-job-77:{tmp_path}/.ftkit-job-77,/a:/b"
    assert f" {expected.format(mounts=mounts, here=tmp_path)} python -m ftkit.cli.main launch " in srun
    assert start_job(CONTAINER_IMAGE=image, CONTAINER_RUNTIME="docker") == (2, [])


class Job:
    """A job on two nodes of the real SLURM. It is under way, and hangs after step 3."""

    def __init__(self, slurm, cases, *options, also=()):
        self.slurm, self.run, self.folder = slurm, Result(cases.fresh_path()), cases.fresh_path()
        self.folder.mkdir()
        command = ["sbatch", "--parsable", "--nodes=2", "--time=60", "--output=log", *options, SCRIPT]
        variables = faults([0, 4, "hang"], *also) | {"GLOO_SOCKET_IFNAME": "lo", "NPROC_PER_NODE": "1"}
        self.run.folder.with_suffix(".slow").touch()  # a fault of that kind waits until this is deleted
        self.number = slurm(*command, *faulty(cases, self.run), cwd=self.folder, **variables)
        self.wait(lambda _: self.run.folder.with_suffix(".hang").exists())

    def wait(self, condition=lambda _: False):
        """Return the job's fields once they meet the condition, or the job has ended."""
        deadline = time.monotonic() + TIMEOUT
        while not condition(job := self.slurm.job(self.number)) and job["JobState"] not in ("COMPLETED", "FAILED"):
            assert time.monotonic() < deadline, f"{job}\n{self.said()}"
            time.sleep(0.5)
        return job

    def said(self):
        return (self.folder / "log").read_text()


@pytest.fixture
def slurm():
    with slurm_cluster() as cluster:
        yield cluster
        cluster("scancel", "--user=root")
        wait_until(lambda: not cluster("squeue", "--noheader"))  # a job's processes are no children of the daemons


@pytest.mark.full
@pytest.mark.parametrize("event", ["plain", "graceful", "node failure"])
def test_a_job_resumes_after_pre_emption_or_a_node_failure(slurm, cases, event):
    job = Job(slurm, cases, "--partition=graceful" if event == "graceful" else "--partition=plain")
    if event == "node failure":
        slurm("scontrol", "update", f"NodeName={NODES[1]}", "State=DOWN", "Reason=test")
        job.wait(lambda job: job["JobState"] == "PENDING")
        slurm("scontrol", "update", f"NodeName={NODES[1]}", "State=RESUME")
    else:
        slurm("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true", cwd=job.folder)
    ended = job.wait()
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "1"), job.said()
    assert event == "node failure" or "3 of 6 steps are done" in job.said()
    assert_identical(job.run, cases.train("llama", 2, *SETTINGS))
    assert [each.name for each in job.folder.iterdir()] == ["log"]


@pytest.mark.full
def test_the_time_limit_requeues_a_job_only_after_progress(slurm, cases):
    job = Job(slurm, cases, also=[[0, 0, "slow"]])
    job.run.folder.with_suffix(".slow").unlink()  # the next start-up outlasts any limit
    slurm("scontrol", "update", f"JobId={job.number}", "TimeLimit=6")
    job.wait(lambda job: job["Restarts"] == "1")
    assert saved_names(job.run) == [checkpoint(job.run, 3).name], job.said()
    ended = job.wait()
    assert (ended["JobState"], ended["ExitCode"], ended["Restarts"]) == ("FAILED", "2:0", "1"), job.said()
    assert job.said().count("so it is not requeued") == 1
