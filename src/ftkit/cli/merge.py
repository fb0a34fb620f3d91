"""`ftkit merge`: the base model with an adapter merged in, as a plain transformers checkpoint."""

import signal
from pathlib import Path

from ftkit.cli.adapter_arguments import BASE_MODEL_KEYS, AdapterParser


def main(argv: list[str]) -> None:
    description = "Write the base model with the adapter merged in, into the new folder OUT."
    parser = AdapterParser("ftkit merge", description, (*BASE_MODEL_KEYS, "dataset.chat_template"), ("ADAPTER", "OUT"))
    arguments, settings = parser.parse_settings(argv)
    # torch comes in only now, so that help and mistakes in the arguments answer at once.
    from ftkit.inference.merging import merge

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a cancelled job tidies up
    try:
        merge(settings, Path(arguments.paths[1]).expanduser().resolve())
    finally:
        signal.signal(signal.SIGTERM, before)
