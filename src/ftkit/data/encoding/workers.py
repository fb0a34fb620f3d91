"""Encoding on every core, in order, with only a few tasks in memory at a time."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice

from ftkit.data.encoding.encode import Encoded, Encoder, Task
from ftkit.errors import UserError

# Fewer tasks than this are done before a pool would have paid for itself.
TASKS_WITHOUT_POOL = 8
# One process reads for all of them, and cannot feed more.
MAX_WORKERS = 16
# A forked worker shares the loaded libraries and the tokenizer; a fresh one would import them for seconds.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"

_encoder: Encoder


def encode_in_order(encoder: Encoder, tasks: Iterable[Task]) -> Iterator[Encoded]:
    """Yield each task's result in the tasks' order, from a pool of processes where there are enough of them."""
    tasks = iter(tasks)
    # The first one always runs here: a wrong setting fails at once, and the workers inherit what it learned.
    yield from map(encoder.encode, islice(tasks, 1))
    ahead = list(islice(tasks, TASKS_WITHOUT_POOL))
    workers = _worker_count()
    if len(ahead) < TASKS_WITHOUT_POOL or workers == 1:
        yield from map(encoder.encode, chain(ahead, tasks))
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context(_START_METHOD), _start_worker, (encoder,))
    pending: deque[Future[Encoded]] = deque()
    try:
        for task in chain(ahead, tasks):
            pending.append(pool.submit(_encode, task))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise UserError(
            "A tokenising process was killed, most likely for lack of memory. Free some, and retry."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _worker_count() -> int:
    """Return the number of cores to use. torchrun sets OMP_NUM_THREADS to 1, but the other ranks only wait."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return 1 if multiprocessing.current_process().daemon else min(cores, MAX_WORKERS)


def _start_worker(encoder: Encoder) -> None:
    """Set up a worker process. Ctrl-C is left to its parent."""
    global _encoder
    _encoder = encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """End this worker when its parent dies. An orphan would wait forever, and hold the cache's lock."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _encode(task: Task) -> Encoded:
    return _encoder.encode(task)
