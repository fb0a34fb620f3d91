"""A whole sweep: checking its runs, training them one after another or handing them to plugins, and the table."""

import dataclasses
from datetime import timedelta

from ftkit.config.compose import Request, to_yaml
from ftkit.config.recipes import recipe_file
from ftkit.config.sweep import Sweep, Trial, read_sweep
from ftkit.runtime import log


def sweep_configs(request: Request) -> str:
    """Return the config of each run, as YAML documents."""
    composed = [trial.compose() for trial in read_sweep(dataclasses.replace(request, trusts_files=False)).grid()]
    return "---\n".join(to_yaml(each.config, each.unchecked) for each in composed)


def run_sweep(request: Request) -> None:
    """Train every run of a sweep. A mistake that any of them shows in its config is raised before the first trains."""
    for note in read_sweep(dataclasses.replace(request, trusts_files=False)).extremes()[0].compose().notes:
        log.info(note)  # before a recipe that only a file names is run
    sweep = read_sweep(request)
    searches = sweep.choice("hydra/sweeper") != "basic"
    for trial in (trials := sweep.extremes() if searches else sweep.grid()):
        recipe_file(trial.compose().config.recipe)
    _train(sweep, trials, searches)


def _train(sweep: Sweep, trials: list[Trial], searches: bool) -> None:
    """Check the runs, train them and print the table. In a search, `trials` are only examples to check."""
    # torch comes in only now, so that mistakes in the config answer at once.
    from ftkit.cli.sweep import plugins
    from ftkit.cli.sweep.checks import check_trials
    from ftkit.cli.sweep.ranks import Ranks
    from ftkit.cli.sweep.results import show_results
    from ftkit.cli.sweep.trial import run_trial

    sends_jobs = sweep.choice("hydra/launcher") != "basic"
    ranks = Ranks(timedelta(minutes=sweep.first.config.parallel.timeout_minutes))
    check_trials(trials, plugins.ranks_of_a_job(sweep) if sends_jobs else ranks.size)
    if searches:
        plugins.check_search(sweep)
    if searches or sends_jobs:
        outcomes = plugins.run(sweep, None if searches else trials, ranks)
    else:
        outcomes = []
        for number, trial in enumerate(trials, 1):
            log.info(f"Run {number} of {len(trials)}: {trial.label}")
            outcomes.append((trial, run_trial(trial, ranks)))
    if ranks.rank == 0:
        show_results(outcomes)
