"""Time and memory of preparing many chats: ftkit's first and second start, beside TRL's SFTTrainer.

    python benchmarks/data_preparation.py CHATS.jsonl [--sizes 100000 1000000] [--peer-sizes 100000]

Each measurement is a fresh process with empty caches. The clock runs from the file to trainable examples; imports and
loading the tokenizer are outside it on both sides.
"""

import argparse
import json
import os
import random
import re
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

import psutil

TUNING_CHATS = 10_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="JSON Lines with a `messages` column")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer is used")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--peer-sizes", type=int, nargs="*", help="the sizes at which TRL runs too (default: all)")
    parser.add_argument("--scratch", help="where the files go, about 3 GB a million chats, and as much again for TRL")
    parser.add_argument("--child", choices=["ftkit", "trl"], help=argparse.SUPPRESS)
    parser.add_argument("--processes", type=int, default=1, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child == "ftkit":
        print(json.dumps(prepare_with_ftkit(arguments.data, arguments.model)))
    elif arguments.child == "trl":
        print(json.dumps(prepare_with_trl(arguments.data, arguments.model, arguments.processes)))
    else:
        compare(arguments)


def compare(arguments: argparse.Namespace) -> None:
    peer_sizes = arguments.sizes if arguments.peer_sizes is None else arguments.peer_sizes
    if not set(peer_sizes) <= set(arguments.sizes):
        sys.exit("--peer-sizes must be among --sizes.")
    processes = best_peer_processes(arguments, min(TUNING_CHATS, *peer_sizes)) if peer_sizes else 1
    print("| Chats | Tool | Seconds | Chats/s | Peak GiB | Second start, s | Time against ftkit |")
    print("|---|---|---|---|---|---|---|")
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
            file = write_chats(arguments.data, size, Path(scratch))
            ours, again = (measure("ftkit", file, arguments.model) for _ in range(2))
            print_row(size, "ftkit", ours, f"{again['seconds']:.2f}", ours)
            if size in peer_sizes:
                peer = measure("trl", file, arguments.model, processes)
                if (peer["examples"], peer["tokens"]) != (ours["examples"], ours["tokens"]):
                    sys.exit(f"The two did not make the same examples: {ours} and {peer}")
                print_row(size, f"TRL, dataset_num_proc={processes if processes > 1 else None}", peer, "", ours)


def print_row(size: int, tool: str, result: dict[str, float], second_start: str, ours: dict[str, float]) -> None:
    seconds = result["seconds"]
    figures = f"{seconds:.1f} | {size / seconds:,.0f} | {result['peak_gib']:.2f} | {second_start}"
    print(f"| {size:,} | {tool} | {figures} | {seconds / ours['seconds']:.2f}× |", flush=True)


def best_peer_processes(arguments: argparse.Namespace, size: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    seconds = {}
    for processes in sorted({1, max(cores // 2, 1), cores}):
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
            file = write_chats(arguments.data, size, Path(scratch))
            seconds[processes] = measure("trl", file, arguments.model, processes)["seconds"]
        print(f"TRL on {size:,} chats with {processes} processes: {seconds[processes]:.1f} s", file=sys.stderr)
    return min(seconds, key=seconds.__getitem__)


def write_chats(source: Path, size: int, folder: Path) -> Path:
    """The source's chats over and over, numbered and with all their numbers redrawn, so that new words keep coming."""
    rows = [json.loads(line) for line in source.read_text(encoding="utf-8").splitlines() if line.strip()]
    draw = random.Random(0)

    def varied(text: str) -> str:
        return re.sub(r"[0-9]+", lambda found: str(draw.randrange(10 ** len(found[0]))).zfill(len(found[0])), text)

    with (folder / "chats.jsonl").open("w", encoding="utf-8") as file:
        for number, row in zip(range(size), cycle(rows)):
            messages = [turn | {"content": f"No. {number}: {varied(turn['content'])}"} for turn in row["messages"]]
            file.write(json.dumps({"messages": messages}) + "\n")
    return folder / "chats.jsonl"


def measure(tool: str, file: Path, model: str, processes: int = 1) -> dict[str, float]:
    command = [sys.executable, __file__, str(file), "--model", model, "--child", tool, "--processes", str(processes)]
    caches = {"FTKIT_CACHE": str(file.parent / "ftkit"), "HF_DATASETS_CACHE": str(file.parent / "datasets")}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        child, peak = psutil.Popen(command, stdout=output, stderr=log, env=os.environ | caches), 0
        while child.poll() is None:
            peak = max(peak, memory_in_use(child))
            time.sleep(0.5)
        log.seek(0)
        output.seek(0)
        if child.returncode:
            sys.exit(f"{tool} failed:\n{log.read()[-3000:]}")
        return json.loads(output.read().splitlines()[-1]) | {"peak_gib": peak / 2**30}


def memory_in_use(root: psutil.Process) -> int:
    """Over all processes. The proportional set size counts a page that forked workers share once."""
    try:
        sizes = [process.memory_full_info() for process in (root, *root.children(recursive=True))]
    except psutil.Error:  # one of them has just ended
        return 0
    return sum(getattr(size, "pss", size.rss) for size in sizes)


def prepare_with_ftkit(file: Path, model: str) -> dict[str, float]:
    from ftkit.config.compose import compose
    from ftkit.data.prepare import prepare_data
    from ftkit.data.summary import report
    from ftkit.data.tokenizer import load_tokenizer

    config = compose([f"model.path={model}", f"dataset.path={file}", "dataset.max_seq_len=4096"]).config
    tokenizer = load_tokenizer(config)
    start = time.perf_counter()
    data = prepare_data(config, tokenizer)
    report(data)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "examples": len(data.train), "tokens": int(data.train.lengths.sum())}


def prepare_with_trl(file: Path, model: str, processes: int) -> dict[str, float]:
    import pyarrow.compute
    from datasets import load_dataset
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(model)
    # The trainer prepares data as it is built, and wants a model for that; one this small costs no time.
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    stand_in = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape))
    settings = SFTConfig(
        str(file.parent / "trl"),
        max_length=4096,
        assistant_only_loss=True,
        dataset_num_proc=processes if processes > 1 else None,
        use_cpu=True,
        report_to="none",
    )
    start = time.perf_counter()
    rows = load_dataset("json", data_files=str(file), split="train")
    examples = SFTTrainer(stand_in, settings, train_dataset=rows, processing_class=tokenizer).train_dataset
    seconds = time.perf_counter() - start
    tokens = pyarrow.compute.sum(pyarrow.compute.list_value_length(examples.data["input_ids"])).as_py()
    return {"seconds": seconds, "examples": len(examples), "tokens": tokens}


if __name__ == "__main__":
    main()
