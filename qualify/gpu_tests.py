"""The tests that are marked `gpu`, each as a check of its own."""

import json
import os

import pytest

from qualify import ROOT
from qualify.context import TESTS_FILE, Context, Failed, Skipped


class _Observer:
    """A pytest plugin that keeps what was collected, and each outcome that is not a pass."""

    def __init__(self) -> None:
        self.tests: list[str] = []
        self.reports: list[pytest.TestReport | pytest.CollectReport] = []

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.tests = [item.nodeid for item in session.items]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.reports += [report] if report.failed else []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports += [] if report.passed else [report]


def _pytest(context: Context, *words: str) -> tuple[int, _Observer]:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the machine's other plugins are none of ours
    options = ["-p", "pytest_timeout", "-p", "no:cacheprovider", "--capture=no", "--tb=short", "-q", "-m", "gpu"]
    observer = _Observer()
    return pytest.main([*options, f"--basetemp={context.folder / 'pytest'}", *words], [observer]), observer


def _raise_for(status: int, observer: _Observer) -> None:
    for report in observer.reports:
        if report.failed:
            errors = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
            raise Failed(f"{errors[0] if errors else report.nodeid}\n\n```\n{report.longreprtext[-4000:]}\n```")
    if status != 0:
        raise RuntimeError(f"pytest ended with status {status}")


def collect(context: Context) -> str:
    """Write the tests' ids to the shared folder. A file that cannot be imported does not hide the others' tests."""
    files = [file for file in sorted((ROOT / "tests").rglob("test_*.py")) if "mark.gpu" in file.read_text("utf-8")]
    status, observer = _pytest(context, "--collect-only", *map(str, files))
    (context.shared / TESTS_FILE).write_text(json.dumps(observer.tests))
    _raise_for(status, observer)
    return f"{len(observer.tests)} GPU tests"


def run(context: Context, test: str) -> str:
    status, observer = _pytest(context, test)
    _raise_for(status, observer)
    if observer.reports:
        reason = observer.reports[0].longrepr
        raise Skipped(reason[2].removeprefix("Skipped: ") if isinstance(reason, tuple) else "an expected failure")
    return "passed"
