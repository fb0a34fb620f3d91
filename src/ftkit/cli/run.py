"""`ftkit run`: compose the config, and train."""

import copy

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ftkit.cli.arguments import ConfigParser, compose_arguments, request_of
from ftkit.cli.sweep.command import run_sweep, sweep_configs
from ftkit.config.compose import Composed, to_yaml
from ftkit.config.layers import COMMAND_LINE
from ftkit.config.reference import help_text
from ftkit.config.sweep import asks_for_multirun
from ftkit.errors import UserError
from ftkit.runtime import log

_ONLY_FOR_SWEEPS = ("hydra/launcher", "hydra/sweeper", "hydra.launcher", "hydra.sweep")


def main(argv: list[str]) -> None:
    """Start the run or the sweep that the keys describe, or print its config."""
    parser = ConfigParser("ftkit run", "Fine-tune a model with LoRA.", epilog=help_text())
    parser.add_argument("--multirun", "-m", action="store_true", help="one run for each combination of KEY=A,B,...")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"], help="print the composed config, and stop")
    parser.add_argument("--resolve", action="store_true", help="likewise, and resolve Hydra's own section too")
    parser.add_argument("--shell-completion", "-sc", metavar="install=SHELL", help="print what sets up completion")
    arguments = parser.parse_intermixed_args(argv)
    shown = arguments.cfg or ("job" if arguments.resolve else None)
    if arguments.shell_completion is not None:
        from ftkit.cli.completion import complete

        complete(arguments.shell_completion)
    elif shown in ("hydra", "all"):
        arguments.overrides = ["hydra.job.chdir=false", *arguments.overrides]  # any key brings the section in
        composed = compose_arguments(arguments, uses_recipe=False)
        _print(_hydra_yaml(composed, arguments.resolve) + (_job_yaml(composed) if shown == "all" else ""))
    elif arguments.multirun or asks_for_multirun(request_of(arguments)):
        if shown:
            _print(sweep_configs(request_of(arguments)))
        else:
            run_sweep(request_of(arguments))
    elif shown:
        _print(_job_yaml(compose_arguments(arguments, uses_recipe=False)))
    else:
        for word in (word for word in arguments.overrides if word.lstrip("+").startswith(_ONLY_FOR_SWEEPS)):
            raise UserError(f"{word} (from the {COMMAND_LINE}) applies only to a sweep. Add --multirun.")
        run_recipe(compose_arguments(arguments))


def _job_yaml(composed: Composed) -> str:
    return to_yaml(composed.config, composed.unchecked)


def _hydra_yaml(composed: Composed, resolve: bool) -> str:
    """Return Hydra's own section, without the templates of its help, which ftkit does not use."""
    section = copy.deepcopy(composed.tree)["hydra"]  # type: ignore[index]
    try:
        section.help.template = section.hydra_help.template = section.help.header = ""
        section.job.num = 0
        values = OmegaConf.to_container(section, resolve=resolve, enum_to_str=True)
    except OmegaConfBaseException as error:
        raise UserError(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}.") from error
    assert isinstance(values, dict)
    return OmegaConf.to_yaml({"hydra": {name: value for name, value in values.items() if "help" not in str(name)}})


def _print(text: str) -> None:
    if log.is_rank_zero():
        print(text, end="")


def run_recipe(composed: Composed) -> None:
    """Train one run. torch comes in only now, so that help and mistakes in the config answer at once."""
    from ftkit.train import assembly

    assembly.run_recipe(composed)
