"""Seconds for greedy answers to 64 prompts: ftkit's engine beside batched `transformers.generate` in several settings.

    python benchmarks/generation_speed.py CHATS.jsonl [--max-new-tokens 256] [--dtype float32] [--rounds 3]

Each chat's last answer is left out. ftkit runs an adapter of its own beside the weights, as `ftkit generate` does.
transformers gets that adapter merged into the weights, and its prompts sorted by length. Loading is not timed.
"""

import argparse
import functools
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from ftkit.evaluate.answering import Answerer, AnswerOptions
from ftkit.evaluate.settings import read_settings
from ftkit.evaluate.trained_model import open_trained_model

CPU = ["batch=64", "batch=16", "batch=64 cache=static"]
GPU = ["batch=64", "batch=64 cache=static"]  # with a static cache, transformers compiles the decoding on a GPU


def peer_answers(model: Any, tokenizer: Any, prompts: list[list[int]], limit: int, settings: str) -> list[str]:
    keys = dict(word.split("=") for word in settings.split())
    order, size, answers = sorted(range(len(prompts)), key=lambda row: len(prompts[row])), int(keys["batch"]), {}
    for first in range(0, len(order), size):
        rows = order[first : first + size]
        inputs = tokenizer.pad({"input_ids": [prompts[row] for row in rows]}, return_tensors="pt").to(model.device)
        found = model.generate(**inputs, max_new_tokens=limit, do_sample=False, cache_implementation=keys.get("cache"))
        answers |= zip(rows, tokenizer.batch_decode(found[:, inputs.input_ids.shape[1] :], True), strict=True)
    return [answers[row] for row in range(len(prompts))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--transformers", nargs="*", default=GPU if torch.cuda.is_available() else CPU)
    arguments = parser.parse_args()
    with arguments.data.open() as lines:
        chats = [json.loads(line)["messages"][:-1] for line in itertools.islice(lines, arguments.prompts)]

    with tempfile.TemporaryDirectory() as run:
        keys = [f"model.path={arguments.model}", f"model.dtype={arguments.dtype}"]
        one_step = [
            "train.max_steps=1",
            "train.global_batch_size=1",
            "lr_scheduler.warmup_steps=0",
            f"output_dir={run}",
        ]
        subprocess.run([sys.executable, "-m", "ftkit.run", *keys, *one_step], check=True, capture_output=True)
        with open_trained_model(read_settings(run, keys)) as trained:
            answerer = Answerer(trained, AnswerOptions(arguments.max_new_tokens))
            requests = answerer.prompter.requests(chats, arguments.max_new_tokens)
            trained.plan_for(requests)
            base = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=trained.network().dtype)
            merged = peft.PeftModel.from_pretrained(base, f"{run}/adapter").merge_and_unload().to(trained.world.device)
            tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
            job = (merged, tokenizer, [each.prompt for each in requests], arguments.max_new_tokens)
            contenders: dict[str, Callable[[], list[str]]] = {
                "ftkit": lambda: answerer.answer_all(requests, quiet=True)
            }
            contenders |= {
                f"transformers {each}": functools.partial(peer_answers, *job, each) for each in arguments.transformers
            }
            compare(contenders, arguments.rounds)


def compare(contenders: dict[str, Callable[[], list[str]]], rounds: int) -> None:
    """Time each in turn, backwards in every other round, and print the medians."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    answers = {}
    for number in range(rounds):
        for name in reversed(contenders) if number % 2 else contenders:
            started = time.perf_counter()
            answers[name] = contenders[name]()
            seconds[name].append(time.perf_counter() - started)
            print(f"Round {number + 1}, {name}: {seconds[name][-1]:.1f} s", file=sys.stderr, flush=True)
    medians = {name: statistics.median(own) for name, own in seconds.items()}
    best = min(median for name, median in medians.items() if name != "ftkit")
    print(
        "| Contender | Seconds | Spread | Against the peer's best | Answers equal to ftkit's |\n|---|---|---|---|---|"
    )
    for name, median in medians.items():
        spread = f"{(max(seconds[name]) - min(seconds[name])) / median:.1%}" if rounds > 1 else "unknown"
        equal = sum(ours == theirs for ours, theirs in zip(answers["ftkit"], answers[name], strict=True))
        print(f"| `{name}` | {median:.1f} | {spread} | {best / median:.2f} | {equal} of {len(answers[name])} |")


if __name__ == "__main__":
    main()
