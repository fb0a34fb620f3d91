"""The errors that users see without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A fault that the user can mend. The message names the key, or the file and line, and what to do."""


class NotFinite(UserError):
    """Training has diverged: a loss or a gradient is NaN or infinite."""


class MissingTokenizer(UserError):
    """The data or a key needs a tokenizer, and the model has none."""


def nearest(wrong: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the closest known name, or all of them when none is close."""
    names = sorted(known)
    if close := difflib.get_close_matches(wrong.lower(), names, n=1, cutoff=0.6):
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(names)}."
