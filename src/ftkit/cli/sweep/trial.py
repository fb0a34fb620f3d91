"""One run of a sweep: whether it starts, continues or is left alone, and marking its folder if it fails."""

import dataclasses
from pathlib import Path

from ftkit.checkpoint import folders
from ftkit.cli.sweep.ranks import Ranks
from ftkit.cli.sweep.results import FAILURE_FILE, Failure, inputs_of, read_failure
from ftkit.config.interpolation import escape
from ftkit.config.manifest import checkpoints_in
from ftkit.config.schema import Config
from ftkit.config.sweep import Trial
from ftkit.errors import UserError
from ftkit.runtime import log

_START_FILE = ".started-from"  # the value of `resume`, where that is another run's checkpoint


def check_folder(folder: Path, config: Config) -> None:
    """Refuse a folder that holds a run, unless `resume` says to continue that one."""
    start = folder.expanduser() / _START_FILE
    continues = config.resume == "auto" or (start.is_file() and start.read_text() == _start_of(config))
    if (folder.expanduser() / "config.yaml").exists() and not continues:
        raise UserError(f"{folder} already holds a run. Choose another output_dir, or continue with resume=auto.")


def run_trial(trial: Trial, ranks: Ranks) -> Failure | None:
    """Train a run to its end, from wherever its folder has got to. Return its failure, if it fails or has failed.

    `check_folder` must have passed when the sweep began. A job that the scheduler starts again comes here again.
    """
    folder, config = trial.folder.expanduser(), trial.compose().config
    inputs = inputs_of(config) if ranks.rank == 0 else ""
    earlier, resume = ranks.all_gather(_prepare_folder(folder, config, inputs) if ranks.rank == 0 else None)[0]
    if earlier is not None:
        log.warn(f"It failed before, and its keys and data are the same: {earlier['message']}")
        return Failure(**earlier)
    before = list(checkpoints_in(folder))
    failure = ranks.train(trial.request.adding(f"resume={escape(resume)}") if resume else trial.request)
    if failure is None and ranks.rank == 0:
        (folder / FAILURE_FILE).unlink(missing_ok=True)
    elif failure is not None and ranks.rank == 0:
        trained = failure.diverged or list(checkpoints_in(folder)) != before
        dataclasses.replace(failure, inputs=inputs, trained=trained).write(folder)
        log.warn(f"The run in {trial.folder} failed, and the sweep goes on: {failure.message}")
    return failure


def _prepare_folder(folder: Path, config: Config, inputs: str) -> tuple[dict[str, object] | None, str | None]:
    """Return the earlier failure that would only be repeated, and the value of `resume` that continues the folder."""
    try:
        if earlier := read_failure(folder):
            if earlier.repeatable and earlier.inputs == inputs and config.resume is not None:
                return dataclasses.asdict(earlier), None
            if (folder / "adapter").exists() or not (earlier.repeatable and earlier.trained):
                (folder / FAILURE_FILE).unlink()
            else:  # other keys or data: its checkpoints are not on the way to the new run
                log.info(f"The failed run is kept as {folders.set_aside(folder, 'failed')}")
        starts_elsewhere = config.resume not in (None, "auto")
        if starts_elsewhere and not (folder / _START_FILE).exists():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _START_FILE).write_text(_start_of(config))
        if not (folder / "config.yaml").exists():
            return None, None
        if starts_elsewhere and checkpoints_in(folder):
            return None, str(folder)  # by its path, so that it supplies the keys that the first checkpoint did
        if starts_elsewhere:
            log.info(f"The run that saved no checkpoint is kept as {folders.set_aside(folder, 'stopped')}")
            return _prepare_folder(folder, config, inputs)
    except OSError as error:
        raise UserError(f"Cannot write to output_dir={folder}: {error}") from error
    return None, "auto"


def _start_of(config: Config) -> str:
    return ascii(config.resume and str(Path(config.resume).expanduser().resolve()))
