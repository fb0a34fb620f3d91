"""How the benchmarks take turns, choose the peer's setting and report the spread. Nothing is timed here."""

import importlib
import json
from pathlib import Path

import pytest


@pytest.fixture
def contest(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("contest")


def play(contest, rates, rounds=3):
    """`rates` has each contender's rate in each round, or None for a crash, or "late".

    Returns the table, and the order of the runs.
    """
    order = []

    def run(contender):
        rate = rates[str(contender)][order.count(str(contender))]
        order.append(str(contender))
        if rate is None:
            raise contest.RunFailed("Traceback\nout of memory")
        if rate == "late":
            raise contest.OutOfTime
        return contest.Measurement(rate, 1, 1, 1, 2.0, 0)

    entries = contest.run_rounds([contest.Contender(*name.split(" ", 1)) for name in rates], run, rounds)
    return contest.table(entries, "tokens"), order


def test_one_noisy_round_does_not_choose_the_peers_setting(contest):
    rates = {"ftkit": [300, 306, 294], "trl a=1": [130, 100, 100], "trl b=1": [90, 150, 150], "trl c=1": [60, 61]}
    table, order = play(contest, rates)
    assert order == [*rates, *reversed(rates), "ftkit", "trl a=1", "trl b=1"]
    assert "| `ftkit` | 3 | 300 | 4.0% | 2.00 |" in table
    assert "`trl b=1` varied by 40%" in table and "`ftkit` varied" not in table


def test_ratios_refer_to_the_compiled_peer_where_it_is_faster(contest):
    rates = {"ftkit": [300] * 3, "trl a=1": [100] * 3, "trl compile=blocks": [200] * 3, "trl b=1": [None]}
    table, _ = play(contest, rates)
    assert "| Against the peer's best | Against its best uncompiled |" in table
    assert "| `ftkit` | 3 | 300 | 0.0% | 1.50 | 3.00 |" in table and "| `trl a=1` | 3 |" in table
    assert "`trl b=1` failed: out of memory" in table


def test_the_deadline_keeps_the_runs_that_ended(contest):
    table, _ = play(contest, {"ftkit": [300, "late"], "trl a=1": [100, 100], "trl b=1": ["late"]}, rounds=2)
    assert "| `ftkit` | 1 | 300 | unknown | 3.00 |" in table and "`ftkit` failed" not in table
    assert "`trl b=1` failed: out of time" in table


def test_fast_and_slow_contenders_are_timed_on_the_same_rows(contest, tmp_path):
    timing, file = contest.Timing(warmup=1, steps=2, seconds=10), tmp_path / "rows.jsonl"
    file.write_text("".join(f"{number}\n" for number in range(9)))
    steps = importlib.import_module("runs").repeat_rows(file, 2, timing)
    rows = list(map(json.loads, file.read_text().splitlines()))
    assert len(rows) == 2 * steps
    for seconds, passes in ((6, 1), (1, 5)):
        lines = []
        while not timing.is_over(lines):
            lines.append({"step_seconds": seconds, "rows": rows[2 * len(lines) :][:2]})
        timed = [row for line in timing.whole_passes([*lines, lines[0]]) for row in line["rows"]]
        assert sorted(timed) == sorted([0, 1, 2, 3] * passes)
