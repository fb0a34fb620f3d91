"""The scripts in launch/, with the real torchrun."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.cases import Result
from tests.support.processes import FAULTY_RECIPE, faults, free_port, wait_until
from tests.support.ranks import TIMEOUT
from tests.support.resuming import SCHEDULE, assert_identical, checkpoint, saved_names

ROOT = Path(__file__).parents[2]
SETTINGS = (*SCHEDULE, "lora.dropout=0.2")


@contextlib.contextmanager
def launched(command, log, environment):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with log.open("w") as file:
        options = {"env": os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"} | environment, "stdout": file}
        process = psutil.Popen(list(map(str, command)), stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in (*process.children(recursive=True), process):
                each.kill()
        process.wait()


def faulty(cases, run, *words):
    return cases.overrides("llama", *SETTINGS, f"recipe={FAULTY_RECIPE}", f"output_dir={run.folder}", *words)


@pytest.mark.parametrize(
    ("number", "size"),
    [
        (signal.SIGUSR1, 2),
        pytest.param(signal.SIGTERM, 1, marks=pytest.mark.full),
        pytest.param(signal.SIGKILL, 1, marks=pytest.mark.full),  # the rank notices that its launcher is gone
    ],
)
def test_a_signal_to_torchrun_saves_and_is_no_success(cases, number, size):
    run, log = Result(cases.fresh_path()), cases.fresh_path(".log")
    command = [ROOT / "launch/single_node.sh", *faulty(cases, run)]
    with launched(command, log, faults([0, 3, "hang"]) | {"NPROC_PER_NODE": str(size)}) as torchrun:
        wait_until(lambda: run.folder.with_suffix(".hang").exists() or torchrun.poll() is not None)
        workers = torchrun.children()
        torchrun.send_signal(number)
        assert torchrun.wait(TIMEOUT) != 0
        wait_until(lambda: not any(map(_is_alive, workers)))
    assert log.read_text().count("Step 2 is saved") == 1, log.read_text()
    assert saved_names(run) == [checkpoint(run, 2).name]


def _is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def two_nodes():
    """Each node's command prefix and environment: in network namespaces where they can be made, else on loopback."""
    names, addresses = [f"ftkit{os.getpid()}{side}" for side in "ab"], ["10.77.0.1", "10.77.0.2"]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
    for name, address in zip(names, addresses, strict=True):
        commands += [f"-n {name} {each}" for each in (f"addr add {address}/24 dev wire", "link set wire up")]
        commands.append(f"-n {name} link set lo up")

    def ip(command):
        return shutil.which("ip") and not subprocess.run(["ip", *command.split()], capture_output=True).returncode

    if all(map(ip, commands)):
        shared = {"HEAD_NODE": addresses[0], "GLOO_SOCKET_IFNAME": "wire"}
        yield [(["ip", "netns", "exec", names[node]], shared | {"NODE_ADDRESS": addresses[node]}) for node in (0, 1)]
    else:
        yield [([], {"HEAD_NODE": "localhost", "HEAD_PORT": str(free_port())})] * 2
    for name in names:
        ip(f"netns delete {name}")


@pytest.mark.full
def test_two_nodes_lose_a_rank_and_recover_by_themselves(cases, two_nodes):
    run, logs = Result(cases.fresh_path()), [cases.fresh_path(".log") for _ in two_nodes]
    command = [ROOT / "launch/multi_node.sh", *faulty(cases, run, "checkpoint.every_steps=1")]
    shared = faults([1, 4, "kill"]) | {"NNODES": "2", "NPROC_PER_NODE": "1"}
    with contextlib.ExitStack() as stack:
        agents = [
            stack.enter_context(launched([*prefix, *command], log, shared | own))
            for (prefix, own), log in zip(two_nodes, logs, strict=True)
        ]
        statuses = [agent.wait(TIMEOUT) for agent in agents]
    said = "".join(log.read_text() for log in logs)
    assert statuses == [0, 0] and "3 of 6 steps are done" in said, said
    assert_identical(run, cases.train("llama", 2, *SETTINGS))


def test_the_scripts_pass_shellcheck():
    if not shutil.which("shellcheck"):
        pytest.skip("needs shellcheck")
    subprocess.run(["shellcheck", *(ROOT / "launch").iterdir()], check=True)


# Stand-ins that act as SLURM's manual says. torchrun runs until it is signalled, and then fails as the real one does.
_STAND_INS = {
    "srun": 'shift; exec "$@"',
    "torchrun": (
        'trap "sleep 0.3; echo saved >> calls; exit 1" USR1 TERM; echo "$*" >> calls; echo $$ > pid; '
        '[ -n "$ENDS_WITH" ] && exit "$ENDS_WITH"; while :; do sleep 0.05; done'
    ),
    "scancel": '[ "$*" = "--signal=USR1 77" ] && kill -USR1 "$(cat pid)"',
    "scontrol": (
        'case "$*" in "show hostnames "*) printf "n1\\nn2\\n";; "show job 77") echo "PreemptTime=$PREEMPTED";; '
        '*) echo "$*" >> calls;; esac'
    ),
}


@pytest.mark.parametrize(
    ("event", "status", "calls"),
    [
        ("time limit", 1, ["saved", "requeue 77"]),
        ("pre-emption", 1, ["saved", "requeue 77"]),
        ("scancel", 1, ["saved"]),
        ("success", 0, []),
        ("failure", 1, []),
    ],
)
def test_the_slurm_script_requeues_only_an_interrupted_run(tmp_path, monkeypatch, event, status, calls):
    monkeypatch.chdir(tmp_path)
    for name, script in _STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    environment = {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "SLURM_JOB_ID": "77",
        "SLURM_JOB_NODELIST": "n[1-2]",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_SUBMIT_DIR": str(ROOT),
        "NPROC_PER_NODE": "8",
        "PREEMPTED": "2026-01-01T00:00:00" if event == "pre-emption" else "None",
        "ENDS_WITH": "" if calls else str(status),
    }
    with launched([ROOT / "launch/slurm.sbatch", "output_dir=a b"], tmp_path / "log", environment) as job:
        wait_until(lambda: Path("pid").exists() and Path("pid").read_text())
        if event == "time limit":
            job.send_signal(signal.SIGUSR1)
        elif calls:
            job.terminate()
            os.kill(int(Path("pid").read_text()), signal.SIGTERM)
        assert job.wait(TIMEOUT) == status
    arguments, *later = Path("calls").read_text().splitlines()
    assert "--nnodes 2" in arguments and "n1:20077" in arguments and arguments.endswith("resume=auto output_dir=a b")
    assert later == calls


@pytest.mark.full
def test_runs_killed_at_random_moments_resume_to_the_unbroken_run():
    command = [sys.executable, ROOT / "benchmarks/kill_and_resume.py", "--runs", "3"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert "3 of 3 killed runs resumed" in done.stdout, done.stdout + done.stderr
