"""Signals and failures, on ranks that are processes of their own with no launcher to end them."""

import os
import signal

import psutil
import pytest

from ftkit.checkpoint.stored import is_whole
from tests.support.cases import Result, write_rows
from tests.support.processes import FAULTY_RECIPE, Nodes, faults, wait_until
from tests.support.resuming import SCHEDULE, assert_identical, auto, checkpoint, files_of, saved_names

SETTINGS = (*SCHEDULE, "lora.dropout=0.2", "dataset.val_fraction=0.2", "eval.every_steps=3")


@pytest.fixture(scope="module")
def unbroken(cases):
    return {size: cases.train("llama", size, *SETTINGS) for size in (1, 2)}


@pytest.fixture
def run(cases):
    return Result(cases.fresh_path())


@pytest.fixture
def start(cases, run):
    def start(size, *entries, words=(), **options):
        words = cases.overrides("llama", *SETTINGS, f"recipe={FAULTY_RECIPE}", *auto(run), *words)
        return Nodes(cases.fresh_path(), size, words, faults(*entries), **options)

    return start


@pytest.mark.parametrize(
    ("size", "number", "moment", "saved"),
    [
        (2, signal.SIGTERM, 3, 2),
        pytest.param(2, signal.SIGUSR1, "eval", 3, marks=pytest.mark.full),
        (1, signal.SIGINT, 5, 4),
    ],
)
def test_a_signal_to_one_rank_abandons_a_long_step_and_saves(cases, start, run, unbroken, size, number, moment, saved):
    # On two ranks, the one that is signalled is waiting in a collective for the one that hangs.
    with start(size, [0, moment, "hang"]) as nodes:
        wait_until(run.folder.with_suffix(".hang").exists)
        os.kill(nodes.processes[-1].pid, number)
        assert nodes.wait() == [128 + number] * size
    assert f"Stopped by {number.name}. Step {saved} is saved" in nodes.said() and "Traceback" not in nodes.said()
    assert saved_names(run) == [checkpoint(run, saved).name] and not (run.folder / "adapter").exists()
    assert_identical(cases.train("llama", size, *SETTINGS, *auto(run)), unbroken[size])


def test_a_signal_amid_quick_steps_saves_the_last_one_reported(start, run):
    with start(2, words=["train.max_steps=100000", "checkpoint.every_steps=2"]) as nodes:
        wait_until(checkpoint(run, 2).exists)
        for process in nodes.processes:
            process.terminate()
        assert nodes.wait() == [143, 143]
    assert saved_names(run)[-1] == checkpoint(run, run.column("step")[-1]).name
    assert is_whole(checkpoint(run, run.column("step")[-1]))


def test_every_node_shows_the_first_cause(start):
    with start(3, [0, 2, "hang"], [1, 2, "raise"]) as nodes:
        assert nodes.wait() == [1, 1, 1]
    for said in map(nodes.said, range(3)):
        assert said.count("Traceback") == 1 and "ZeroDivisionError: the first cause" in said
    assert "Rank 1 failed" in nodes.said(0)


def test_a_killed_rank_ends_the_others_wherever_they_are(start):
    with start(3, [0, 2, "hang"], [1, 2, "kill"]) as nodes:
        assert nodes.wait() == [1, -9, 1]
    for said in map(nodes.said, (0, 2)):
        assert "Lost contact with another rank" in said and "Traceback" not in said and "stalled" not in said


_SHORT_TIMEOUT = "parallel.timeout_minutes=0.1"


@pytest.mark.full
def test_a_frozen_rank_is_reported_as_stalled(start, run):
    with start(3, words=["train.max_steps=100000", _SHORT_TIMEOUT]) as nodes:
        wait_until(lambda: "step 2" in nodes.said())
        os.kill(nodes.processes[1].pid, signal.SIGSTOP)
        wait_until(lambda: not any(nodes.processes[rank].is_alive() for rank in (0, 2)))
        assert [nodes.processes[rank].exitcode for rank in (0, 2)] == [1, 1]
    for said in map(nodes.said, (0, 2)):
        assert "has stalled: rank 1 gave no answer" in said and "Traceback" not in said
        assert "memory" not in said.rpartition("error:")[2]


