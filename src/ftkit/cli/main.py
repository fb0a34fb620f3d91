"""`ftkit COMMAND …`. A command's module is imported only when it is called, so that help is instant."""

import importlib
import importlib.metadata
import sys

from ftkit.errors import UserError, nearest
from ftkit.runtime.failure import run_and_exit

COMMANDS = {
    "run": "train in this process; under torchrun, use -m ftkit.run",
    "launch": "train on all GPUs of one node or several, with restarts",
    "prepare": "download the model and tokenise the data, with no GPU",
    "data": "show the examples and which of their tokens are trained",
    "plan": "say whether and how a run fits, without weights or GPUs",
    "eval": "score an adapter on a data set",
    "generate": "answer with an adapter",
    "merge": "write the base model with an adapter merged in",
    "export": "write it for llama.cpp, Ollama or vLLM, and check it there",
    "push": "upload an adapter or an export to the hub, with a model card",
    "report": "compare runs in one HTML page",
    "from-torchtune": "convert a torchtune config or adapter",
    "ls": "list the recipes and presets",
    "cache": "list the token cache, or clear it",
    "doctor": "check this machine's kernels, compiler and collectives",
}


def main() -> None:
    """Run the command that `sys.argv` names, and exit with its status."""
    run_and_exit(lambda: _dispatch(sys.argv[1:]))


def _dispatch(argv: list[str]) -> None:
    """Run the command that the first argument names."""
    if not argv or argv[0] in ("-h", "--help"):
        print("usage: ftkit COMMAND [--help] ...\n       ftkit --version\n")
        print("\n".join(f"  {name:<16}{meaning}" for name, meaning in COMMANDS.items()))
    elif argv[0] in ("-V", "--version"):
        print(f"ftkit {importlib.metadata.version('ftkit')}")
    elif argv[0] in ("-sc", "--shell-completion"):  # how Hydra's completion calls the program
        importlib.import_module("ftkit.cli.run").main(argv)
    elif argv[0] in COMMANDS:
        importlib.import_module(f"ftkit.cli.{argv[0].replace('-', '_')}").main(argv[1:])
    else:
        raise UserError(f"There is no command {argv[0]}. {nearest(argv[0], COMMANDS)}")


if __name__ == "__main__":
    main()
