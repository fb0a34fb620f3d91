"""What the word cache saves: tokenising data files with it and without, from empty caches.

    python benchmarks/word_cache.py FILE... [--model HuggingFaceTB/SmolLM2-135M-Instruct]

The files are taken as they are, so no word recurs more often than it does in them. Times are CPU seconds of all
processes, the best of three.
"""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

from data_scaling import MODEL, cpu_seconds

from ftkit.config.dataset import DatasetConfig
from ftkit.config.schema import Config, ModelConfig
from ftkit.data.encoding import text_encoder
from ftkit.data.prepare import prepare_data
from ftkit.data.tokenizer import load_tokenizer


def measure(config: Config) -> tuple[float, int, str]:
    """Return the seconds, the number of tokens and their fingerprint."""
    tokenizer, seconds = load_tokenizer(config), []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as os.environ["FTKIT_CACHE"]:
            seconds.append(cpu_seconds(partial(prepare_data, config, tokenizer)))
            examples = prepare_data(config, tokenizer).train
    return min(seconds), int(examples.lengths.sum()), examples.fingerprint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--model", default=MODEL.path, help="whose tokenizer is used")
    arguments = parser.parse_args()
    print("| File | Tokens | Without the cache, s | With it, s | Speed-up |\n|---|---|---|---|---|")
    for file in arguments.files:
        config = Config(model=ModelConfig(arguments.model), dataset=DatasetConfig(path=str(file)))
        cached, *examples = measure(config)
        with mock.patch.object(text_encoder, "word_cache_for", return_value=None):
            plain, *expected = measure(config)
        if examples != expected:
            raise SystemExit(f"The word cache changed the examples of {file}.")
        print(f"| {file.name} | {examples[0]:,} | {plain:.2f} | {cached:.2f} | {plain / cached:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
