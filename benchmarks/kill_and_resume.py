"""Kills runs with SIGKILL at seeded random moments, resumes each, and compares it with the unbroken run.

    python benchmarks/kill_and_resume.py [--runs 50] [--seed 0]

The model is a tiny random Llama. Each step is saved and only one checkpoint is kept, which leaves the least to fall
back on. Every second kill is aimed at a save, and every fifth run has two ranks, of which one is killed.
"""

import argparse
import json
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

STEPS, TIMEOUT = 6, 240
SETTINGS = (
    f"train.max_steps={STEPS} train.global_batch_size=4 train.self_check=off device=cpu lora.rank=4 lora.dropout=0.1 "
    "optimizer.lr=1e-2 dataset.val_fraction=0.2 eval.every_steps=2 checkpoint.every_steps=1 checkpoint.keep_last=1 "
    "checkpoint.keep_best=true resume=auto"
)

# Ranks are forked from a process that has done the imports, which take longer than a run.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["ftkit.train.loop", "ftkit.train.selfcheck.checked_plan", "transformers.models.llama.modeling_llama"]
)


def write_inputs(folder: Path) -> None:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM, logging

    logging.disable_progress_bar()
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=97, **sizes)).save_pretrained(folder / "model")
    rows = [torch.randint(3, 97, (8 + number,)).tolist() for number in range(14)]
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": ids, "labels": ids}) + "\n" for ids in rows))


def rank_main(output: Path, rank: int, size: int, port: int) -> None:
    import torch

    from ftkit.cli.run import main
    from ftkit.runtime.failure import run_and_exit

    inputs = output.parent
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["FTKIT_CACHE"] = str(inputs / "cache")
    os.dup2(os.open(output.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    torch.set_num_threads(1)
    paths = [f"model.path={inputs / 'model'}", f"dataset.path={inputs / 'rows.jsonl'}", f"output_dir={output}"]
    run_and_exit(lambda: main([*SETTINGS.split(), *paths]))


def start(output: Path, size: int) -> list[Any]:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    ranks = [CONTEXT.Process(target=rank_main, args=(output, rank, size, port), daemon=True) for rank in range(size)]
    for rank in ranks:
        rank.start()
    return ranks


def wait_for(condition: Callable[[], bool], ranks: list[Any]) -> float:
    """Seconds until the condition held, or until all ranks had ended."""
    started = time.monotonic()
    while not condition() and any(rank.is_alive() for rank in ranks):
        if time.monotonic() - started > TIMEOUT:
            sys.exit("A run hangs.")
        time.sleep(0.002)
    return time.monotonic() - started


def saving(output: Path) -> bool:
    return any(output.glob("checkpoints/.step_*")) or any(output.glob(".*.partial")) or any(output.glob(".*.old"))


def outcome(output: Path) -> tuple[Any, ...]:
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    numbers = [[line.get(name) for name in ("step", "loss", "grad_norm", "lr", "eval_loss")] for line in lines]
    return numbers, *((output / name / "adapter_model.safetensors").read_bytes() for name in ("adapter", "best"))


def run_unbroken(output: Path, size: int) -> tuple[float, float]:
    """How long the run took, and its first save."""
    started, ranks = time.monotonic(), start(output, size)
    wait_for((output / "checkpoints").exists, ranks)
    save = wait_for(lambda: any(output.glob("checkpoints/step_*")), ranks)
    wait_for((output / "adapter").exists, ranks)
    seconds = time.monotonic() - started
    wait_for(bool, ranks)
    if any(rank.exitcode for rank in ranks):
        sys.exit(output.with_suffix(".log").read_text())
    return seconds, save


def run_killed(output: Path, size: int, step: int | None, delay: float, victim: int) -> bool:
    """Kill a rank `delay` after the start, or after the save of `step` began. False if the run was over by then."""
    ranks = start(output, size)
    if step is not None:
        wait_for(lambda: any(output.glob(f"checkpoints/*step_{step:06d}*")), ranks)
    time.sleep(delay)
    # Before the ranks have met, only torchrun could tell the others of a death.
    for rank in [ranks[victim]] if output.exists() else ranks:
        rank.kill()
    wait_for(bool, ranks)
    return ranks[victim].exitcode == -9 and not (output / "adapter").exists()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    identical = in_a_save = 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (maker := CONTEXT.Process(target=write_inputs, args=(folder,))).start()
        maker.join()
        timings = {size: run_unbroken(folder / f"unbroken{size}", size) for size in (1, 2)}
        for number in range(arguments.runs):
            chance, size = random.Random(f"{arguments.seed} {number}"), 1 if number % 5 else 2
            seconds, save = timings[size]
            for attempt in range(100):  # a kill that comes after the end is drawn again
                output, step = folder / f"run{number}-{attempt}", None if number % 2 else chance.randint(1, STEPS)
                if run_killed(output, size, step, chance.uniform(0, save if step else seconds), chance.randrange(size)):
                    break
            else:
                sys.exit("No kill came in time.")
            hit = saving(output)
            left = sorted(each.name for each in output.glob("checkpoints/*"))
            wait_for(bool, ranks := start(output, size))
            same = not any(rank.exitcode for rank in ranks) and outcome(output) == outcome(folder / f"unbroken{size}")
            same &= "is damaged" not in output.with_suffix(".log").read_text()  # a kill must leave none to skip
            identical, in_a_save = identical + same, in_a_save + hit
            print(f"{number + 1:>3}  ranks {size}  {'identical' if same else 'DIFFERENT'}  left: {left}", flush=True)
            if not same:
                print(output.with_suffix(".log").read_text())
    print(f"{identical} of {arguments.runs} killed runs resumed to the unbroken run; {in_a_save} died during a save")
    sys.exit(identical != arguments.runs)


if __name__ == "__main__":
    main()
