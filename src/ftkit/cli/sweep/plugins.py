"""Hydra's launcher and sweeper plugins: submitit sends each run out as a job, and Optuna chooses the runs' values.

A plugin sees only the swept overrides. It asks a `ConfigLoader` for each run's config, and calls a task with it. Here
that config holds only the run's values and Hydra's section, and the task composes the real one.
"""

import copy
import dataclasses
import math
import os
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from ftkit.cli.sweep.ranks import Ranks
from ftkit.cli.sweep.results import Failure, ranked_by, read_failure, validation_result
from ftkit.cli.sweep.trial import check_folder, run_trial
from ftkit.config.interpolation import escape
from ftkit.config.sweep import Sweep, Trial
from ftkit.errors import UserError
from ftkit.runtime import log
from ftkit.runtime.failure import CRASH, Ending

Outcome = tuple[Trial, Failure | None]


class _Stop(BaseException):
    """Carries the end of a sweep through a plugin, which would take an `Exception` for one run's failure."""


def ranks_of_a_job(sweep: Sweep) -> int | None:
    """Return how many ranks submitit starts for a run. Another launcher does not say."""
    launcher = _hydra_config(sweep).hydra.launcher
    return launcher.nodes * launcher.tasks_per_node if "tasks_per_node" in launcher else None


def check_search(sweep: Sweep) -> None:
    """Refuse a search that has nothing to vary or nothing to go by, or whose folder holds earlier runs."""
    config, sweeper = sweep.first.config, _hydra_config(sweep).hydra.sweeper
    sets: tuple[Any, ...] = (config.dataset, *config.dataset.mix)
    if not (config.dataset.val_fraction or any(each.val_path or each.val_split for each in sets)):
        raise UserError(
            "A search goes by each run's validation result, and there is no validation data. "
            "Set dataset.val_fraction, dataset.val_path or dataset.val_split."
        )
    if not (sweep.swept or sweeper.get("custom_search_space")):
        raise UserError("The search has nothing to vary. Add values, such as 'lora.alpha=interval(8,64)'.")
    for folder in sweep.folder.expanduser().glob("*/"):
        check_folder(folder, config)


def run(sweep: Sweep, trials: list[Trial] | None, ranks: Ranks) -> list[Outcome]:
    """Hand `trials` to the launcher, or without any, let the sweeper choose them. Rank 0 gets the outcomes."""
    sends_jobs = sweep.choice("hydra/launcher") != "basic"
    if sends_jobs and ranks.size > 1:
        raise UserError("A launcher starts each run's ranks itself. Start the sweep with ftkit run, not with torchrun.")
    task = _Task(sweep, trials, None if sends_jobs else ranks)
    if ranks.rank > 0:
        while (chosen := ranks.all_gather(None)[0]) is not None:
            run_trial(task.trial(*chosen), ranks)
        return []
    config = _hydra_config(sweep)
    launches = _Launches(task)
    context = HydraContext(_Loader(create_config_search_path(None)), Callbacks())
    setup: dict[str, Any] = {"hydra_context": context, "task_function": task, "config": config}
    try:
        if trials is None:
            sweeper: Any = Plugins.instance().instantiate_sweeper(**setup)
            launches.record(getattr(sweeper, "sweeper", sweeper))  # Optuna's plugin wraps its implementation
            sweeper.sweep(list(sweep.swept))
        else:
            launches.launcher = Plugins.instance().instantiate_launcher(**setup)
            launches.launch([[trial.label] for trial in trials], 0)
    except _Stop as stop:
        raise stop.args[0] from None
    except (HydraException, OmegaConfBaseException, ImportError) as error:
        raise UserError(f"Hydra's plugin cannot run the sweep: {error}") from error
    ranks.all_gather(None)
    return list(launches.outcomes.values())


