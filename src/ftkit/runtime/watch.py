"""A thread on each rank that learns of a failure or a signal on any rank, whatever the main thread is waiting for.

The threads meet a few times a second on a process group of their own. So all ranks come to one verdict, and the rank
that failed first stays alive until the others know why.
"""

import contextlib
import os
import select
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ftkit.errors import UserError
from ftkit.runtime.failure import CRASH, USER_ERROR, Ending, ending_of, exit_with

_TICK = 0.25  # seconds
_GRACE = 2.0  # for the main thread to act on a verdict, before the process is ended under it
_LONGEST_VERDICT = 30.0
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
_LOST = (
    "error: Lost contact with another rank: it was killed, often for lack of memory, or its node or the network is "
    "down. The launcher's log on that node names it."
)


class Watch:
    def __init__(self, group: Any = None) -> None:
        """`group` is a gloo group that nothing else uses, or None for a world of one."""
        self._group = group
        self._failure: Ending | None = None
        self._signal = 0
        self._on_stop: Callable[[], str] | None = None
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._finished = False
        self._verdict: Ending | None = None
        self._decided, self._left = threading.Event(), threading.Event()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """If any rank fails or is stopped inside it, every rank raises the first cause."""
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        thread = threading.Thread(target=self._run, name="ftkit-watch", daemon=True)
        thread.start()
        try:
            yield
            self._finished = True
            self._ring()
            self._decided.wait()
            self.check()
        except (Exception, KeyboardInterrupt) as error:
            own = self.report(error)
            self._decided.wait(_LONGEST_VERDICT)
            if self._verdict is None or self._verdict.message == own.message:
                raise
            raise self._verdict.as_error() from None
        finally:
            self._left.set()
        thread.join()
        self._bell.close()
        self._ringer.close()

    def report(self, error: BaseException) -> Ending:
        """End the run on all ranks. Any thread may call it."""
        ending = ending_of(error)
        self._failure = self._failure or ending
        self._ring()
        return ending

    def check(self) -> None:
        if self._verdict is not None:
            raise self._verdict.as_error()

    def await_verdict(self) -> NoReturn:
        self._decided.wait()
        assert self._verdict is not None
        raise self._verdict.as_error()

    def on_stop(self, action: Callable[[], str]) -> None:
        """After a signal on any rank, `action` runs in this thread on every rank, and says what it did."""
        self._on_stop = action

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Every rank must have set `on_stop` by now."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        with contextlib.ExitStack() as undo:
            # A handler runs only when the main thread is in Python. The number reaches this socket at once.
            undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._ringer.fileno(), warn_on_full_buffer=False))
            for number in _STOP_SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    undo.callback(signal.signal, number, signal.signal(number, lambda *_: None))
            yield

    def largest(self, number: int) -> int:
        """Over the ranks. Only for this thread."""
        return self._maxima(number)[0]

    def _maxima(self, *numbers: int) -> list[int]:
        if self._group is None:
            return list(numbers)
        # Not all_reduce: in its ring, only the neighbours of a rank that has died would notice.
        sent = torch.tensor([numbers] * dist.get_world_size(self._group), device="cpu")
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=self._group)
        return received.amax(0).tolist()

    def _ring(self) -> None:
        with contextlib.suppress(OSError):
            self._ringer.send(b"\0")

    def _run(self) -> None:
        try:
            self._verdict = self._listen()
        except Exception as error:
            # Whatever the main thread met after a rank had vanished is a consequence, unless it is the user's to mend.
            own = self._failure or ending_of(error)
            lost = self._group is not None and isinstance(error, RuntimeError) and own.status != USER_ERROR
            self._verdict = Ending(_LOST, CRASH) if lost else own
        self._decided.set()
        if self._verdict is not None and not self._left.wait(_GRACE):
            exit_with(self._verdict)

    def _listen(self) -> Ending | None:
        while True:
            self._doze(0 if self._finished and self._group is not None else _TICK)
            failed, stop, working = self._maxima(self._failure is not None, self._signal, not self._finished)
            if failed:
                return self._first_failure()
            if not working:
                return None
            if stop:
                try:
                    done = self._on_stop() if self._on_stop else "Training had not begun."
                except UserError as error:
                    return ending_of(error)
                return Ending(f"Stopped by {signal.Signals(stop).name}. {done}", 128 + stop)

    def _doze(self, seconds: float) -> None:
        if select.select([self._bell], [], [], seconds)[0]:
            received = [number for number in self._bell.recv(64) if number in _STOP_SIGNALS]
            self._signal = self._signal or next(iter(received), 0)
        # Ranks outlive a torchrun that is killed. They would keep the devices and the folder's lock.
        if self._launcher not in (None, os.getppid()):
            self._signal = self._signal or signal.SIGHUP

    def _first_failure(self) -> Ending:
        failures: list[Ending | None] = [self._failure]
        if self._group is not None:
            failures *= dist.get_world_size(self._group)
            dist.all_gather_object(failures, self._failure, self._group)
        found = [(rank, failure) for rank, failure in enumerate(failures) if failure is not None]
        rank, first = min(found, key=lambda each: each[1].status == CRASH)
        if first.status == CRASH and len(failures) > 1:
            return Ending(f"Rank {rank} failed:\n{first.message}", CRASH)
        return first
