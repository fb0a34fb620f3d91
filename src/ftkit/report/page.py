"""Render the report from its Jinja template, and write it to a file."""

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from ftkit.errors import UserError
from ftkit.report import tables
from ftkit.report.charts import chart_data
from ftkit.report.runs import StoredRun
from ftkit.runtime.log import printable

_GENERATOR_TAG = b'<meta name="generator" content="ftkit report">'


def render(runs: Sequence[StoredRun]) -> str:
    """Return the HTML page, with its style sheet, script and data inlined. All text from a run is escaped."""
    template, style, script = (
        resources.files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    environment = jinja2.Environment(
        autoescape=True, finalize=_printable, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    differing, shared = tables.compare_settings(runs)
    data = chart_data(runs)
    return environment.from_string(template).render(
        runs=runs,
        columns=tables.SUMMARY_COLUMNS,
        summary_rows=[tables.summary_row(run) for run in runs],
        differing=differing,
        shared=shared,
        sample_groups=tables.group_samples(runs),
        best_and_worst=[tables.best_and_worst(run) for run in runs],
        data=data | {"names": list(map(printable, data["names"]))},
        style=style,
        script=script,
        # The page's Content-Security-Policy lets the browser run this one script, and fetch nothing.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _printable(value: Any) -> Any:
    """Spell out the control characters and lone surrogates of a plain string, and leave other values as they are.

    Bidirectional controls could reorder the text around them, and a lone surrogate cannot be encoded as UTF-8.
    """
    return printable(value) if type(value) is str else value


def write_page(runs: Sequence[StoredRun], file: Path) -> Path:
    """Write the report to `file`, or into it if it is a folder, and return the path.

    It replaces an earlier report, and refuses to replace any other file.
    """
    try:
        if file.is_dir():
            file /= "report.html"
        if file.is_file() and file.stat().st_size:
            with file.open("rb") as earlier:
                if _GENERATOR_TAG not in earlier.read(1000):
                    raise UserError(f"{file} exists and is not a report of ftkit's. Choose another with --output.")
        content = render(runs).encode()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error}. Choose another with --output.") from error
    return file
