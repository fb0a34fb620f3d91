"""`dataset.transform`: the user's own function from a row to a row."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

from ftkit.data.rows import BadRow, excerpt
from ftkit.data.user_function import UserFunction


class Transform(UserFunction):
    """Applies the user's function to rows."""

    def __call__(self, columns: dict[str, Any]) -> dict[str, Any] | None:
        """Return the transformed row, or None to drop it. Any exception becomes a `BadRow`."""
        try:
            with contextlib.redirect_stdout(sys.stderr):  # stdout belongs to `ftkit data --json`
                result = self.function(columns)
        except (Exception, SystemExit) as error:
            raise BadRow(f"{self.subject} raised {self.describe(error)}.") from error
        if result is not None and not isinstance(result, Mapping):
            raise BadRow(f"{self.subject} must return a dict of columns or None, and returned {excerpt(result)}.")
        return None if result is None else dict(result)
