"""The memory that a real run takes, as glibc's allocator counts it. It shares no code with the dry run."""

import ctypes
import gc
import threading
import time

from tests.support.cases import run_ftkit

_FIELDS = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _FIELDS]


def _mallinfo():
    # PyDLL keeps the interpreter's lock, so that a sample needs it only once.
    function = getattr(ctypes.PyDLL(None), "mallinfo2", None)
    if function is not None:
        function.restype = _MallocInfo
    return function


AVAILABLE = _mallinfo() is not None


def peak_of_run(overrides):
    """The most bytes that the run had allocated at once, sampled every millisecond. Call it on the ranks."""
    mallinfo, done, samples = _mallinfo(), threading.Event(), []

    def in_use():
        info = mallinfo()
        return info.uordblks + info.hblkhd

    def watch():
        while not done.is_set():
            samples.append(in_use())
            time.sleep(0.001)

    gc.collect()  # the model of an earlier run
    before, watcher = in_use(), threading.Thread(target=watch)
    watcher.start()
    try:
        run_ftkit(overrides)
    finally:
        done.set()
        watcher.join()
    return max(samples) - before