@pytest.mark.full
def test_a_rank_that_hangs_in_a_step_is_shown_with_its_stack(start):
    with start(3, [1, 2, "hang"], words=[_SHORT_TIMEOUT]) as nodes:
        assert nodes.wait() == [1, 1, 1]
    for said in map(nodes.said, range(3)):
        stalled, waiting = said.partition("The run has stalled")[2].split("Ranks 0, 2 stood at")
        assert "Rank 1 stood at" in stalled and "in strike" in stalled and "in strike" not in waiting


@pytest.mark.parametrize(("rank", "kind", "cause"), [(1, "full", "File too large"), (0, "blocked", "File exists")])
def test_a_failed_save_stops_all_ranks_and_loses_nothing(start, run, rank, kind, cause):
    with start(2, [rank, 3, kind], words=["checkpoint.every_steps=1", "checkpoint.keep_last=1"]) as nodes:
        assert nodes.wait() == [2, 2]
    for said in map(nodes.said, (0, 1)):
        assert "error: Cannot write the checkpoint" in said and cause in said and "Traceback" not in said
    assert is_whole(checkpoint(run, 2))
    assert [each.name for each in (run.folder / "checkpoints").iterdir() if each.is_dir()] == ["step_000002"]


def test_two_runs_cannot_share_a_folder_and_the_lock_dies_with_its_process(cases, start, run, unbroken):
    with start(1, [0, 2, "hang"]):
        wait_until(run.folder.with_suffix(".hang").exists)
        with start(1) as second:
            assert second.wait() == [2]
        assert "is in use by another run" in second.said()
        assert run.column("step") == [1]
    assert_identical(cases.train("llama", 1, *SETTINGS, *auto(run)), unbroken[1])


def test_nodes_with_different_data_are_refused(cases, run):
    other = write_rows(cases.fresh_path(".jsonl"), cases.rows[1:])
    words = cases.overrides("llama", *auto(run))
    with Nodes(cases.fresh_path(), 2, {0: words, 1: [*words, f"dataset.path={other}"]}) as nodes:
        assert nodes.wait() == [2, 2]
    assert "training data differs between nodes: examples is 13 on rank 0 and 12 on rank 1" in nodes.said()


@pytest.mark.full
def test_nodes_that_do_not_share_the_folder_are_refused(start):
    with start(2, words=["output_dir=relative"], own_folders=True) as nodes:
        assert nodes.wait() == [2, 2]
    assert "rank 1 on " in nodes.said() and "All nodes must share it" in nodes.said()


@pytest.mark.full
def test_a_node_may_prepare_for_longer_than_the_collectives_timeout(start, run, unbroken):
    with start(2, [1, 0, "slow"], words=["parallel.timeout_minutes=0.1"]) as nodes:
        assert nodes.wait() == [0, 0]
    assert_identical(run, unbroken[2])


def test_a_run_whose_folder_was_moved_stops_and_leaves_the_new_run_there_alone(cases, start, run):
    with start(1, words=["train.max_steps=100000", "checkpoint.every_steps=1", "checkpoint.keep_last=1"]) as first:
        wait_until(lambda: any(run.folder.glob("checkpoints/step_*")))
        os.kill(first.processes[0].pid, signal.SIGSTOP)
        wait_until(lambda: psutil.Process(first.processes[0].pid).status() == psutil.STATUS_STOPPED)
        run.folder.rename(cases.fresh_path())
        cases.train("llama", 1, *auto(run))
        before = files_of(run.folder)
        os.kill(first.processes[0].pid, signal.SIGCONT)
        assert first.wait() == [2]
    assert "has been moved" in first.said() and before.items() <= files_of(run.folder).items()
    assert Result(run.folder).column("step")[-1] == 3


def test_nodes_with_different_copies_of_a_config_file_are_refused(cases, run):
    words = {}
    for rank in (0, 1):
        (file := cases.fresh_path(".yaml")).write_text(f"lora: {{dropout: {rank / 10}}}")
        words[rank] = [*cases.overrides("llama", *auto(run)), "--config", str(file)]
    with Nodes(cases.fresh_path(), 2, words) as nodes:
        assert nodes.wait() == [2, 2]
    assert "config differs between nodes: lora.dropout is 0.0 on rank 0 and 0.1 on rank 1" in nodes.said()
