"""One timed run of ftkit or of a peer, in a fresh process that writes a line of metrics for each step."""

import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

PEERS = Path(__file__).parent / "peers"
_MOST_STEPS, _MOST_BYTES = 200, 2**23  # of repeated rows, which every run must read before it starts


@dataclass(frozen=True)
class Work:
    """What is the same for every contender."""

    model: str
    rows: Path  # in the order of training
    dtype: str
    batch_size: int
    steps: int  # the most that a run takes
    rank: int = 16
    recipe: str = "lora_distributed"
    unit: str = "tokens"  # or what an example is called, to count those
    keys: str = ""  # further KEY=VALUE words for ftkit
    max_new_tokens: int = 0  # for a peer that generates


@dataclass(frozen=True)
class Contender:
    tool: str  # ftkit, or a file in peers/
    settings: str = ""  # KEY=VALUE words
    ranks: int = 1  # for ftkit

    def __str__(self) -> str:
        return f"{self.tool} {self.settings}".strip()

    def environment(self) -> dict[str, str]:
        """One process gets one GPU. Trainer would otherwise spread each step over all that it sees."""
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        return dict(os.environ) | ({"CUDA_VISIBLE_DEVICES": first} if self.ranks == 1 else {})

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
            *work.keys.split(),
            *self.settings.split(),
        ]


def write_tokenised(model: str, data: str, file: Path) -> None:
    """So that every contender gets the same tokens and labels."""
    with open(file, "w") as rows:
        keys = (f"model.path={model}", f"dataset.path={data}")
        subprocess.run([sys.executable, "-m", "ftkit.cli.main", "data", *keys, "--json"], stdout=rows, check=True)


@dataclass(frozen=True)
class Timing:
    """Which steps of a run are timed."""

    warmup: int  # steps that are not timed, in which a peer compiles
    steps: int  # in one pass over the timed rows
    seconds: float = 0  # the pass is repeated until it has been timed for this long

    def whole_passes(self, lines: list[dict]) -> list[dict]:
        """The metrics of the timed steps, without those of an unfinished pass."""
        timed = lines[self.warmup :]
        return timed[: len(timed) - len(timed) % self.steps]

    def is_over(self, lines: list[dict]) -> bool:
        timed = self.whole_passes(lines)
        return bool(timed) and sum(line["step_seconds"] for line in timed) >= self.seconds


def repeat_rows(file: Path, batch_size: int, timing: Timing) -> int:
    """Keep the rows of one pass in `file`, repeat them for the longest run, and return that run's steps.

    A fast contender then takes more steps than a slow one, and the two are still timed on the same rows.
    """
    with open(file) as lines:
        rows = list(itertools.islice(lines, batch_size * timing.steps))
    if len(rows) < batch_size * timing.steps:
        sys.exit(f"{timing.steps} steps of {batch_size} need more than the {len(rows)} rows of the data.")
    passes = min(_MOST_STEPS // timing.steps, _MOST_BYTES // sum(map(len, rows))) if timing.seconds else 1
    steps = timing.warmup + timing.steps * max(1, passes)
    file.write_text("".join(itertools.islice(itertools.cycle(rows), steps * batch_size)))
    return steps


@dataclass(frozen=True)
class Measurement:
    rate: float  # units a second over the timed steps
    first_step_after: float  # seconds from the start of the process
    seconds: float  # of the whole process
    peak_gib: float
    first_loss: float
    late_graphs: int  # compiled after the warm-up, which spoils the rate


class RunFailed(Exception):
    """The run crashed. The message is the end of what it printed."""


class OutOfTime(Exception):
    """The run was ended at the deadline."""


def measure(contender: Contender, work: Work, timing: Timing, deadline: float = math.inf) -> Measurement:
    """Run `contender` until it has been timed for long enough. `deadline` is in `time.monotonic()`'s seconds."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+", errors="replace") as output:
        metrics, started, first_step_at = Path(scratch) / "metrics.jsonl", time.monotonic(), math.inf
        command = contender.command(work, Path(scratch))
        with subprocess.Popen(command, stdout=output, stderr=output, env=contender.environment()) as process:
            try:
                while process.poll() is None and not timing.is_over(lines := _read_lines(metrics)):
                    if time.monotonic() > deadline:
                        raise OutOfTime
                    first_step_at = min(first_step_at, time.monotonic() if lines else math.inf)
                    time.sleep(0.2)
                crashed = bool(process.returncode)
            finally:
                process.kill()
        output.seek(0)
        printed, lines, ended = output.read(), _read_lines(metrics), time.monotonic()
    if crashed or not (timed := timing.whole_passes(lines)):
        raise RunFailed(printed.strip()[-3000:] or f"exit status {process.returncode}")
    done = sum(line["tokens"] for line in timed) if work.unit == "tokens" else len(timed) * work.batch_size
    # ftkit compiles before its first step, and a peer during its warm-up.
    warm = lines[0 if contender.tool == "ftkit" else max(0, timing.warmup - 1)]
    late_graphs = timed[-1]["compiled_graphs"] - warm["compiled_graphs"] + ("Step 1 compiled again" in printed)
    return Measurement(
        rate=done / sum(line["step_seconds"] for line in timed),
        first_step_after=min(first_step_at, ended) - started,
        seconds=ended - started,
        peak_gib=timed[-1]["peak_memory_gib"],
        first_loss=lines[0]["loss"],
        late_graphs=late_graphs,
    )


def _read_lines(metrics: Path) -> list[dict]:
    """The lines that are complete so far."""
    return [json.loads(line) for line in metrics.read_text().split("\n")[:-1]] if metrics.exists() else []