def _hydra_config(sweep: Sweep) -> DictConfig:
    """Return the config that a plugin is set up with."""
    assert sweep.first.tree is not None
    config, named = copy.deepcopy(sweep.first.tree), sweep.first.origins
    hydra = config.hydra
    with open_dict(hydra):
        hydra.sweep.dir, hydra.output_subdir, hydra.job.chdir = escape(str(sweep.folder.expanduser())), None, False
        hydra.hydra_logging = hydra.job_logging = {"root": None}  # leave Python's logging alone
        if "direction" in hydra.sweeper and "hydra.sweeper.direction" not in named:
            hydra.sweeper.direction = "maximize" if ranked_by(sweep.first.config)[1] else "minimize"
        if hydra.sweeper.get("sampler", {}).get("seed", 0) is None and not hydra.sweeper.get("storage"):
            hydra.sweeper.sampler.seed = sweep.first.config.seed % 2**32  # so a resumed search retraces its steps
        if hydra.launcher.get("gpus_per_node") and "hydra.launcher.tasks_per_node" not in named:
            hydra.launcher.tasks_per_node = hydra.launcher.gpus_per_node  # a rank for each GPU
    return config


@dataclasses.dataclass(frozen=True)
class _Task:
    """What a launcher calls for each run, here or, unpickled, in each task of a job."""

    sweep: Sweep
    trials: list[Trial] | None  # None while a sweeper chooses them
    ranks: Ranks | None  # None in a job

    def trial(self, values: Sequence[str], number: int) -> Trial:
        return self.sweep.trial(values, number) if self.trials is None else self.trials[number]

    def __call__(self, config: DictConfig) -> float:
        """Train a run, and return its validation result. That of a failed run is the worst there is."""
        values: Any = OmegaConf.to_container(config.chosen)
        trial = self.trial(values, config.hydra_job_number)
        ranks = self.ranks or _ranks_of_this_job(self.sweep)
        try:
            if self.ranks is not None:
                ranks.all_gather((values, config.hydra_job_number))
            run_trial(trial, ranks)
        except Exception as error:
            raise error if self.ranks is None else _Stop(error) from None
        folder, run_config = trial.folder.expanduser(), trial.compose().config
        result = None if read_failure(folder) or ranks.rank > 0 else validation_result(folder, run_config)
        return (-math.inf if ranked_by(run_config)[1] else math.inf) if result is None else result


def _ranks_of_this_job(sweep: Sweep) -> Ranks:
    """Make the tasks of a submitit job the ranks of one run, as torchrun would."""
    if "SUBMITIT_EXECUTOR" in os.environ:
        import submitit

        submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
    return Ranks(timedelta(minutes=sweep.first.config.parallel.timeout_minutes))


class _Loader(ConfigLoaderImpl):
    """Gives a launcher each run's config."""

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        """Return the config that the task gets. `sweep_overrides` are `job=NUMBER` and then the run's values."""
        hydra = copy.deepcopy(master_config.hydra)
        hydra.sweep.subdir = "."  # Hydra creates this folder; the run makes its own
        number, *values = sweep_overrides
        job = {"hydra_job_number": int(number.partition("=")[2]), "chosen": escape(values)}
        return OmegaConf.create({"hydra": hydra, **job})


class _Launches:
    """Stands between a sweeper and the launcher, to name each run, and to learn how it ended."""

    def __init__(self, task: _Task) -> None:
        self.outcomes: dict[Path, Outcome] = {}
        self.launcher: Any = None
        self._task = task

    def record(self, sweeper: Any) -> None:
        self.launcher, sweeper.launcher = sweeper.launcher, self

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[Any]:
        """Launch a batch of runs. Values that were chosen twice are trained once."""
        trials, jobs = [], {}
        for number, values in enumerate(job_overrides, initial_job_idx):
            trials.append(trial := self._task.trial(values, number))
            trial.compose()  # a mistake ends the sweep here, and not in a job
            jobs[trial.folder] = [f"job={number}", *values]
            log.info(f"Run {number + 1}: {trial.label}")
        try:
            returns = dict(zip(jobs, self.launcher.launch(list(jobs.values()), initial_job_idx), strict=True))
            for each in returns.values():
                _ = each.return_value  # raises what ended a job
        except (UserError, Ending) as error:
            raise _Stop(error) from None
        except Exception as error:
            message = f"error: A job did not finish, so the sweep stops. Continue it with resume=auto.\n{error}"
            raise _Stop(Ending(message, CRASH)) from None
        for trial in trials:
            self.outcomes[trial.folder] = (trial, read_failure(trial.folder.expanduser()))
        return [returns[trial.folder] for trial in trials]
