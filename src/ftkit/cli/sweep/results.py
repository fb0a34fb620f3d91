"""How each run of a sweep ended: its validation result, or the mark of its failure. Also the closing table."""

import contextlib
import dataclasses
import glob
import hashlib
import json
import math
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftkit.config.fields import Holds
from ftkit.config.schema import Config
from ftkit.config.sweep import Trial
from ftkit.config.trust import marked_values
from ftkit.errors import UserError
from ftkit.runtime import log

FAILURE_FILE = "failed.json"


@dataclass(frozen=True)
class Failure:
    """Why a run failed, as `failed.json` in its folder records it."""

    message: str
    diverged: bool = False
    repeatable: bool = True  # False after a fault of the machine, such as a full disk, which may have passed
    trained: bool = False  # whether it took a step, as against being refused at its start
    inputs: str = ""  # see `inputs_of`

    def write(self, folder: Path) -> None:
        with contextlib.suppress(OSError):  # the failure may be that nothing can be written; the table still has it
            folder.mkdir(parents=True, exist_ok=True)
            (folder / FAILURE_FILE).write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n")


def read_failure(folder: Path) -> Failure | None:
    """Return the failure that a run's folder is marked with, if any."""
    try:
        return Failure(**json.loads((folder / FAILURE_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def inputs_of(config: Config) -> str:
    """Return a hash of a run's keys, of the number of ranks, and of the size and time of each local file it names."""
    values = [(name, holds, value) for name, holds, value in marked_values(config) if name != "resume"]
    paths = [value for _, holds, value in values if holds in (Holds.INPUT, Holds.CODE, Holds.FILE) and value]
    files = sorted(file for path in paths for file in _file_states(str(path)))
    keys = [(name, value) for name, holds, value in values if holds is not Holds.DESTINATION]
    return hashlib.sha256(ascii((keys, files, os.environ.get("WORLD_SIZE", "1"))).encode()).hexdigest()


def _file_states(named: str) -> Iterator[tuple[str, int, int]]:
    """Yield the path, size and time of each file of a file, a folder, a glob or `FILE.py:function`."""
    path = os.path.expanduser(named.rpartition(":")[0] if ".py:" in named else named)
    for found in map(Path, [path] if os.path.exists(path) else glob.glob(path, recursive=True)):
        for file in found.rglob("*") if found.is_dir() else [found]:
            if file.is_file():
                yield str(file), file.stat().st_size, file.stat().st_mtime_ns


def ranked_by(config: Config) -> tuple[str, bool]:
    """Return the name in `metrics.jsonl` that runs are compared by, and whether a higher value is better."""
    return f"eval_{config.eval.select}", config.eval.select != "loss"


def validation_result(folder: Path, config: Config) -> float | None:
    """Return the result of the adapter that a run is kept for: the best validation with `best/`, else the last."""
    name, higher_is_better = ranked_by(config)
    values = [line[name] for line in _metrics(folder) if line.get(name) is not None and line["step"] > 0]
    if values and config.keeps_best:
        return float(max(values) if higher_is_better else min(values))
    return float(values[-1]) if values else None


def _final_training_loss(folder: Path) -> float | None:
    """Return the mean loss of the last tenth of a run's steps."""
    losses = [line["loss"] for line in _metrics(folder) if "loss" in line]
    last = losses[-math.ceil(len(losses) / 10) :]
    return sum(last) / len(last) if last else None


def _metrics(folder: Path) -> list[dict[str, Any]]:
    file = folder / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.is_file() else []


def show_results(outcomes: Sequence[tuple[Trial, Failure | None]]) -> None:
    """Print the runs, best first, and then the failed ones. If every run failed, so does the sweep."""
    configs = {trial.folder: trial.compose().config for trial, failure in outcomes if failure is None}
    ranked = []
    for trial in (trial for trial, failure in outcomes if failure is None):
        config, folder = configs[trial.folder], trial.folder.expanduser()
        result, loss = validation_result(folder, config), _final_training_loss(folder)
        sign = -1 if ranked_by(config)[1] else 1
        order = (math.inf if result is None else sign * result, math.inf if loss is None else loss)
        ranked.append((order, (trial.label, _number(result), _number(loss), "finished", str(trial.folder))))
    rows = [row for _, row in sorted(ranked, key=lambda each: each[0])]
    failed = [(trial, failure) for trial, failure in outcomes if failure is not None]
    for trial, failure in failed:
        rows.append((trial.label, "", "", "failed: diverged" if failure.diverged else "failed", str(trial.folder)))
    names = dict.fromkeys(ranked_by(config)[0] for config in configs.values())
    log.table(("Run", ", ".join(names) or "eval_loss", "Training loss", "Status", "Folder"), rows)
    if not configs:
        raise UserError(f"Every run of the sweep failed. The first: {failed[0][1].message}")
    if failed:
        log.warn(
            f"{len(failed)} of {len(outcomes)} runs failed, and {FAILURE_FILE} in each one's folder says why. "
            "resume=auto tries one again once its keys or its data have changed, or that file is deleted."
        )
    log.info(f"Compare the runs with: ftkit report {shlex.join(row[-1] for row in rows[: len(ranked)])}")


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}"
