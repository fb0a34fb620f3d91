"""Letting gloo's worker threads finish before Python shuts down.

A worker frees a collective's tensors after the caller has its result, and takes the GIL to do so. If Python has begun
to shut down by then, the process aborts (pytorch/pytorch#190489). `destroy_process_group` does not wait for the
workers: only a group's destructor does, and any mesh or model that is still referenced keeps that from running.
"""

import atexit
import contextlib
import functools
import time
from pathlib import Path

_THREAD_NAME = "pt_gloo_runloop"
_INTERVAL = 0.02  # seconds; longer than the 5 ms after which a thread that waits for the GIL wakes
_LONGEST_WAIT = 60.0  # seconds


@functools.cache
def wait_for_gloo_at_exit() -> None:
    """Make this process wait at exit until gloo's workers are idle. It does nothing where there is no /proc."""
    atexit.register(_wait_until_idle)


def _wait_until_idle() -> None:
    """Wait until every worker is asleep, and has not been scheduled for a whole interval."""
    deadline, before = time.monotonic() + _LONGEST_WAIT, None
    while (now := _scheduler_states()) and time.monotonic() < deadline:
        if now == before and all(state.startswith("S") for state, _ in now.values()):
            return
        before = now
        time.sleep(_INTERVAL)


def _scheduler_states() -> dict[str, tuple[str, str | None]]:
    """Return, for each worker's thread id, its state and how often it has gone to sleep."""
    states = {}
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # the thread has ended
            lines = (thread / "status").read_text(errors="replace").splitlines()
            fields = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
            if fields["Name"] == _THREAD_NAME:
                states[thread.name] = (fields["State"], fields.get("voluntary_ctxt_switches"))
    return states
