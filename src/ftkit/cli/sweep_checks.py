"""Faults that would stop a sweep's later runs, found before its first one trains."""

import os

from ftkit.config.schema import Config, ParallelConfig
from ftkit.config.sweep import Trial
from ftkit.data.hub_layout import could_be_hub_id
from ftkit.data.locate import locate
from ftkit.data.model_limits import DEFAULT_LENGTH
from ftkit.data.sources import training_sources
from ftkit.errors import UserError
from ftkit.runtime.hub import model_folder


def check_trials(trials: list[Trial]) -> None:
    for trial in trials:
        config = trial.composed.config
        if config.resume is None and (trial.folder.expanduser() / "config.yaml").exists():
            raise UserError(
                f"{trial.folder} already holds a run. Choose another output_dir, or continue with resume=auto."
            )
        if trial is not trials[0] and not config.recipe.endswith(".py"):  # an own recipe may read none of these keys
            try:
                _check_inputs(config)
                _check_degrees(config.parallel, int(os.environ.get("WORLD_SIZE", 1)))
            except UserError as error:
                raise UserError(f"With {trial.label}: {error}") from error


def _check_inputs(config: Config) -> None:
    model_folder(config.model)
    for source in training_sources(config.dataset, DEFAULT_LENGTH):
        if source.builder is None and not could_be_hub_id(source.path):  # those would be downloaded whole
            locate(source)


def _check_degrees(parallel: ParallelConfig, ranks: int) -> None:
    others = parallel.dp_replicate * parallel.cp * parallel.tp
    needed = others * (max(1, ranks // others) if parallel.dp_shard == "auto" else parallel.dp_shard)
    if needed != ranks:
        raise UserError(f"the parallel degrees need {needed} ranks, and the sweep has {ranks}.")
