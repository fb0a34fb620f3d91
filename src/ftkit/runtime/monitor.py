"""A watchdog thread on each rank, which ends the run on all ranks after an error, a signal or a stall on any.

The threads exchange their state a few times a second, on a process group of their own, whatever the main threads are
waiting for. So all ranks exit with the same message and status, and the rank that failed first stays alive until the
others know why.
"""

import contextlib
import math
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ftkit.errors import UserError
from ftkit.runtime import stalls
from ftkit.runtime.failure import (
    CRASH,
    STOP_SIGNALS,
    USER_ERROR,
    Ending,
    ending_of,
    exit_with,
    is_a_command,
    stop_status,
)
from ftkit.runtime.messages import all_gather_values

_POLL_SECONDS = 0.25
_GRACE_SECONDS = 2.0  # for the main thread to raise the outcome, before the process is ended under it
_OUTCOME_SECONDS = 30.0  # that a failed rank waits for the ranks to agree on the first cause
_STALL_FRACTION = 0.75  # of the collectives' timeout; a wait that long is a stall, if the run then fails
_NOT_RECEIVED = -1
_LOST_CONTACT = (
    "error: Lost contact with another rank: its process has ended, or its connection was cut. The launcher's log on "
    "its node says how it ended."
)


class RankMonitor:
    """The watchdog of one rank. Its thread runs inside `running()`."""

    def __init__(self, group: Any = None, timeout: float = math.inf) -> None:
        """`group` is a gloo group that nothing else uses, or None for one rank. `timeout` is its own, in seconds."""
        self._group, self._timeout = group, timeout
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._on_stop: Callable[[], str] | None = None
        # This rank's state, which the thread sends to the others.
        self._failure: Ending | None = None
        self._signal = 0
        self._training = False
        self._finished = False
        # What the ranks have agreed on.
        self._stalled_at: str | None = None  # their stacks, while some rank is waiting for too long
        self._outcome: Ending | None = None  # None for success
        self._decided = threading.Event()
        self._main_thread_left = threading.Event()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Monitor the ranks inside the block. If any of them fails or is stopped, every rank raises the first cause."""
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        thread = threading.Thread(target=self._run, name="ftkit-monitor", daemon=True)
        thread.start()
        try:
            yield
            self._finished = True
            self._wake_thread()
            self._decided.wait()
            self.check()
        except (Exception, KeyboardInterrupt) as error:
            own = self.report(error)
            self._decided.wait(_OUTCOME_SECONDS)
            if self._outcome is None or self._outcome.message == own.message:
                raise
            raise self._outcome.as_error() from None
        finally:
            self._main_thread_left.set()
        thread.join()
        self._wakeup_reader.close()
        self._wakeup_writer.close()

    def report(self, error: BaseException) -> Ending:
        """End the run on all ranks because of `error`. Any thread may call it."""
        ending = ending_of(error)
        self._failure = self._failure or ending
        self._wake_thread()
        return ending

    def check(self) -> None:
        """Raise the run's error if some rank has failed or was stopped. It also counts as a heartbeat."""
        stalls.heartbeat()
        if self._outcome is not None:
            raise self._outcome.as_error()

    def wait_for_outcome(self) -> NoReturn:
        """Block until the stop or the failure that is under way has ended the run, and raise it."""
        self._decided.wait()
        assert self._outcome is not None
        raise self._outcome.as_error()

    def on_stop(self, action: Callable[[], str]) -> None:
        """Set what the monitor's thread runs on every rank after a signal to any. `action` returns what it did."""
        self._on_stop = action

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Around the training: turn signals into a call of `on_stop`'s action, which every rank must have set.

        Stalls are looked for here too. Before training, a download may keep the ranks waiting for any time.
        """
        with contextlib.ExitStack() as undo:
            stalls.heartbeat()
            self._training = True
            undo.callback(setattr, self, "_training", False)
            if threading.current_thread() is threading.main_thread():
                # A handler runs only when the main thread is in Python. The number reaches this socket at once.
                earlier = signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
                undo.callback(signal.set_wakeup_fd, earlier)
                for number in STOP_SIGNALS:
                    if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                        undo.callback(signal.signal, number, signal.signal(number, lambda *_: None))
            yield

    def largest(self, number: int) -> int:
        """Return the maximum of `number` over the ranks. Only the monitor's thread may call it, from `on_stop`."""
        return self._all_reduce_max(number)[0]

    def _all_reduce_max(self, *numbers: int) -> list[int]:
        """Return each number's maximum over the ranks, or raise an `Ending` that names those that do not answer."""
        if self._group is None:
            return list(numbers)
        # An all-to-all, since in the ring of an all-reduce only the neighbours of a dead rank would notice.
        sent = torch.tensor([numbers] * dist.get_world_size(self._group), device="cpu")  # [ranks, numbers]
        received, started = torch.full_like(sent, _NOT_RECEIVED), time.monotonic()
        try:
            dist.all_to_all_single(received, sent, group=self._group)
        except RuntimeError as error:
            # A process that ends closes its sockets at once. One that is frozen leaves them open until the timeout.
            silent = [rank for rank, row in enumerate(received.tolist()) if _NOT_RECEIVED in row]
            if silent and time.monotonic() - started >= _STALL_FRACTION * self._timeout:
                raise Ending(
                    f"error: The run has stalled: {stalls.name_ranks(silent)} gave no answer within "
                    "parallel.timeout_minutes. Look for a frozen process, or a node that is down or cut off.",
                    CRASH,
                ) from error
            raise
        return received.amax(0).tolist()

    def _wake_thread(self) -> None:
        with contextlib.suppress(OSError):
            self._wakeup_writer.send(b"\0")

    def _run(self) -> None:
        """The thread: find the run's outcome, and end the process if the main thread does not raise it in time."""
        try:
            self._outcome = self._poll_until_the_end()
        except Ending as stall:
            self._outcome = stall
        except Exception as error:
            # Whatever the main thread met after a rank had vanished is a consequence, unless it is the user's to mend.
            own = self._failure or ending_of(error)
            lost = self._group is not None and isinstance(error, RuntimeError) and own.status != USER_ERROR
            self._outcome = self._with_stall(Ending(_LOST_CONTACT, CRASH)) if lost else own
        self._decided.set()
        # Alone in a user's program, the main thread waits for no collective, and the process is not ours to end.
        may_exit = self._group is not None or is_a_command()
        if self._outcome is not None and may_exit and not self._main_thread_left.wait(_GRACE_SECONDS):
            exit_with(self._outcome)

    def _poll_until_the_end(self) -> Ending | None:
        """Exchange the ranks' states until one has failed or is stopped. Return None if all have finished instead."""
        while True:
            self._wait_for_wakeup(0 if self._finished and self._group is not None else _POLL_SECONDS)
            is_overdue = self._training and stalls.seconds_since_heartbeat() >= _STALL_FRACTION * self._timeout
            own_state = (self._failure is not None, self._signal, not self._finished, is_overdue)
            any_failed, stop_signal, any_working, any_overdue = self._all_reduce_max(*own_state)
            if any_failed:
                return self._with_stall(self._first_failure())
            if not any_working:
                return None
            if stop_signal:
                return self._stop(stop_signal)
            if any_overdue and self._stalled_at is None:
                self._stalled_at = stalls.describe_stacks(self._all_gather(stalls.main_thread_stack()))
            elif not any_overdue and self._training:
                self._stalled_at = None

    def _wait_for_wakeup(self, seconds: float) -> None:
        """Sleep until a signal, `_wake_thread` or the timeout, and note a signal that has come."""
        if select.select([self._wakeup_reader], [], [], seconds)[0]:
            received = [number for number in self._wakeup_reader.recv(64) if number in STOP_SIGNALS]
            self._signal = self._signal or next(iter(received), 0)
        # Ranks outlive a launcher that is killed. They would keep the devices and the folder's lock.
        if self._launcher not in (None, os.getppid()):
            self._signal = self._signal or signal.SIGHUP

    def _stop(self, number: int) -> Ending:
        """Run the action of `on_stop` after the signal `number`, and return how the run ends."""
        try:
            done = self._on_stop() if self._on_stop else "Training had not begun."
        except UserError as error:
            return ending_of(error)
        return Ending(f"Stopped by {signal.Signals(number).name}. {done}", stop_status(number))

    def _all_gather(self, value: Any) -> list[Any]:
        return [value] if self._group is None else all_gather_values(value, self._group)

    def _first_failure(self) -> Ending:
        """Gather the ranks' errors, and choose the cause: any other comes before a crash, then the lowest rank's."""
        failures = self._all_gather(None if self._failure is None else (self._failure.message, self._failure.status))
        found = [(rank, Ending(*failure)) for rank, failure in enumerate(failures) if failure is not None]
        rank, first = min(found, key=lambda each: each[1].status == CRASH)
        if first.status == CRASH and len(failures) > 1:
            return Ending(f"Rank {rank} failed:\n{first.message}", CRASH)
        return first

    def _with_stall(self, ending: Ending) -> Ending:
        """Add the ranks' stacks to a crash that has followed a stall, of which it is only the consequence."""
        if self._stalled_at is None or self._group is None or ending.status != CRASH:
            return ending
        return Ending(
            f"{ending.message.rstrip()}\n\nerror: The run has stalled: a rank did not finish its work within "
            "parallel.timeout_minutes. It is the one that was not waiting in a collective.\n"
            f"{self._stalled_at}",
            CRASH,
        )
