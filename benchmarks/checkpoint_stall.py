"""How long a save holds up training, beside the length of a step.

    python benchmarks/checkpoint_stall.py [--saves 3] [KEY=VALUE...]
    torchrun --nproc_per_node 8 benchmarks/checkpoint_stall.py [--saves 3] [KEY=VALUE...]

It trains the default model unless the keys say otherwise, and saves after each step. Training stands still while the
state is copied. The writing runs beside the next step and competes with it for cores and for Python's lock, so its
processor time is the most that it can add.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from ftkit.checkpoint.writer import Writer
from ftkit.cli.run import run_recipe
from ftkit.config.compose import compose
from ftkit.runtime import log
from ftkit.runtime.failure import run_and_exit
from ftkit.train.checkpointing import Checkpointer


def timed(owner: type, method: str, clock: Callable[[], float], seconds: list[float]) -> Any:
    original = getattr(owner, method)

    def wrapper(*args: Any) -> Any:
        started = clock()
        result = original(*args)
        seconds.append(clock() - started)
        return result

    return mock.patch.object(owner, method, wrapper)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--saves", type=int, default=3)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_intermixed_args()
    pauses: list[float] = []
    writing: list[float] = []
    processor: list[float] = []
    with (
        tempfile.TemporaryDirectory() as folder,
        timed(Checkpointer, "save_if_due", time.perf_counter, pauses),
        timed(Writer, "write", time.perf_counter, writing),
        timed(Writer, "write", time.thread_time, processor),
    ):
        own = [f"output_dir={folder}", f"train.max_steps={arguments.saves}", "checkpoint.every_steps=1"]
        composed = compose([*own, *arguments.overrides])
        run_recipe(composed)
        if not log.is_rank_zero():
            return
        output = Path(str(composed.config.output_dir))
        lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
        size = sum(file.stat().st_size for file in max(output.glob("checkpoints/step_*")).rglob("*") if file.is_file())
    steps = [line["step_seconds"] for line in lines if "step_seconds" in line]
    del pauses[0]  # the call before the first step saves nothing
    rows = {"step": steps, "training stands still": pauses, "writing": writing, "writing, processor time": processor}
    for name, seconds in rows.items():
        print(f"{name:<25}{statistics.median(seconds):8.3f} s  ({min(seconds):.3f} to {max(seconds):.3f})")
    step, pause, work = map(statistics.median, (steps, pauses, processor))
    print(
        f"A save of {size / 2**20:.0f} MiB costs {pause / step:.1%} of a step, and at most {(pause + work) / step:.1%}"
    )


if __name__ == "__main__":
    run_and_exit(main)
