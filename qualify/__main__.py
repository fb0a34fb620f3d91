"""Check and measure this machine, with no network. docs/gpu.md says what is checked."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from qualify import ROOT, checks
from qualify.context import MACHINE_FILE, TESTS_FILE
from qualify.results import Results, tally
from qualify.runner import OUT_OF_TIME, Check, Runner, exit_on_signals

_MOST_JOBS = 12  # each holds a context on the GPU, and a few GiB of the host's memory


def _parse() -> argparse.Namespace:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    parser = argparse.ArgumentParser("python -m qualify", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs/qualify", help="the folder for the results")
    parser.add_argument("--only", nargs="*", default=[], metavar="NAME", help="parts or checks, by how they begin")
    parser.add_argument("--minutes", type=float, default=7, help="the time limit of each part")
    parser.add_argument("--jobs", type=int, default=min(cores, _MOST_JOBS), help="checks side by side")
    arguments = parser.parse_args()
    if arguments.jobs < 1 or arguments.minutes <= 0:
        parser.error("--jobs and --minutes must be above 0")
    for name in arguments.only:
        if not name.startswith("tests") and not _select(checks.parts([]), [name]):
            parser.error(f"No part or check begins with {name}. The parts are {', '.join(checks.parts([]))}, tests.")
    return arguments


def _select(parts: dict[str, list[Check]], beginnings: list[str]) -> dict[str, list[Check]]:
    """The checks whose name, or whose part's name, starts with one of `beginnings`. With none, all of them."""
    wanted = tuple(beginnings) or ""
    chosen = {
        part: [check for check in members if part.startswith(wanted) or check.name.startswith(wanted)]
        for part, members in parts.items()
    }
    return {part: members for part, members in chosen.items() if members}


def _environment(scratch: Path) -> dict[str, str]:
    """The checks import this checkout's ftkit, whether or not one is installed, and never ask the hub."""
    paths: list[object] = [ROOT / "src", ROOT]
    if (ROOT / "wheels").exists():
        from qualify.wheels import unpack_missing  # it needs `packaging`, where the rest needs only Python

        paths.append(unpack_missing())
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    return dict(os.environ) | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "FTKIT_CACHE": str(scratch / "cache"),
    }


def _qualify(runner: Runner, only: list[str]) -> None:
    wants_tests = not only or any(name.startswith("tests") for name in only)
    runner.run_part([checks.ENVIRONMENT, checks.COLLECT_TESTS] if wants_tests else [checks.ENVIRONMENT])
    machine_file, tests_file = runner.scratch / MACHINE_FILE, runner.scratch / TESTS_FILE
    if not machine_file.exists():
        sys.exit(f"Nothing can run without a working torch in {sys.executable}. Name another with PYTHON=.")
    parts = checks.parts(json.loads(tests_file.read_text()) if tests_file.exists() else [])
    if unknown := [name for name in only if not _select(parts, [name])]:
        sys.exit(f"No part or check begins with {unknown[0]}. The parts are {', '.join(parts)}.")
    runner.run_parts(_select(parts, only), json.loads(machine_file.read_text())["gpus"])


def main() -> int:
    arguments = _parse()
    exit_on_signals()
    try:
        results = Results(arguments.out.expanduser())
    except (OSError, ValueError, TypeError) as error:  # the last two come from a results.jsonl that is not ours
        print(f"Cannot keep the results in {arguments.out}: {error}. Choose another OUT.", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory(prefix="ftkit-qualify-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        _qualify(
            Runner(results, scratch, _environment(scratch), arguments.jobs, 60 * arguments.minutes), arguments.only
        )
    print(f"\n{tally(results.new)}. See {results.folder / 'summary.md'}.")
    unfinished = [result for result in results.new if result.status == "fail" or result.detail == OUT_OF_TIME]
    for result in unfinished:
        print(f"{'Failed' if result.status == 'fail' else 'Out of time'}: {result.name}")
    return 1 if unfinished else 0


if __name__ == "__main__":
    sys.exit(main())
