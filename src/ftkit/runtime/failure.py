"""How a process ends: one message for the first cause, however many ranks fail after it."""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from filelock import FileLock

from ftkit.errors import UserError
from ftkit.runtime.log import console, printable

USER_ERROR, CRASH, INTERRUPTED = 2, 1, 130

_OUT_OF_MEMORY_SIGNS = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")
_OUT_OF_MEMORY = (
    "Out of memory. Try a smaller train.micro_batch_tokens or dataset.max_seq_len, "
    "train.activation_checkpointing=true, model.dtype=bfloat16, or more ranks."
)
_exiting = threading.Lock()


class Ending(Exception):
    """Why a run ends, in a form that can travel to the other ranks."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, status)
        self.message, self.status = message, status

    def __str__(self) -> str:
        return self.message

    def as_error(self) -> Exception:
        return UserError(self.message) if self.status == USER_ERROR else self


def run_and_exit(command: Callable[[], None]) -> NoReturn:
    try:
        command()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader of our output, such as `head`, has seen enough
        os._exit(CRASH)
    except (Exception, KeyboardInterrupt) as error:
        exit_with(ending_of(error))
    sys.exit(0)


def ending_of(error: BaseException) -> Ending:
    if isinstance(error, Ending):
        return error
    if isinstance(error, UserError):
        return Ending(str(error), USER_ERROR)
    if isinstance(error, KeyboardInterrupt):
        return Ending("Interrupted.", INTERRUPTED)
    if is_out_of_memory(error):
        return Ending(f"{_OUT_OF_MEMORY}\n({str(error).partition(chr(10))[0] or 'MemoryError'})", USER_ERROR)
    return Ending("".join(traceback.format_exception(error)), CRASH)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _OUT_OF_MEMORY_SIGNS)


def exit_with(ending: Ending) -> NoReturn:
    """From any thread."""
    _exiting.acquire()
    with contextlib.suppress(OSError), _first_on_this_node() as first:
        if first:
            prefix = "error: " if ending.status == USER_ERROR else ""
            print(prefix + printable(ending.message), file=sys.stderr, flush=True)
    with contextlib.suppress(OSError):
        console.show_cursor()  # a progress bar may still be hiding it
        sys.stdout.flush()
    # An orderly exit would wait for collectives that the other ranks will never join.
    os._exit(ending.status)


@contextlib.contextmanager
def _first_on_this_node() -> Iterator[bool]:
    """torchrun gives each attempt a folder. Later ranks wait here, since their exit gets the first one killed."""
    attempt = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent
    if not attempt.name.startswith("attempt_") or not os.access(attempt, os.W_OK):
        yield True
        return
    with FileLock(attempt / "ftkit.lock"):
        first = not (attempt / "ftkit.reported").exists()
        (attempt / "ftkit.reported").touch()
        yield first
