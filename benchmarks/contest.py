"""Runs contenders in turn, each in a fresh process that writes one line of metrics a step, and tabulates them."""

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

PEERS = Path(__file__).parent / "peers"


@dataclass(frozen=True)
class Work:
    """What is the same for every contender."""

    model: str
    rows: Path  # in the order of training
    dtype: str
    batch_size: int
    steps: int
    rank: int = 16
    recipe: str = "lora_distributed"
    unit: str = "tokens"  # or what an example is called, to count those


@dataclass(frozen=True)
class Contender:
    tool: str  # ftkit, or a file in peers/
    settings: str = ""  # KEY=VALUE words
    ranks: int = 1  # for ftkit

    def __str__(self) -> str:
        return f"{self.tool} {self.settings}".strip()

    def command(self, work: Work, folder: Path) -> list[str]:
        if self.tool != "ftkit":
            shared = {**vars(work), "rows": str(work.rows), "folder": str(folder)}
            own = dict(word.split("=") for word in self.settings.split())
            return [sys.executable, str(PEERS / f"{self.tool}_peer.py"), json.dumps(shared | own)]
        keys = {
            "recipe": work.recipe,
            "model.path": work.model,
            "model.dtype": work.dtype,
            "dataset.path": work.rows,
            "dataset.shuffle": "false",
            "lora.rank": work.rank,
            "lora.alpha": 2 * work.rank,
            "train.global_batch_size": work.batch_size,
            "train.max_steps": work.steps,
            "lr_scheduler.name": "constant",
            "lr_scheduler.warmup_steps": 0,
            "output_dir": folder,
        }
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={self.ranks}"]
        return [
            sys.executable,
            *(launcher if self.ranks > 1 else []),
            "-m",
            "ftkit.run",
            *(f"{key}={value}" for key, value in keys.items()),
            *self.settings.split(),
        ]


def write_tokenised(model: str, data: str, file: Path) -> None:
    """So that every contender gets the same tokens and labels."""
    with open(file, "w") as rows:
        keys = (f"model.path={model}", f"dataset.path={data}")
        subprocess.run([sys.executable, "-m", "ftkit.cli.main", "data", *keys, "--json"], stdout=rows, check=True)


@dataclass(frozen=True)
class Measurement:
    rate: float  # units a second over the second half of the steps, so that a peer has time to compile
    first_step_after: float  # seconds from the start of the process
    peak_gib: float
    first_loss: float
    late_graphs: int | None  # compiled after the warm-up


def measure(contender: Contender, work: Work) -> Measurement | None:
    """None where a peer's setting cannot run on this machine."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        metrics, started, first_step = Path(scratch) / "metrics.jsonl", time.monotonic(), None
        process = subprocess.Popen(contender.command(work, Path(scratch)), stdout=output, stderr=output)
        while process.poll() is None:
            if first_step is None and metrics.exists() and metrics.stat().st_size:
                first_step = time.monotonic() - started
            time.sleep(0.1)
        output.seek(0)
        printed = output.read()
        if process.returncode:
            print(f"{contender} failed: {printed[-600:]}", file=sys.stderr)
            return None
        lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    first, steady = lines[0], lines[len(lines) // 2 :]
    done = sum(line["tokens"] for line in steady) if work.unit == "tokens" else len(steady) * work.batch_size
    rate = done / sum(line["step_seconds"] for line in steady)
    print(
        f"{contender}: {rate:,.4g} {work.unit}/s, {steady[-1]['peak_memory_gib']:.2f} GiB", file=sys.stderr, flush=True
    )
    late = lines[-1]["compiled_graphs"] - first["compiled_graphs"] if "compiled_graphs" in first else None
    if "Step 1 compiled again" in printed:  # the first line's count already includes it
        late += 1
    waited = first_step or time.monotonic() - started
    return Measurement(rate, waited, steady[-1]["peak_memory_gib"], first["loss"], late)


def compare(ours: list[Contender], peers: list[Contender], work: Work, rounds: int) -> None:
    """Every setting runs in the first round. Only each peer's fastest goes on to the others."""
    results = {each: [first] for each in [*peers, *ours] if (first := measure(each, work))}
    ranked = sorted((each for each in peers if each in results), key=lambda each: -results[each][0].rate)
    if not ranked or any(each not in results for each in ours):
        sys.exit("Nothing to compare.")
    best = {each.tool: each for each in reversed(ranked)}
    for _ in range(rounds - 1):
        for each in [*best.values(), *ours]:
            results[each] += filter(None, [measure(each, work)])

    def median(contender: Contender, field: str) -> float:
        return statistics.median(getattr(each, field) for each in results[contender])

    baseline = best.get(peers[0].tool, ranked[0])
    print(
        f"| Contender | Runs | {work.unit}/s (range) | Ratio | Peak GiB | First step after | First loss | Late graphs |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for each, runs in results.items():
        rates, rate = [run.rate for run in runs], median(each, "rate")
        print(
            f"| `{each}` | {len(runs)} | {rate:,.4g} ({min(rates):,.4g} to {max(rates):,.4g}) "
            f"| {rate / median(baseline, 'rate'):.2f} | {median(each, 'peak_gib'):.2f} "
            f"| {median(each, 'first_step_after'):.0f} s | {median(each, 'first_loss'):.3f} "
            f"| {'' if runs[0].late_graphs is None else median(each, 'late_graphs')} |"
        )


Settings = dict[str, list[str]]  # by tool, ftkit first


def parse(parser: argparse.ArgumentParser, cpu: Settings, gpu: Settings) -> tuple[argparse.Namespace, list, list]:
    """The arguments that every contest takes, then ftkit's contenders and the peers that are installed."""
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=6, help="the first half is not counted")
    parser.add_argument("--rounds", type=int, default=3)
    usual = gpu if torch.cuda.is_available() else cpu
    for tool, settings in usual.items():
        option = f"--{tool.partition('_')[0]}"
        parser.add_argument(
            option, dest=tool, nargs="*", default=settings, metavar="'KEY=VALUE …'", help="its settings"
        )
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2")
    present = [tool for tool in usual if importlib.util.find_spec(tool.partition("_")[0])]
    everyone = [Contender(tool, settings) for tool in present for settings in getattr(arguments, tool)]
    return arguments, *([each for each in everyone if (each.tool == "ftkit") == ours] for ours in (True, False))
