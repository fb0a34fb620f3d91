"""`ftkit launch` and the scripts around it, with torch's real agent and rendezvous."""

import contextlib
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from ftkit.cli.launch import main
from ftkit.errors import UserError
from ftkit.runtime.launcher import _exit_status
from tests.support.cases import Result
from tests.support.launching import ROOT, SETTINGS, faulty, ip, kill_tree, launched
from tests.support.processes import faults, free_port, wait_until
from tests.support.ranks import TIMEOUT
from tests.support.resuming import assert_identical, checkpoint, saved_names

full = pytest.mark.full
SINGLE_NODE, MULTI_NODE = ROOT / "launch/single_node.sh", ROOT / "launch/multi_node.sh"


@pytest.fixture
def run(cases):
    return Result(cases.fresh_path())


@pytest.fixture
def log(cases):
    return cases.fresh_path(".log")


def wait_for_hang(run, *launchers):
    wait_until(lambda: run.folder.with_suffix(".hang").exists() or any(each.poll() is not None for each in launchers))


@full
@pytest.mark.parametrize(
    ("number", "size", "target", "status"),
    [
        (signal.SIGUSR1, 2, "launcher", 128 + signal.SIGUSR1),
        (signal.SIGTERM, 1, "launcher", 143),
        (signal.SIGTERM, 2, "rank", 143),
        (signal.SIGKILL, 1, "launcher", -9),  # the rank notices that its launcher is gone
    ],
)
def test_a_signal_saves_and_shows_in_the_exit_status(cases, run, log, number, size, target, status):
    environment = faults([0, 3, "hang"]) | {"NPROC_PER_NODE": str(size)}
    with launched([SINGLE_NODE, *faulty(cases, run)], log, environment) as launcher:
        wait_for_hang(run, launcher)
        ranks = launcher.children()
        assert _listening_on([launcher, *ranks]) == {"127.0.0.1"}
        (launcher if target == "launcher" else ranks[-1]).send_signal(number)
        assert launcher.wait(TIMEOUT) == status
        wait_until(lambda: not any(map(_is_alive, ranks)))
    said = log.read_text()
    assert said.count("Step 2 is saved") == 1 and "Traceback" not in said and "Restart" not in said, said
    assert saved_names(run) == [checkpoint(run, 2).name]


def _listening_on(processes):
    sockets = [each for process in processes for each in process.net_connections()]
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


def _is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_mistake_is_one_message_and_status_2_with_no_restart(run, log):
    with launched([SINGLE_NODE, "--nproc-per-node", 2, f"output_dir={run.folder}", "lora.rnak=8"], log) as launcher:
        assert launcher.wait(TIMEOUT) == 2
    (line,) = log.read_text().splitlines()
    assert line.startswith("error: ") and "lora.rank" in line


@full
@pytest.mark.parametrize(("restarts", "status"), [(0, 1), (1, 0)])
def test_a_killed_rank_is_named_and_restarted(cases, run, log, restarts, status):
    command = [SINGLE_NODE, *faulty(cases, run, "checkpoint.every_steps=1")]
    with launched(command, log, faults([0, 3, "kill"]) | {"MAX_RESTARTS": str(restarts)}) as launcher:
        assert launcher.wait(TIMEOUT) == status
    assert "was killed by SIGKILL" in log.read_text() and (run.folder / "adapter").exists() == (status == 0)


@full
def test_a_rank_that_cannot_save_in_time_is_killed(cases, run, log):
    with launched([SINGLE_NODE, "--stop-seconds=1", *faulty(cases, run)], log, faults([0, 2, "hang"])) as launcher:
        wait_for_hang(run, launcher)
        (rank,) = launcher.children()
        rank.suspend()
        launcher.terminate()
        assert launcher.wait(20) == 143
        wait_until(lambda: not _is_alive(rank))
    assert "Raise --stop-seconds" in log.read_text()


@pytest.mark.parametrize(
    ("ends", "status", "named"),
    [
        ([(2, 0), (-15, 0)], 2, ""),
        ([(1, 0), (-9, 0), (-15, 0)], 1, "Rank 1"),
        ([(1, 0), (-9, 30)], 1, ""),  # a frozen rank, which the agent killed after the other had ended
        ([(143, 0), (-15, 1)], 143, ""),
        ([(-15, 0)], 1, "Rank 0"),
    ],
)
def test_only_the_first_cause_is_named(capsys, ends, status, named):
    failures = [SimpleNamespace(exitcode=code, timestamp=time, signal_name=str) for code, time in ends]
    assert _exit_status(dict(enumerate(failures))) == status
    assert capsys.readouterr().err.removeprefix("warning: ")[:6] == named


