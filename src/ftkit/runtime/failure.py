"""Exit statuses, and ending a process with one message for the first cause, however many ranks fail after it."""

import contextlib
import errno
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from filelock import FileLock

from ftkit.errors import UserError
from ftkit.runtime.log import console, printable

CRASH, USER_ERROR = 1, 2  # exit statuses; see also `stop_status`
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)  # on these, a run saves and exits

_OUT_OF_MEMORY = (
    "Out of memory. Try a smaller train.micro_batch_tokens or dataset.max_seq_len, "
    "train.activation_checkpointing=true, model.dtype=bfloat16, or more ranks."
)
_CUDA_ERROR_MEMORY_ALLOCATION = 2
_exiting = threading.Lock()
_is_a_command = threading.Event()
_reporters: list[Callable[["Ending"], None]] = []


class Ending(Exception):
    """The message and the exit status that a process ends with. Unlike other errors, it can be sent to other ranks."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, status)
        self.message, self.status = message, status

    def __str__(self) -> str:
        return self.message

    def as_error(self) -> Exception:
        """Return the exception to raise for it, which is a `UserError` for a user's mistake."""
        return UserError(self.message) if self.status == USER_ERROR else self


def stop_status(number: int) -> int:
    """Return the exit status of a run that a signal has stopped. It is what a shell reports for a killed process."""
    return 128 + number


def run_and_exit(command: Callable[[], None]) -> NoReturn:
    """Run a command's main function, and exit with its status. Only an unexpected error gets a traceback."""
    _is_a_command.set()
    try:
        command()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader of our output, such as `head`, has seen enough
        os._exit(CRASH)
    except (Exception, KeyboardInterrupt) as error:
        exit_with(ending_of(error))
    sys.exit(0)


def is_a_command() -> bool:
    """Return whether this process is one of ftkit's commands, as against a user's program or a notebook's kernel."""
    return _is_a_command.is_set()


def ending_of(error: BaseException) -> Ending:
    """Return the message and the exit status for an exception."""
    if isinstance(error, Ending):
        return error
    if isinstance(error, UserError):
        return Ending(str(error), USER_ERROR)
    if isinstance(error, KeyboardInterrupt):
        return Ending("Interrupted.", stop_status(signal.SIGINT))
    if is_out_of_memory(error):
        first_line = str(error).partition("\n")[0] or "MemoryError"
        return Ending(f"{_OUT_OF_MEMORY}\n({first_line})", USER_ERROR)
    return Ending("".join(traceback.format_exception(error)), CRASH)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation has failed, on the host or a device, in this error or one that it wraps."""
    torch = sys.modules.get("torch")  # if it was never imported, the error is not torch's
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return True
    if torch is not None:
        if isinstance(error, torch.OutOfMemoryError):
            return True
        if isinstance(error, torch.AcceleratorError):
            return getattr(error, "error_code", None) == _CUDA_ERROR_MEMORY_ALLOCATION
        # torch's CPU allocator raises a plain RuntimeError, so its name in the text is all there is to go by.
        if type(error) is RuntimeError and "DefaultCPUAllocator" in str(error):
            return True
    wrapped = getattr(error, "inner_exception", None) or error.__cause__  # the first is torch.compile's
    return isinstance(wrapped, BaseException) and is_out_of_memory(wrapped)


def report_endings_to(reporter: Callable[[Ending], None]) -> None:
    """Make `exit_with` hand its ending to `reporter`, and not print it. A child process leaves that to its parent."""
    _reporters.append(reporter)


def exit_with(ending: Ending) -> NoReturn:
    """Print the message, unless another rank on this node has, and end the process at once. Any thread may call it."""
    _exiting.acquire()
    if _reporters:
        with contextlib.suppress(OSError):
            _reporters[-1](ending)
            console.show_cursor()
        os._exit(ending.status)
    with contextlib.suppress(OSError), _first_on_this_node() as first:
        if first and ending.message:
            prefix = "error: " if ending.status == USER_ERROR else ""
            print(prefix + printable(ending.message), file=sys.stderr, flush=True)
    with contextlib.suppress(OSError):
        console.show_cursor()  # a progress bar may still be hiding it
        sys.stdout.flush()
    # An orderly exit would wait for collectives that the other ranks will never join.
    os._exit(ending.status)


@contextlib.contextmanager
def _first_on_this_node() -> Iterator[bool]:
    """Yield whether this is the first rank of its node to exit, by a marker in torchelastic's folder for the attempt.

    Later ranks wait until the first has left the block, since their exit would make the launcher kill it.
    """
    attempt = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent
    if not attempt.name.startswith("attempt_") or not os.access(attempt, os.W_OK):
        yield True
        return
    with FileLock(attempt / "ftkit.lock"):
        first = not (attempt / "ftkit.reported").exists()
        (attempt / "ftkit.reported").touch()
        yield first
