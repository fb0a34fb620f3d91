"""`ftkit merge`: the base model with an adapter merged in, as a plain transformers checkpoint."""

import argparse
import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path

from ftkit.cli.adapter_arguments import BASE_MODEL_KEYS, AdapterParser

# The prompt that is shipped, and the data and the device of the check.
CHECK_KEYS = (
    *("dataset.chat_template", "dataset.system_prompt", "dataset.path", "dataset.name", "dataset.split"),
    *(
        "dataset.revision",
        "dataset.format",
        "dataset.columns.",
        "dataset.ignore_columns",
        "dataset.transform",
        "device",
    ),
)


def main(argv: list[str]) -> None:
    description = "Write the base model with the adapter merged in, into the new folder OUT."
    parser = AdapterParser("ftkit merge", description, (*BASE_MODEL_KEYS, *CHECK_KEYS), ("ADAPTER", "OUT"))
    add_check_flag(parser)
    arguments, settings = parser.parse_settings(argv)
    # torch comes in only now, so that help and mistakes in the arguments answer at once.
    from ftkit.export.merge import merge

    with tidy_up_on_sigterm():
        merge(settings, Path(arguments.paths[1]).expanduser().resolve(), arguments.check)


def add_check_flag(parser: argparse.ArgumentParser) -> None:
    meaning = "do not compare the result with the trained model, which takes the memory of the whole model"
    parser.add_argument("--no-check", dest="check", action="store_false", help=meaning)


@contextlib.contextmanager
def tidy_up_on_sigterm() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, so that a cancelled job removes its unfinished folder and ends its servers."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
