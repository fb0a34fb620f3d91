"""`ftkit eval`: an adapter's loss and exact match on a data set."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from ftkit.cli.adapter_arguments import BASE_MODEL_KEYS, AdapterParser, at_least_one
from ftkit.errors import UserError
from ftkit.runtime import log

_OF_THE_ROWS = (
    "path",
    "name",
    "split",
    "encoding",
    "format",
    "columns.",
    "mix",
    "max_seq_len",
    "on_overflow",
    "on_error",
    "transform",
    "builder_kwargs",
)
_OF_THE_TOKENS = ("system_prompt", "chat_template", "train_on", "packing", "share_prefixes", "processor_kwargs")
_OF_THE_PASS = ("global_batch_size", "micro_batch_tokens", "compile", "self_check")
_KEYS = (
    *(f"dataset.{name}" for name in _OF_THE_ROWS + _OF_THE_TOKENS),
    *(f"train.{name}" for name in _OF_THE_PASS),
    *BASE_MODEL_KEYS,
    *("model.attention", "parallel.", "mlm.", "recipe", "seed", "device"),
)
_FORMATS = {"loss": ".4f", "perplexity": ",.3f"}


def main(argv: list[str]) -> None:
    parser = AdapterParser("ftkit eval", "Score an adapter on dataset.path.", _KEYS)
    add = parser.add_argument
    add("--generate", action="store_true", help="also generate each row's last answer, and give the exact match")
    add("--base", action="store_true", help="also give the base model's figures")
    add("--wrong", metavar="FILE", help="write the wrong answers to this new JSON Lines file; implies --generate")
    add("--max-new-tokens", type=at_least_one, metavar="N", help="default: twice the reference's tokens, and 8")
    add("--batch-size", type=at_least_one, metavar="N", help="most answers generated at a time (default: 128)")
    add("--json", action="store_true", help="print the figures as one JSON object")
    arguments, settings = parser.parse_settings(argv)
    generate = arguments.generate or arguments.wrong is not None
    if not generate and (arguments.max_new_tokens or arguments.batch_size):
        parser.error("--max-new-tokens and --batch-size apply to --generate")
    if "dataset.path" not in settings.origins and not settings.config.dataset.mix:
        raise UserError("Name the data to score, as in dataset.path=test.jsonl.")
    wrong = None if arguments.wrong is None else _new_file(arguments.wrong)
    # torch comes in only now, so that help and mistakes in the arguments answer at once.
    from ftkit.inference.evaluation import Wishes, evaluate_adapter

    wishes = Wishes(
        generate, arguments.base, wrong, arguments.max_new_tokens, arguments.batch_size or Wishes.batch_size
    )
    figures = evaluate_adapter(settings, wishes)
    if log.is_speaker():
        print(json.dumps(figures) if arguments.json else _table(figures))


def _new_file(path: str) -> Path:
    file = Path(path).expanduser()
    if log.is_speaker() and os.path.lexists(file):
        raise UserError(f"--wrong {path} already exists, and is never overwritten. Name a new file.")
    if log.is_speaker() and not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
        raise UserError(f"--wrong {path} cannot be written: {file.parent} is no folder that you may write to.")
    return file


def _table(figures: Mapping[str, float]) -> str:
    lines = [f"{'':<20}{'adapter':>12}{'base':>12}"] if "base_loss" in figures else []
    for name in (each for each in figures if each not in ("examples", "tokens") and not each.startswith("base_")):
        cells = (format(figures[each], _FORMATS.get(name, ".2%")) for each in (name, f"base_{name}") if each in figures)
        lines.append(f"{name.replace('_', ' '):<20}" + "".join(f" {cell:>11}" for cell in cells))
    return "\n".join(lines)
