"""Training one run of a sweep so that the sweep survives its failure.

When one rank fails, the others may be inside a collective that they can never leave, and are ended there. So with
several ranks, each trains the run in a child process, and the processes that the launcher started only talk through
its store. A single rank trains in its own process.
"""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from datetime import timedelta
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch.distributed as dist

from ftkit.cli.sweep.results import Failure
from ftkit.config.compose import Request, compose_request
from ftkit.errors import NotFinite
from ftkit.runtime import failure
from ftkit.runtime.failure import CRASH, STOP_SIGNALS, USER_ERROR, Ending, ending_of, stop_status
from ftkit.runtime.leftovers import clear_leftovers
from ftkit.runtime.rendezvous import attempt_store, client_environment


class Ranks:
    """The processes that a launcher started for a sweep. Each of them makes every call."""

    def __init__(self, timeout: timedelta) -> None:
        self.rank, self.size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self._store = attempt_store(self.rank, self.size, timeout)
        self._exchanges = 0

    def all_gather(self, value: Any) -> list[Any]:
        """Return every rank's value, which must be JSON's data."""
        self._exchanges += 1
        self._store.set(f"sweep/{self._exchanges}/{self.rank}", json.dumps(value))
        try:
            return [json.loads(self._store.get(f"sweep/{self._exchanges}/{rank}")) for rank in range(self.size)]
        except dist.DistError as error:
            raise Ending("error: Lost contact with another rank between two runs of the sweep.", CRASH) from error

    def train(self, request: Request) -> Failure | None:
        """Train a run. Return its failure if the user can mend it; a signal, a lost rank or a crash is raised."""
        if self.size > 1:
            own = _train_in_child(request, self.size)
        else:
            own = _train_here(request)
            clear_leftovers()
        failures = [Failure(**each) for each in self.all_gather(own and dataclasses.asdict(own)) if each]
        if not failures:
            return None
        diverged, repeatable = any(each.diverged for each in failures), all(each.repeatable for each in failures)
        return Failure(failures[0].message, diverged, repeatable)


def _train_here(request: Request) -> Failure | None:
    """Train a run in this process, and return its failure if the user can mend it."""
    from ftkit.train.assembly import run_recipe

    outcome = None
    try:
        run_recipe(compose_request(request))
    except Exception as error:
        if (ending := ending_of(error)).status != USER_ERROR:
            raise
        outcome = Failure(ending.message, isinstance(error, NotFinite), repeatable=not _is_the_machines(error))
    return outcome


def _is_the_machines(error: BaseException) -> bool:
    """Return whether an error comes from the machine: the disk, the network, a package or memory."""
    causes: list[BaseException] = []
    while error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__ or error
    return any(isinstance(cause, OSError | ImportError) or failure.is_out_of_memory(cause) for cause in causes)


def _train_in_child(request: Request, size: int) -> Failure | None:
    """Train this rank's part of a run in a new process, and return or raise what that reports."""
    context = multiprocessing.get_context("spawn")  # a fork would inherit a CUDA driver that an import has started
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(request, client_environment(size), sender))
    launcher = os.getppid()
    child.start()
    sender.close()
    with receiver, _forwarding_signals(child) as received:
        while not receiver.poll(0.25) and child.is_alive():
            if os.getppid() != launcher and "TORCHELASTIC_RUN_ID" in os.environ and not received:
                signal.raise_signal(signal.SIGHUP)  # ranks outlive a launcher that is killed
        outcome: Failure | Ending | None = Ending("error: A rank's process was killed.", CRASH)
        with contextlib.suppress(EOFError):
            outcome = receiver.recv() if receiver.poll() else outcome
        child.join()
    if received and (child.exitcode == -received[0] or not isinstance(outcome, Ending)):
        raise Ending(f"Stopped by {signal.Signals(received[0]).name}.", stop_status(received[0]))
    if isinstance(outcome, Ending) and outcome.status != USER_ERROR:
        raise outcome
    return Failure(outcome.message) if isinstance(outcome, Ending) else outcome


def _child(request: Request, environment: dict[str, str], sender: Connection) -> None:
    """Train a run, and send its outcome to the parent, also if the monitor's thread has to end this process."""
    os.environ.update(environment)
    failure.report_endings_to(sender.send)
    try:
        outcome = _train_here(request)
    except (Exception, KeyboardInterrupt) as error:
        failure.exit_with(ending_of(error))
    sender.send(outcome)
    if outcome is not None:
        os._exit(USER_ERROR)  # an orderly exit would wait for collectives that the other ranks will never join


@contextlib.contextmanager
def _forwarding_signals(child: BaseProcess) -> Iterator[list[int]]:
    """Pass the signals that stop a run on to the child, and yield the list of those that have come."""
    received: list[int] = []

    def forward(number: int, _: Any) -> None:
        received.append(number)
        with contextlib.suppress(ProcessLookupError):
            os.kill(child.pid or os.getpid(), number)

    with contextlib.ExitStack() as undo:
        for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) != signal.SIG_IGN:  # as SIGHUP is under nohup
                undo.callback(signal.signal, number, signal.signal(number, forward))
        yield received
