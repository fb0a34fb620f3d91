"""What a training step costs the host, in ftkit and in transformers + PEFT.

    python benchmarks/host_time.py [--cases uncompiled compiled two-ranks] [--rounds 8] [KEY=VALUE...]

The model is a 32-layer Llama of hidden size 32, and each rank trains on eight tokens. That is next to no arithmetic, so
the step's time is the Python and the dispatch that a GPU would wait for. Time is the CPU time of the calling thread,
which leaves out waiting for other ranks. The two sides take turns in one process. KEY=VALUE words go to ftkit.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ftkit

Step = Callable[[], object]
TOKENS, LORA_RANK, WARMUP_STEPS, STEPS_A_TURN = 8, 16, 5, 5


class Case(NamedTuple):
    title: str
    ranks: int
    overrides: tuple[str, ...]


CASES = {
    "uncompiled": Case("One rank, uncompiled", 1, ("train.compile=false",)),
    "compiled": Case("One rank, compiled", 1, ("train.compile=true",)),
    "two-ranks": Case("Two ranks, against PEFT under FSDP2", 2, ("train.compile=false",)),
}


def save_model(folder: Path, layers: int = 32) -> Path:
    """Write the deep, narrow Llama to `folder`, with random weights."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=layers, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@contextlib.contextmanager
def both_steps(model: Path, ranks: int, *overrides: str) -> Iterator[tuple[Step, Step]]:
    """Yield a function that takes one optimizer step in ftkit, and one that does so in PEFT. Both are warmed up.

    Each of the `ranks` processes must call this, and then take the same steps.
    """
    tokens = [list(range(3 + TOKENS * rank, 3 + TOKENS * (rank + 1))) for rank in range(ranks)]
    rows = [{"input_ids": ids, "labels": ids} for ids in tokens]
    keys = [f"model.path={model}", "model.dtype=float32", "device=cpu", f"lora.rank={LORA_RANK}"]
    keys += [f"train.global_batch_size={ranks}", "dataset.max_seq_len=64", "train.activation_checkpointing=false"]
    with ftkit.lora_model(*keys, *overrides) as ours:
        steps = (lambda: ours.step(rows)), _peft_step(model, tokens[ours.rank], ranks)
        for step in steps * WARMUP_STEPS:
            step()
        yield steps


def _peft_step(folder: Path, tokens: list[int], ranks: int) -> Step:
    """The leanest usual loop: no Trainer, fused AdamW, and on several ranks FSDP2 with one gather a step."""
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=LORA_RANK, lora_alpha=32, target_modules="all-linear")).train()
    if ranks > 1:
        mesh = init_device_mesh("cpu", (ranks,))
        for module in (*base.model.layers, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=False)
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, input_ids = torch.optim.AdamW(adapters, lr=2e-4, fused=True), torch.tensor([tokens])

    def step() -> None:
        model(input_ids=input_ids, labels=input_ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(adapters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def count_operations(step: Step) -> int:
    """Count the `aten` operations of one step, without those that another `aten` operation calls."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    count, unvisited = 0, [event for event in profile.events() if event.cpu_parent is None]
    while unvisited:
        if (event := unvisited.pop()).name.startswith("aten::"):
            count += 1
        else:
            unvisited += event.cpu_children
    return count


def operation_counts(model: Path, ranks: int, *overrides: str) -> tuple[int, int]:
    """The operations of a step in ftkit and in PEFT. They do not depend on the machine, so a test can hold them."""
    with both_steps(model, ranks, *overrides) as (ours, theirs):
        return count_operations(ours), count_operations(theirs)


def _median_seconds(step: Step) -> float:
    seconds = []
    for _ in range(STEPS_A_TURN):
        started = time.thread_time()
        step()
        seconds.append(time.thread_time() - started)
    return statistics.median(seconds)


def _print_row(case: Case, model: Path, rounds: int, overrides: list[str]) -> None:
    with both_steps(model, case.ranks, *case.overrides, *overrides) as steps:
        torch.set_num_threads(1)  # ftkit shares the cores out when it joins the ranks
        turns = [[_median_seconds(step) for step in steps] for _ in range(rounds)]
        our_operations, their_operations = map(count_operations, steps)
        if dist.is_initialized() and dist.get_rank() > 0:
            return
    ratios = [ours / theirs for ours, theirs in turns]
    our_ms, their_ms = (1e3 * statistics.median(side) for side in zip(*turns, strict=True))
    print(
        f"| {case.title} | {statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f}) "
        f"| {our_operations / their_operations:.2f}× | {our_ms:.0f} ms, {our_operations:,} "
        f"| {their_ms:.0f} ms, {their_operations:,} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=8, help=f"turns of {STEPS_A_TURN} steps for each side")
    parser.add_argument("--worker-for", type=Path, help=argparse.SUPPRESS)  # the model, in a case's own processes
    arguments = parser.parse_intermixed_args()
    if arguments.worker_for:
        _print_row(CASES[arguments.cases[0]], arguments.worker_for, arguments.rounds, arguments.overrides)
        return
    with tempfile.TemporaryDirectory() as scratch:
        model = save_model(Path(scratch))
        print("| Against transformers + PEFT | Time (range) | Operations | ftkit | PEFT |\n|---|---|---|---|---|")
        for name in arguments.cases:
            ranks = CASES[name].ranks
            launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"] if ranks > 1 else []
            options = [*arguments.overrides, f"--worker-for={model}", f"--rounds={arguments.rounds}", f"--cases={name}"]
            command = [sys.executable, *launcher, __file__, *options]
            done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
            if done.returncode:
                sys.exit(done.stderr)
            print(done.stdout, end="", flush=True)


if __name__ == "__main__":
    main()
