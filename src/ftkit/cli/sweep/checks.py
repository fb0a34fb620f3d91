"""Faults that any run of a sweep would meet at its start, found before the first one trains."""

import os

from ftkit.cli.sweep.trial import check_folder
from ftkit.config.positions import DEFAULT_LENGTH
from ftkit.config.schema import Config, ParallelConfig
from ftkit.config.sweep import Trial
from ftkit.data.sources.hub_layout import could_be_hub_id
from ftkit.data.sources.locate import locate
from ftkit.data.sources.source import training_sources
from ftkit.errors import UserError
from ftkit.runtime.hub import model_folder


def check_trials(trials: list[Trial], ranks: int | None) -> None:
    """Check each run's folder, model, local training files and parallel degrees. `ranks` is None if it is unknown."""
    for trial in trials:
        config = trial.compose().config
        check_folder(trial.folder, config)
        if len(trials) > 1 and config.wandb.project and os.environ.get("WANDB_RUN_ID"):
            raise UserError("WANDB_RUN_ID would log all the runs of the sweep to one W&B run. Unset it.")
        try:
            _check_inputs(config)
            if ranks is not None:
                _check_degrees(config.parallel, ranks)
        except UserError as error:
            raise UserError(f"With {trial.label}: {error}" if trial.label else str(error)) from error


def _check_inputs(config: Config) -> None:
    """Refuse a model or a local training file that is not there."""
    model_folder(config.model)
    for source in training_sources(config.dataset, DEFAULT_LENGTH):
        if source.builder is None and not could_be_hub_id(source.path):  # those would be downloaded whole
            locate(source)


def _check_degrees(parallel: ParallelConfig, ranks: int) -> None:
    """Refuse parallel degrees whose product is not the number of ranks."""
    others = parallel.dp_replicate * parallel.cp * parallel.tp
    needed = others * (max(1, ranks // others) if parallel.dp_shard == "auto" else parallel.dp_shard)
    if needed != ranks:
        raise UserError(f"the parallel degrees need {needed} ranks, and the sweep has {ranks}.")
