"""`ftkit eval`: an adapter's loss and metrics on a data set."""

import json
import os
from collections.abc import Mapping
from typing import Any

from ftkit.cli.adapter_arguments import BASE_MODEL_KEYS, AdapterParser, at_least_one
from ftkit.config.head import read_head, read_model_head
from ftkit.errors import UserError
from ftkit.evaluate.lines_file import new_file
from ftkit.runtime import log
from ftkit.scorers.builtin import BUILT_IN

_OF_THE_ROWS = (
    "path",
    "name",
    "revision",
    "split",
    "encoding",
    "format",
    "columns.",
    "mix",
    "val_path",
    "val_split",
    "val_fraction",
    "max_seq_len",
    "ignore_columns",
    "on_error",
    "transform",
    "builder_kwargs",
)
_OF_THE_TOKENS = (
    "system_prompt",
    "chat_template",
    "train_on",
    "split_turns",
    "packing",
    "share_prefixes",
    "processor_kwargs",
)
_OF_THE_PASS = ("global_batch_size", "micro_batch_tokens", "compile", "self_check")
_KEYS = (
    *(f"dataset.{name}" for name in _OF_THE_ROWS + _OF_THE_TOKENS),
    *(f"train.{name}" for name in _OF_THE_PASS),
    *BASE_MODEL_KEYS,
    *("model.attention", "parallel.", "mlm.", "classifier.", "recipe", "seed", "device"),
)
_COUNTS = ("examples", "rows", "rows_left_out", "turns", "tokens", "cut_off", "most_confused")
_PARTS = ("_low", "_high", "_difference", "_turns")
_SHARES = (*BUILT_IN, "preference_accuracy", "reward_accuracy", "accuracy", "macro_f1", "micro_f1")


def main(argv: list[str]) -> None:
    """Check the arguments, score the model, and print its figures."""
    parser = AdapterParser("ftkit eval", "Score an adapter, or a merged model, on dataset.path.", _KEYS)
    parser.takes_whole_model, add = True, parser.add_argument
    add("--generate", action="store_true", help="also generate each trained answer, and give the exact match")
    add(
        "--metric",
        action="append",
        default=[],
        metavar="SCORER",
        help=f"{', '.join(BUILT_IN)} or FILE.py:function; may repeat",
    )
    add("--base", action="store_true", help="also give the base model's figures, and the differences")
    add("--predictions", metavar="FILE", help="write each answer and its scores to this new JSON Lines file")
    add("--wrong", metavar="FILE", help="write the wrong answers to this new JSON Lines file")
    add("--server", metavar="URL", help="score the answers of this OpenAI-compatible server instead")
    add("--server-model", metavar="NAME", help="which of its models, if it has several")
    add(
        "--max-new-tokens",
        type=at_least_one,
        metavar="N",
        help="default: twice the reference's and 8; with --metric, at least 512",
    )
    add("--batch-size", type=at_least_one, metavar="N", help="most answers generated at a time on a rank")
    add("--json", action="store_true", help="print the figures as one JSON object")
    arguments, settings = parser.parse_settings(argv)
    files = (arguments.wrong, arguments.predictions)
    generate = (
        arguments.generate or bool(arguments.metric) or any(each is not None for each in (*files, arguments.server))
    )
    if not generate and (arguments.max_new_tokens or arguments.batch_size):
        parser.error("--max-new-tokens and --batch-size apply to --generate")
    if arguments.server_model and not arguments.server:
        parser.error("--server-model needs --server")
    if arguments.server is not None and (arguments.base or os.environ.get("WORLD_SIZE", "1") != "1"):
        parser.error("--server scores one served model from one process. Leave out --base and torchrun")
    if "dataset.path" not in settings.origins and not settings.config.dataset.mix:
        raise UserError("Name the data to score, as in dataset.path=test.jsonl.")
    wrong, predictions = new_file(arguments.wrong, "--wrong"), new_file(arguments.predictions, "--predictions")
    if wrong and predictions and wrong.resolve() == predictions.resolve():
        parser.error("--wrong and --predictions need a file each")
    head = read_model_head(settings.folder) if settings.is_whole_model else read_head(settings.folder)
    of_answers = ("generate", "metric", "base", "server", "max_new_tokens", "batch_size")
    for name in (each for each in of_answers if head is not None and getattr(arguments, each)):
        parser.error(f"--{name.replace('_', '-')} does not apply to a classifier or a reward model")
    # torch comes in only now, so that help and mistakes in the arguments answer at once.
    from ftkit.evaluate.classification import evaluate_head
    from ftkit.evaluate.evaluation import EvalOptions, evaluate_adapter, evaluate_server
    from ftkit.evaluate.server import Server

    limits = (arguments.max_new_tokens, arguments.batch_size)
    options = EvalOptions(generate, arguments.base, arguments.metric, wrong, predictions, *limits)
    if head is not None:
        figures = evaluate_head(settings, head, wrong, predictions)
    elif arguments.server is None:
        figures = evaluate_adapter(settings, options)
    else:
        figures = evaluate_server(settings, options, Server(arguments.server, arguments.server_model))
    if log.is_rank_zero():
        print(json.dumps(figures) if arguments.json else _table(figures))


def _table(figures: Mapping[str, Any]) -> str:
    """Lay the figures out with their 95% intervals, in columns for the adapter, its base and their difference."""

    def is_part_of_another(name: str) -> bool:
        stems = [name.removeprefix("base_"), *map(name.removesuffix, _PARTS)]
        return any(stem != name and stem in figures for stem in stems)

    def cell(key: str, name: str) -> str:
        sign = "+" if key.endswith("_difference") else ""
        shape = sign + (".2%" if name in _SHARES else ",.3f" if name == "perplexity" else ".4f")
        ends = [format(figures[key + end], shape) for end in ("_low", "_high") if key + end in figures]
        return (
            "" if key not in figures else format(figures[key], shape) + (f" ({ends[0]} to {ends[1]})" if ends else "")
        )

    names = [name for name in figures if name not in _COUNTS and not is_part_of_another(name)]
    has_base = any(f"base_{name}" in figures for name in names)
    rows = [["", "adapter", "base", "difference"]] if has_base else []
    for name in names:
        keys = (name, f"base_{name}", f"{name}_difference") if has_base else (name,)
        rows.append([name.replace("_", " "), *(cell(key, name) for key in keys)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    left_out = f", and leave {figures['rows_left_out']:,} out" if figures["rows_left_out"] else ""
    lines.append(f"These figures are of {figures['rows']:,} rows{left_out}. In brackets: 95% intervals.")
    for name in (each for each in names if f"{each}_turns" in figures):
        lines.append(f"{name} applies to {figures[f'{name}_turns']:,} of {figures['turns']:,} answers.")
    if confused := figures.get("most_confused"):
        lines += ["", "Most confused:"]
        lines += [f"{each['count']:>6,}  {each['expected']!r} taken for {each['answer']!r}" for each in confused]
    return "\n".join(lines)
