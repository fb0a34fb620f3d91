"""`ftkit data`: what a run would train on, without loading weights."""

import dataclasses
import json
import re
import sys
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from ftkit.cli.arguments import ConfigParser
from ftkit.config.recipes import recipe_named
from ftkit.data.example import IGNORED, MASK_LATER, Example
from ftkit.data.kinds import READINGS, read_data
from ftkit.data.labelled import LabelledTexts
from ftkit.data.prepare import Data
from ftkit.data.summary import report
from ftkit.data.tokenizer import load_tokenizer
from ftkit.runtime.log import printable

_BARS, _BAR_WIDTH = 10, 40
_SHOWN_CHARACTERS = 1200  # of one run of trained or untrained tokens
_TRAINED, _CONTEXT = "bold green", "dim"


def main(argv: list[str]) -> None:
    """Prepare a run's data, and show it."""
    parser = ConfigParser("ftkit data", "Show the examples, their lengths and which of their tokens are trained.")
    parser.add_argument("--json", action="store_true", help="print every training example's input_ids and labels")
    parser.add_argument("--examples", type=int, default=3, metavar="N", help="how many to show (default: 3)")
    parser.add_argument("--pairs", action="store_true", help="show both sides of preference pairs")
    arguments, composed = parser.parse_config(argv)
    if arguments.examples < 0:
        parser.error("--examples cannot be negative")
    if composed.config.lora.init_from:  # only then is PEFT needed, which takes a while to import
        from ftkit.checkpoint.start_adapter import fitted_to_adapter

        composed = fitted_to_adapter(composed)
    tokenizer = load_tokenizer(composed.config)
    recipe = recipe_named(composed.config.recipe)
    recipe = dataclasses.replace(recipe, data="preference") if arguments.pairs else recipe
    data, reading = read_data(recipe, composed.config, tokenizer), READINGS[recipe.data]
    report(data)
    if arguments.json:
        _print_json(data)
        return
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    _print_histogram(console, data.train.lengths)
    if isinstance(data.train, LabelledTexts):
        _print_labelled(console, data.train, tokenizer, arguments.examples)
        return
    _print_examples(console, data, tokenizer, arguments.examples)
    if reading.masked and (data.train[0].labels == MASK_LATER).any():
        console.print("\nEach epoch masks and trains another mlm.mask_probability of the marked tokens.")
    if not reading.pairs and any(store.manifest.has_pairs for _, store in data.summary.sets):
        console.print("\n--pairs shows the rejected answers too.")


def _print_json(data: Data) -> None:
    """Print each training example as a line of JSON."""
    for index in range(len(data.train)):
        example = data.train[index]
        line = {"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()}
        if isinstance(data.train, LabelledTexts):
            line = {"input_ids": line["input_ids"], "label": data.train.shown(index)}
            line |= {} if example.token_types is None else {"token_type_ids": example.token_types.tolist()}
        if data.train_rejected is not None:
            rejected = data.train_rejected[index]
            line |= {"rejected_input_ids": rejected.input_ids.tolist(), "rejected_labels": rejected.labels.tolist()}
        sys.stdout.write(json.dumps(line) + "\n")


def _print_histogram(console: Console, lengths: np.ndarray) -> None:
    """Print a histogram of the examples' lengths in tokens."""
    shortest = int(lengths.min())
    width = (int(lengths.max()) - shortest) // _BARS + 1
    counts = np.bincount((lengths - shortest) // width)
    block = "█" if console.encoding.startswith("utf") else "#"
    console.print("\nTokens per example")
    for number, count in enumerate(counts):
        low = shortest + number * width
        bar = block * int(np.ceil(count / counts.max() * _BAR_WIDTH))
        console.print(f"{f'{low:,}-{low + width - 1:,}' if width > 1 else low:>15}  {bar:<{_BAR_WIDTH}}  {count:,}")


def _print_examples(console: Console, data: Data, tokenizer: Any, count: int) -> None:
    """Print `count` examples, with their trained tokens marked."""
    coloured = console.color_system is not None and not console.no_color
    if count:
        console.print(f"\nTrained tokens are {'green' if coloured else 'between [[ and ]]'}.")
    sides = {"": data.train}
    if data.train_rejected is not None:
        sides = {", chosen": data.train, ", rejected": data.train_rejected}
    supervised = {side: examples.column("supervised") for side, examples in sides.items()}
    # Spread over the set, so that each part of a mix or a sorted file has a chance to show.
    for index in np.linspace(0, len(data.train) - 1, min(count, len(data.train))).round().astype(int).tolist():
        for side, examples in sides.items():
            example, trained = examples[index], supervised[side][index]
            title = f"{examples.origin(index)}{side}: {len(example.input_ids):,} tokens, {trained:,} trained"
            console.print(Text(f"\n{_as_text(title, console)}", "bold"))
            for image in example.images:
                name = image.source if isinstance(image.source, str) else f"{len(image.source):,} bytes in the row"
                console.print(Text(_as_text(f"Image: {name}, {image.stop - image.start:,} tokens", console)))
            console.print(_marked(example, tokenizer, console, coloured))


def _print_labelled(console: Console, examples: LabelledTexts, tokenizer: Any, count: int) -> None:
    """Show some of a classifier's texts as they are tokenised, each with its label."""
    for index in np.linspace(0, len(examples) - 1, min(count, len(examples))).round().astype(int).tolist():
        title = f"{examples.origin(index)}: {examples.lengths[index]:,} tokens, labelled {examples.shown(index)!r}"
        console.print(Text(f"\n{_as_text(title, console)}", "bold"))
        console.print(_marked(examples[index], tokenizer, console, coloured=False).plain)


def _marked(example: Example, tokenizer: Any, console: Console, coloured: bool) -> Text:
    """Decode an example, with its trained tokens in colour or between brackets, and long stretches shortened."""
    text = Text()
    tokens = zip(example.input_ids.tolist(), example.labels.tolist(), strict=True)
    for trained, run in groupby(tokens, key=lambda token: token[1] != IGNORED):
        ids = [token for token, _ in run]
        if tokenizer is None:
            piece = f" {' '.join(map(str, ids))} "
        else:
            piece = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        if example.images:
            name = tokenizer.decode([example.images[0].processor.placeholder])
            piece = re.sub(f"(?:{re.escape(name)}){{2,}}", partial(_counted_run, name), piece)
        if (hidden := len(piece) - _SHOWN_CHARACTERS) > 100:
            half = _SHOWN_CHARACTERS // 2
            piece = f"{piece[:half]} ... ({hidden:,} characters not shown) ... {piece[-half:]}"
        piece = _as_text(piece, console)
        text.append(f"[[{piece}]]" if trained and not coloured else piece, _TRAINED if trained else _CONTEXT)
    return text


def _counted_run(token: str, run: re.Match[str]) -> str:
    return f"{token}×{len(run[0]) // len(token)}"


def _as_text(text: str, console: Console) -> str:
    return printable(text).encode(console.encoding, "backslashreplace").decode(console.encoding)
