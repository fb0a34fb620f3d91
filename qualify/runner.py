"""Runs checks, each in a process of its own, so that a crash or a hang costs one result and no more."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from qualify import ROOT
from qualify.results import Result, Results, Status

SKIPPED = 77  # the exit status of a check that cannot run here
DETAIL_FILE = "detail.txt"
OUT_OF_TIME = "its part ran out of time; the next run takes it first"
_SHARE_OF_PART = 2 / 3  # the time limit of a check that is not timed
_GRACE_SECONDS = 5


@dataclass(frozen=True)
class Check:
    """A command that exits with 0 if it passes, and may explain itself in `$QUALIFY_FOLDER/detail.txt`.

    `$QUALIFY_SHARED` is a folder that outlasts the check, and `$QUALIFY_SECONDS` is its time limit.
    """

    name: str
    command: Sequence[str]
    timed: bool = False  # it measures speed, so nothing runs beside it
    on_cpu: bool = True  # it also runs on a machine without a GPU
    gpus: int = 1  # how many it needs on a machine with GPUs
    passed_on_a_gpu: bool = False  # as docs/gpu.md records, so it can wait for the others

    def obstacle(self, gpus: int) -> str | None:
        """Why it cannot run on a machine with that many GPUs."""
        if gpus >= self.gpus or (gpus == 0 and self.on_cpu):
            return None
        return "needs a GPU" if self.gpus == 1 else f"needs {self.gpus} GPUs"


def exit_on_signals() -> None:
    """Turn a signal into an exception, on which a `Runner` ends the checks that are running and records them."""
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda number, _: sys.exit(128 + number))


@dataclass(frozen=True)
class Runner:
    results: Results
    scratch: Path
    environment: Mapping[str, str]
    jobs: int  # checks side by side
    seconds: float  # the time limit of a part

    def run_parts(self, parts: Mapping[str, Sequence[Check]], gpus: int) -> None:
        """Run the parts one after another. In each, and among them, what is least known goes first."""
        runnable: dict[str, list[Check]] = {}
        for name, checks in parts.items():
            for check in checks:
                if (obstacle := check.obstacle(gpus)) is None:
                    runnable.setdefault(name, []).append(check)
                else:
                    self.results.record(Result(check.name, "skip", 0, obstacle))
        for name in sorted(runnable, key=lambda name: min(map(self._how_well_known, runnable[name]))):
            print(f"Part {name}", flush=True)
            self.run_part(sorted(runnable[name], key=self._how_well_known))

    def _how_well_known(self, check: Check) -> tuple[int, bool]:
        earlier = self.results.by_name.get(check.name)
        return ("skip", "fail", "pass").index(earlier.status if earlier else "skip"), check.passed_on_a_gpu

    def run_part(self, checks: Sequence[Check]) -> None:
        """Start the checks in order, and record each as it ends. Each gets a result, whatever happens."""
        waiting, deadline = deque(checks), time.monotonic() + self.seconds
        running: list[_Process] = []
        cut_short = "qualify was stopped while it ran"
        try:
            while (running or waiting) and time.monotonic() < deadline:
                while waiting and self._has_room(waiting[0], running):
                    check = waiting.popleft()
                    self.results.log(f"{check.name}: started")
                    own_deadline = deadline if check.timed else time.monotonic() + _SHARE_OF_PART * self.seconds
                    running.append(_Process(check, self.scratch, self.environment, own_deadline))
                time.sleep(0.05)
                for process in [each for each in running if each.is_over()]:
                    running.remove(process)
                    self.results.record(*process.finish())
            cut_short = OUT_OF_TIME
        finally:
            for process in running:
                self.results.record(*process.finish(cut_short))
        for check in waiting:
            self.results.record(Result(check.name, "skip", 0, OUT_OF_TIME))

    def _has_room(self, check: Check, running: list["_Process"]) -> bool:
        alone = check.timed or any(each.check.timed for each in running)
        return len(running) < (1 if alone else self.jobs)


class _Process:
    """A check that has been started."""

    def __init__(self, check: Check, scratch: Path, environment: Mapping[str, str], deadline: float) -> None:
        self.check, self.deadline, self.started = check, deadline, time.monotonic()
        seconds = deadline - self.started
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        own = {"QUALIFY_FOLDER": str(self.folder), "QUALIFY_SHARED": str(scratch), "QUALIFY_SECONDS": str(seconds)}
        if not check.timed:  # each would otherwise start a thread and a compiler on every core
            own |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "4"}
        with open(self.folder / "output.txt", "w") as output:
            self.process = subprocess.Popen(
                check.command,
                cwd=ROOT,
                env={**environment, **own},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # so that all that it starts can be ended with it
            )

    def is_over(self) -> bool:
        return self.process.poll() is not None or time.monotonic() >= self.deadline

    def finish(self, cut_short: str = "") -> tuple[Result, str]:
        """End whatever still runs. Returns the result, and all that the check printed.

        A check that is still within its own time limit has not failed. It is skipped, with the reason `cut_short`.
        """
        code, ended = self.process.poll(), time.monotonic()
        self._end_processes()
        output, detail = (self._read(name) for name in ("output.txt", DETAIL_FILE))
        shutil.rmtree(self.folder, ignore_errors=True)
        status: Status = "pass" if code == 0 else "skip" if code == SKIPPED else "fail"
        if code is None and ended < self.deadline:
            status, detail = "skip", cut_short
        elif status == "fail" and (code is None or code < 0 or not detail):
            last_line = output.rpartition("\n")[2]
            detail = f"{self._cause(code)}; it last printed: {last_line}\n\n```\n{output[-3000:]}\n```"
        return Result(self.check.name, status, round(ended - self.started, 1), detail), output

    def _cause(self, code: int | None) -> str:
        if code is None:
            return f"timed out after {self.deadline - self.started:.0f} s"
        return f"killed by {signal.Signals(-code).name}" if code < 0 else f"exit status {code}"

    def _end_processes(self) -> None:
        """SIGTERM comes first, since torchrun's ranks are in sessions of their own, and only torchrun can end them."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_GRACE_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def _read(self, name: str) -> str:
        file = self.folder / name
        return file.read_text(encoding="utf-8", errors="replace").strip() if file.exists() else ""
