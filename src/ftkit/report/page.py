"""Filling the template, and writing the page over nothing but an earlier report."""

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

_MARK = b'<meta name="generator" content="ftkit report">'


def render(runs: Sequence[StoredRun]) -> str:
    template, style, script = (
        resources.files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    environment = jinja2.Environment(
        autoescape=True, finalize=_visible, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    differing, shared = tables.compare_settings(runs)
    data = chart_data(runs)
    return environment.from_string(template).render(
        runs=runs,
        columns=tables.COLUMNS,
        figures=[tables.figures(run) for run in runs],
        differing=differing,
        shared=shared,
        questions=tables.questions(runs),
        data=data | {"names": list(map(printable, data["names"]))},
        style=style,
        script=script,
        # The page's policy lets the browser run this one script, and fetch nothing.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _visible(value: Any) -> Any:
    """Control characters could reorder the text around them, and half a surrogate pair has no UTF-8."""
    return printable(value) if type(value) is str else value


def write_page(runs: Sequence[StoredRun], file: Path) -> Path:
    try:
        if file.is_dir():
            file /= "report.html"
        if file.is_file() and file.stat().st_size:
            with file.open("rb") as earlier:
                if _MARK not in earlier.read(1000):
                    raise UserError(f"{file} exists and is not a report of ftkit's. Choose another with --output.")
        content = render(runs).encode()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error}. Choose another with --output.") from error
    return file
