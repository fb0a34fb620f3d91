"""Retrying a request to the hub, with exponential back-off, for as long as its failure may pass."""

import random
import time
from collections.abc import Callable
from typing import Any, TypeVar

import httpx2
from huggingface_hub import errors

from ftkit.runtime.log import console, printable

T = TypeVar("T")

WAITS = (1, 2, 4, 8, 16, 32)  # seconds before each further attempt
_RETRIES_WITHOUT_CONNECTION = 2  # a machine without a network should hear so soon
_LONGEST_WAIT = 300  # the hub's rate limits last five minutes
# hf_xet raises a RuntimeError for whatever goes wrong, and a download of the wrong size is a plain OSError.
HUB_ERRORS = (httpx2.HTTPError, errors.XetDownloadError, OSError, RuntimeError, ValueError)


def with_retries(request: Callable[[], T], retries: int = len(WAITS), *, only_http: bool = False) -> T:
    """Return `request()`, which is called up to `retries` more times after a transient failure.

    With `only_http`, an error that no HTTP request has caused is final. That suits a call that also reads local files.
    """
    for number, wait in enumerate(WAITS[:retries]):
        try:
            return request()
        except HUB_ERRORS as error:
            is_cut_off = number >= _RETRIES_WITHOUT_CONNECTION and cause_of(error, httpx2.ConnectError)
            if is_cut_off or not _is_transient(error) or (only_http and not cause_of(error, httpx2.HTTPError)):
                raise
            # The jitter keeps the nodes of a job from all coming back at once.
            seconds = min(max(wait * random.uniform(1, 1.25), _retry_after(error)), _LONGEST_WAIT)
            console.print(printable(f"The hub failed ({describe(error)}). Trying again in {seconds:.0f} s."))
            time.sleep(seconds)
    return request()


def _is_transient(error: BaseException) -> bool:
    """Return whether the same request may succeed later: after a 408, a 429, a 5xx or a broken connection."""
    if (status := status_of(error)) is not None:
        return status in (408, 429) or status >= 500
    if cause_of(error, httpx2.TransportError):
        return True
    return not (cause_of(error, errors.OfflineModeIsEnabled) or is_disk_error(error) or isinstance(error, ValueError))


def is_disk_error(error: BaseException) -> bool:
    """Return whether the fault lies with this machine's disk, as when it is full or read-only."""
    return isinstance(error, OSError) and error.errno is not None and not isinstance(error, ConnectionError)


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status behind an error, which the client may have wrapped in another."""
    answer = cause_of(error, errors.HfHubHTTPError)
    return None if answer is None else int(answer.response.status_code)


def describe(error: BaseException) -> str:
    """Return the cause of a failed request in a few words."""
    if (status := status_of(error)) is not None:
        return f"HTTP status {status}"
    cause = cause_of(error, httpx2.TransportError) or error
    return str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__


def cause_of(error: BaseException | None, kind: type[BaseException]) -> Any:
    """Return the error itself, or the first of its causes, that is of this kind. None if there is none."""
    while error is not None and not isinstance(error, kind):
        error = error.__cause__
    return error


def _retry_after(error: BaseException) -> int:
    """Return the seconds that the hub asks to wait, in a `Retry-After` or a `RateLimit` header."""
    answer = cause_of(error, errors.HfHubHTTPError)
    headers = {} if answer is None else answer.response.headers
    seconds = headers.get("Retry-After") or headers.get("RateLimit", "").partition("r=0;t=")[2]
    return int(seconds) if seconds.isdecimal() else 0
