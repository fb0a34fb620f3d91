"""How a process ends: one message for the first cause, however many ranks fail after it."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from filelock import FileLock

from ftkit.errors import UserError
from ftkit.runtime.log import printable

USER_ERROR, CRASH, INTERRUPTED = 2, 1, 130

_OUT_OF_MEMORY_SIGNS = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")
_OUT_OF_MEMORY = (
    "Out of memory. Try a smaller train.micro_batch_tokens or dataset.max_seq_len, "
    "train.activation_checkpointing=true, model.dtype=bfloat16, or more ranks."
)


def run_and_exit(command: Callable[[], None]) -> NoReturn:
    try:
        command()
        sys.stdout.flush()
    except UserError as error:
        _fail(f"error: {printable(str(error))}", USER_ERROR)
    except KeyboardInterrupt:
        _fail("Interrupted.", INTERRUPTED)
    except BrokenPipeError:  # the reader of our output, such as `head`, has seen enough
        os._exit(CRASH)
    except Exception as error:
        if is_out_of_memory(error):
            _fail(f"error: {_OUT_OF_MEMORY}\n({str(error).partition(chr(10))[0] or 'MemoryError'})", USER_ERROR)
        _fail(traceback.format_exc(), CRASH)
    sys.exit(0)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _OUT_OF_MEMORY_SIGNS)


def _fail(message: str, status: int) -> NoReturn:
    with _first_on_this_node() as first:
        if first:
            print(message, file=sys.stderr, flush=True)
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    # An orderly exit would wait for collectives that the other ranks will never join.
    os._exit(status)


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