@pytest.mark.parametrize(
    ("variables", "message"),
    [({"NNODES": "2"}, "HEAD_NODE"), ({"NNODES": "two"}, "two is not a whole"), ({"HEAD_PORT": "70000"}, "65,535")],
)
def test_a_wrong_option_is_refused(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=message):
        main([])


@pytest.fixture
def start_node(cases, run):
    """Start node 0 or 1 of two, in network namespaces where they can be made, else on the loopback interface."""
    names, addresses = [f"ftkit{os.getpid()}{side}" for side in "ab"], ["10.77.0.1", "10.77.0.2"]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
    for name, address in zip(names, addresses, strict=True):
        commands += [f"-n {name} {each}" for each in (f"addr add {address}/24 dev wire", "link set wire up")]
        commands.append(f"-n {name} link set lo up")
    has_namespaces, port = all(map(ip, commands)), free_port()

    def start(node, *words, **more):
        prefix, environment = [], {"NNODES": "2", "HEAD_NODE": "localhost", "HEAD_PORT": str(port)} | faults() | more
        if has_namespaces:
            prefix = ["ip", "netns", "exec", names[node]]
            environment |= {"HEAD_NODE": addresses[0], "NODE_ADDRESS": addresses[node], "GLOO_SOCKET_IFNAME": "wire"}
        command, log = [*prefix, MULTI_NODE, *faulty(cases, run, *words)], cases.fresh_path(".log")
        launcher = stack.enter_context(launched(command, log, environment))
        launcher.said = log.read_text
        return launcher

    with contextlib.ExitStack() as stack:
        for name in names:
            stack.callback(ip, f"netns delete {name}")
        yield start


def assert_resumed(cases, run, nodes, done):
    statuses, said = [node.wait(TIMEOUT) for node in nodes], "".join(node.said() for node in nodes)
    assert statuses == [0, 0] and f"{done} of 6 steps are done" in said and "Traceback" not in said, said
    assert_identical(run, cases.train("llama", 2, *SETTINGS))


@full
def test_two_nodes_lose_a_rank_and_recover_by_themselves(cases, run, start_node):
    nodes = [start_node(node, "checkpoint.every_steps=1", **faults([1, 4, "kill"])) for node in (0, 1)]
    assert_resumed(cases, run, nodes, 3)


@full
@pytest.mark.parametrize("how", ["SIGTERM", "SIGKILL"])
@pytest.mark.parametrize("lost", [1, 0], ids=["second", "head"])
def test_a_node_is_lost_and_replaced(cases, run, start_node, lost, how):
    saving = ["checkpoint.every_steps=1"] * (how == "SIGKILL")  # after SIGTERM the ranks must save by themselves
    nodes = [start_node(node, *saving, **faults([0, 4, "hang"])) for node in (0, 1)]
    wait_for_hang(run, *nodes)
    nodes[lost].terminate() if how == "SIGTERM" else kill_tree(nodes[lost])
    assert nodes[lost].wait(TIMEOUT) == {"SIGTERM": 143, "SIGKILL": -9}[how]
    nodes[lost] = start_node(lost, *saving)
    assert_resumed(cases, run, nodes, 3)


@full
def test_a_node_that_is_not_replaced_ends_the_others_as_stopped(run, start_node):
    nodes = [start_node(node, JOIN_SECONDS="20", **faults([0, 2, "hang"])) for node in (0, 1)]
    wait_for_hang(run, *nodes)
    nodes[1].terminate()
    assert [node.wait(TIMEOUT) for node in nodes] == [143, 143] and "did not meet" in nodes[0].said()


@full
def test_a_mistake_ends_both_nodes_with_status_2(start_node):
    nodes = [start_node(node, "lora.rnak=8") for node in (0, 1)]
    assert [node.wait(TIMEOUT) for node in nodes] == [2, 2]
    assert [node.said().count("error: ") for node in nodes] == [1, 1]


@full
def test_a_sweep_runs_on_two_nodes(run, start_node):
    nodes = [start_node(node, "--multirun", "train.max_steps=1,2,3") for node in (0, 1)]
    assert [node.wait(TIMEOUT) for node in nodes] == [0, 0], nodes[0].said()
    assert len(list(run.folder.glob("*/adapter"))) == 3


@full
def test_runs_killed_at_random_moments_resume_to_the_unbroken_run():
    command = [sys.executable, ROOT / "benchmarks/kill_and_resume.py", "--runs", "3"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert "3 of 3 killed runs resumed" in done.stdout, done.stdout + done.stderr
