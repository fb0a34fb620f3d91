"""The files of a run that grow with each step beside its metrics: `answers.jsonl` and `rollouts.jsonl`."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from ftkit.checkpoint import folders
from ftkit.errors import UserError
from ftkit.train.run import Run

NAMES = ("answers", "rollouts")


class StepLogs:
    """Rank 0 writes them. Each line begins with its `step`."""

    def __init__(self, run: Run) -> None:
        self._output, self._checkpoint = run.output, run.checkpoint

    def go_back_to(self, step: int) -> None:
        """Drop the lines that came after the checkpoint. A new folder takes over those of the checkpoint's run."""
        output, checkpoint = self._output, self._checkpoint
        if not output.writes:
            return
        for name in NAMES:
            file = output.folder / f"{name}.jsonl"
            earlier = checkpoint and checkpoint.folder.parent.parent / file.name
            with output.writing():
                if not (earlier and earlier.is_file() and not earlier.is_symlink() and _is_in_a_run(checkpoint)):
                    file.unlink(missing_ok=True)
                    continue
                with earlier.open("rb") as lines, folders.aside(file).open("wb") as kept:
                    kept.writelines(itertools.takewhile(lambda line: _is_until(line, step), lines))
                folders.aside(file).replace(file)

    def append(self, records: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
        """Add lines to the files, by their names."""
        if unknown := sorted(records.keys() - set(NAMES)):
            raise UserError(f"step_records may fill {' and '.join(NAMES)}, and not {unknown[0]}.")
        for name, lines in records.items() if self._output.writes else ():
            if lines:
                with self._output.writing(), open(self._output.folder / f"{name}.jsonl", "a") as file:
                    file.writelines(json.dumps(line) + "\n" for line in lines)


def _is_in_a_run(checkpoint: Any) -> bool:
    return bool(checkpoint.folder.parent.name == "checkpoints")


def _is_until(line: Any, step: int) -> bool:
    """Return whether a line is whole, which the last one of a killed run may not be, and of this step or before."""
    try:
        return line.endswith(b"\n") and bool(json.loads(line)["step"] <= step)
    except (ValueError, KeyError, TypeError):
        return False
