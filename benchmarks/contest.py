"""Runs contenders in turn, each in a fresh process that writes one line of metrics a step, and tabulates them."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

PEERS = Path(__file__).parent / "peers"


@dataclass(frozen=True)
class Work:
    """What is the same for every contender."""

    model: str
    rows: Path  # pre-tokenised, in the order of training
    dtype: str
    batch_size: int
    steps: int
    rank: int = 16


@dataclass(frozen=True)
class Contender:
    tool: str  # ftkit, or a file in peers/
    settings: str = ""  # KEY=VALUE words

    def __str__(self) -> str:
        return f"{self.tool} {self.settings}".strip()

    def command(self, work: Work, folder: Path) -> list[str]:
        if self.tool != "ftkit":
            shared = {**vars(work), "rows": str(work.rows), "folder": str(folder)}
            own = dict(word.split("=") for word in self.settings.split())
            return [sys.executable, str(PEERS / f"{self.tool}_peer.py"), json.dumps(shared | own)]
        keys = {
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
        return [
            sys.executable,
            "-m",
            "ftkit.run",
            *(f"{key}={value}" for key, value in keys.items()),
            *self.settings.split(),
        ]


@dataclass(frozen=True)
class Measurement:
    tokens_per_second: float  # over the second half of the steps, so that a peer has time to compile
    first_step_after: float  # seconds from the start of the process
    peak_gib: float
    first_loss: float


def measure(contender: Contender, work: Work) -> Measurement | None:
    """None where a peer's setting cannot run on this machine."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        metrics, started, first_step = Path(scratch) / "metrics.jsonl", time.monotonic(), None
        process = subprocess.Popen(contender.command(work, Path(scratch)), stdout=output, stderr=output)
        while process.poll() is None:
            if first_step is None and metrics.exists() and metrics.stat().st_size:
                first_step = time.monotonic() - started
            time.sleep(0.1)
        if process.returncode:
            output.seek(0)
            print(f"{contender} failed: {output.read()[-600:]}", file=sys.stderr)
            return None
        lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    first, steady = lines[0], lines[len(lines) // 2 :]
    rate = sum(line["tokens"] for line in steady) / sum(line["step_seconds"] for line in steady)
    print(f"{contender}: {rate:,.1f} tokens/s, {steady[-1]['peak_memory_gib']:.2f} GiB", file=sys.stderr, flush=True)
    return Measurement(rate, first_step or time.monotonic() - started, steady[-1]["peak_memory_gib"], first["loss"])


def compare(ours: list[Contender], peers: list[Contender], work: Work, rounds: int) -> None:
    """Every setting runs in the first round. Only each peer's fastest goes on to the others."""
    results = {each: [first] for each in [*peers, *ours] if (first := measure(each, work))}
    ranked = sorted((each for each in peers if each in results), key=lambda each: -results[each][0].tokens_per_second)
    if not ranked or any(each not in results for each in ours):
        sys.exit("Nothing to compare.")
    best = {each.tool: each for each in reversed(ranked)}
    for _ in range(rounds - 1):
        for each in [*best.values(), *ours]:
            results[each] += filter(None, [measure(each, work)])

    def median(contender: Contender, field: str) -> float:
        return statistics.median(getattr(each, field) for each in results[contender])

    baseline = best.get(peers[0].tool, ranked[0])
    print("| Contender | Runs | Tokens/s (range) | Ratio | Peak GiB | First step after | First loss |")
    print("|---|---|---|---|---|---|---|")
    for each, runs in results.items():
        rates, rate = [run.tokens_per_second for run in runs], median(each, "tokens_per_second")
        print(
            f"| `{each}` | {len(runs)} | {rate:,.0f} ({min(rates):,.0f} to {max(rates):,.0f}) "
            f"| {rate / median(baseline, 'tokens_per_second'):.2f} | {median(each, 'peak_gib'):.2f} "
            f"| {median(each, 'first_step_after'):.0f} s | {median(each, 'first_loss'):.3f} |"
        )
