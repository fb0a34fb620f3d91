"""`ftkit launch`: train on this node's GPUs, alone or with other nodes, with restarts and a meaningful exit status."""

import argparse
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from ftkit.cli.arguments import Parser
from ftkit.config.presets import BUNDLED
from ftkit.errors import UserError
from ftkit.runtime import log
from ftkit.runtime.failure import Ending, exit_with

_DESCRIPTION = (
    "Start this node's ranks of `ftkit run resume=auto ...`, and restart them after a failure. All other arguments are "
    "the run's, and must include output_dir. Each option is also read from the variable that is shown as its value. "
    "The exit status is 0 for a finished run, 2 for a mistake, 128 + N after signal N, and 1 for any other failure."
)
_FILES_BESIDE_LAUNCH = ("Dockerfile", ".dockerignore", "constraints.txt")


def main(argv: list[str]) -> None:
    """Start the ranks of a run on this node, or copy the launch files."""
    options, run_arguments = _parser().parse_known_args(argv)
    if (folder := vars(options).pop("copy_files")) is not None:
        if run_arguments:
            raise UserError(f"--copy-files only copies, so it takes no {run_arguments[0]}.")
        _copy_files(Path(folder).expanduser())
        return
    if options.nnodes > 1 and not options.head_node:
        raise UserError("Several nodes need --head-node or HEAD_NODE: the host name of one that all can reach.")
    from ftkit.runtime.device import accelerator_count
    from ftkit.runtime.launcher import LaunchOptions, launch

    options.nproc_per_node = options.nproc_per_node or accelerator_count() or 1
    status = launch(LaunchOptions(**vars(options)), ["-m", "ftkit.run", "resume=auto", *run_arguments])
    exit_with(Ending("", status))  # the ranks have said why


def _parser() -> Parser:
    usage = "ftkit launch [OPTION...] output_dir=FOLDER [KEY=VALUE...]\n       ftkit launch --copy-files FOLDER"
    parser = Parser("ftkit launch", usage, _DESCRIPTION, allow_abbrev=False)

    def add(variable: str, kind: Callable[[str], object], default: object, meaning: str, *spellings: str) -> None:
        flag = "--" + variable.lower().replace("_", "-")
        meaning += "" if default is None else f" (default: {default})"
        default = os.environ.get(variable) or default  # argparse converts and checks a string, as it does an argument
        parser.add_argument(flag, *spellings, metavar=variable, type=kind, default=default, help=meaning)

    add("NPROC_PER_NODE", _integer(1), None, "ranks on this node (default: one for each GPU, or 1)", "--nproc_per_node")
    add("MAX_RESTARTS", _integer(0), 3, "restarts after a crash, a stall or a lost node")
    add("STOP_SECONDS", _integer(0), 120, "how long the ranks may take to save after a signal")
    add("NNODES", _integer(1), 1, "how many nodes run this command")
    add("HEAD_NODE", str, None, "the host name of the node that hosts the rendezvous")
    add("HEAD_PORT", _integer(1, 65535), 29400, "a free port there")
    add("JOB_ID", str, "ftkit", "tells jobs with the same head node and port apart")
    add("NODE_ADDRESS", str, None, "this node's address, where the others cannot reach it by its host name")
    add("JOIN_SECONDS", _integer(1), 600, "how long to wait for a node that is late, or is being replaced")
    copying = "write the SLURM script, the Kubernetes job and the Dockerfile into FOLDER, and stop"
    parser.add_argument("--copy-files", metavar="FOLDER", help=copying)
    return parser


def _integer(least: int, most: int = 1_000_000) -> Callable[[str], int]:
    """Return an argparse type for a whole number in a range."""

    def convert(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text} is not a whole number from {least} to {most:,}")
        return int(text)

    return convert


def _copy_files(folder: Path) -> None:
    """Copy the bundled launch files into `folder`, laid out as in a checkout. An edited copy is never replaced."""
    sources = [*sorted((BUNDLED / "launch").iterdir()), *(BUNDLED / name for name in _FILES_BESIDE_LAUNCH)]
    targets = {source: folder / source.relative_to(BUNDLED) for source in sources}
    try:
        for source, target in targets.items():
            if target.exists() and target.read_bytes() != source.read_bytes():
                raise UserError(f"{target} exists, and differs from ftkit's. Move it, or name another folder.")
        for source, target in targets.items():
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, target)
            print(log.printable(str(target)))
    except OSError as error:
        raise UserError(f"Cannot copy the launch files to {folder}: {error}") from error
