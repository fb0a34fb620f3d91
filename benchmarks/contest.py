"""Compares ftkit with each peer's best setting, in alternating runs, and prints a table with their spread."""

import argparse
import dataclasses
import importlib.util
import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from runs import Contender, Measurement, OutOfTime, RunFailed, Timing, Work, measure

Settings = dict[str, list[str]]  # by tool: ftkit, then the peer that the ratios refer to, then any others
ON_GPU = torch.cuda.is_available()
ROUNDS_FOR_ALL = 2  # no setting is dropped on the word of one run
LARGEST_SPREAD = 0.1
_PACKAGES = {"attention=flash_attention_2": "flash_attn", "liger=1": "liger_kernel"}  # that a peer's setting needs


@dataclass
class Entry:
    """A contender and its runs so far."""

    contender: Contender
    runs: list[Measurement] = field(default_factory=list)
    failure: str | None = None

    @property
    def rates(self) -> list[float]:
        return [run.rate for run in self.runs]

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    @property
    def spread(self) -> float:
        """The gap between the fastest run and the slowest, as a share of the median."""
        return (max(self.rates) - min(self.rates)) / self.rate

    @property
    def compiles(self) -> bool:
        return "compile=" in self.contender.settings


def run_rounds(
    contenders: list[Contender], run: Callable[[Contender], Measurement], rounds: int, deadline: float = math.inf
) -> list[Entry]:
    """Run the contenders in turn, `rounds` times over, or until another round would pass the deadline.

    Every other round goes backwards, so that a machine that slows down favours nobody.
    """
    entries = racing = [Entry(contender) for contender in contenders]
    for finished in range(rounds):
        racing = [entry for entry in racing if entry.failure is None]
        if finished >= ROUNDS_FOR_ALL:
            racing = [entry for entry in racing if not _is_beaten(entry, racing)]
        if finished and time.monotonic() + sum(entry.runs[-1].seconds for entry in racing) > deadline:
            break
        for entry in reversed(racing) if finished % 2 else racing:
            try:
                entry.runs.append(run(entry.contender))
                outcome = f"{entry.rates[-1]:,.5g} a second, in a run of {entry.runs[-1].seconds:.0f} s"
            except OutOfTime:
                outcome = "out of time"
                entry.failure = None if entry.runs else outcome
            except RunFailed as error:
                entry.failure, outcome = str(error).splitlines()[-1], f"failed: {error}"
            print(f"Round {finished + 1}, {entry.contender}: {outcome}", file=sys.stderr, flush=True)
    return entries


def _is_beaten(entry: Entry, others: list[Entry]) -> bool:
    """Whether a peer's setting was slower in every run than another was in any.

    Compiled settings are held against compiled ones only, since the table gives a ratio against either kind.
    """
    tool = entry.contender.tool
    rivals = [other for other in others if other.contender.tool == tool and other.compiles == entry.compiles]
    return tool != "ftkit" and any(max(entry.rates) < min(rival.rates) for rival in rivals)


def baselines(entries: list[Entry]) -> dict[str, Entry]:
    """The first peer's settings that ratios refer to, by column: its fastest, and its fastest without compiling."""
    peers = [entry for entry in entries if entry.contender.tool != "ftkit" and entry.runs]
    settings = [entry for entry in peers if entry.contender.tool == peers[0].contender.tool]
    ranked = sorted(settings, key=lambda entry: -entry.rate)
    columns = {"Against the peer's best": ranked[0]} if ranked else {}
    if (uncompiled := [entry for entry in ranked if not entry.compiles]) and ranked[0].compiles:
        columns["Against its best uncompiled"] = uncompiled[0]
    return columns


def table(entries: list[Entry], unit: str) -> str:
    """The medians in Markdown, and below them the runs that failed and those that were too far apart."""
    ratios, notes = baselines(entries), []
    header = [
        "Contender",
        "Runs",
        f"{unit}/s",
        "Spread",
        *ratios,
        "Peak GiB",
        "First step",
        "First loss",
        "Late graphs",
    ]
    rows = [header, ["---"] * len(header)]
    for entry in entries:
        if entry.failure is not None:
            notes.append(f"`{entry.contender}` failed: {entry.failure}")
        if not entry.runs:
            continue
        if entry.spread >= LARGEST_SPREAD and (entry.contender.tool == "ftkit" or entry in ratios.values()):
            notes.append(f"`{entry.contender}` varied by {entry.spread:.0%}. Take longer runs, or a quieter machine.")
        rows.append(
            [
                f"`{entry.contender}`",
                str(len(entry.runs)),
                f"{entry.rate:,.0f}" if entry.rate >= 100 else f"{entry.rate:.3g}",
                f"{entry.spread:.1%}" if len(entry.runs) > 1 else "unknown",
                *(f"{entry.rate / baseline.rate:.2f}" for baseline in ratios.values()),
                f"{statistics.median(run.peak_gib for run in entry.runs):.2f}",
                f"{statistics.median(run.first_step_after for run in entry.runs):.0f} s",
                f"{entry.runs[0].first_loss:.3f}",
                str(max(run.late_graphs for run in entry.runs)),
            ]
        )
    return "\n\n".join(["\n".join(f"| {' | '.join(row)} |" for row in rows), *notes])


@dataclass(frozen=True)
class Contest:
    """What the command line asked for."""

    contenders: list[Contender]
    timing: Timing
    rounds: int
    deadline: float
    json_file: Path | None

    def run(self, work: Work) -> None:
        entries = run_rounds(
            self.contenders, lambda each: measure(each, work, self.timing, self.deadline), self.rounds, self.deadline
        )
        print(table(entries, work.unit))
        if self.json_file is not None:
            self.json_file.write_text(json.dumps([dataclasses.asdict(entry) for entry in entries], indent=1))
        if any(entry.failure is not None for entry in entries if entry.contender.tool == "ftkit"):
            sys.exit("A run of ftkit failed.")
        if not baselines(entries):
            sys.exit("No peer ran.")


def parse(
    parser: argparse.ArgumentParser, cpu: Settings, gpu: Settings, repeats: bool = True, **defaults: object
) -> tuple[argparse.Namespace, Contest]:
    """Add the options that every comparison takes to `parser`, and read the command line.

    `repeats` says whether a step costs the same when its rows come round again.
    """
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--batch-size", type=int, default=16)
    # On a GPU a peer's step is one batch, so it needs several to meet every shape and to record its CUDA graphs.
    parser.add_argument("--warmup", type=int, default=8 if ON_GPU else 1, help="steps that are not timed")
    parser.add_argument("--steps", type=int, default=4 if ON_GPU else 2, help="steps that are timed")
    if repeats:
        parser.add_argument("--seconds", type=float, default=10 if ON_GPU else 30, help="repeat them for this long")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=math.inf, help="take fewer rounds to end within this time")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every run's figures to this file")
    settings = gpu if ON_GPU else cpu
    for tool, usual in settings.items():
        parser.add_argument(
            f"--{_package(tool)}", dest=tool, nargs="*", default=usual, metavar="'KEY=VALUE …'", help="its settings"
        )
    parser.set_defaults(**defaults)
    arguments = parser.parse_args()
    if min(arguments.batch_size, arguments.warmup, arguments.steps, arguments.rounds) < 1:
        parser.error("--batch-size, --warmup, --steps and --rounds must be at least 1")
    contenders = [Contender(tool, words) for tool in settings for words in getattr(arguments, tool)]
    timing = Timing(arguments.warmup, arguments.steps, arguments.seconds if repeats else 0)
    deadline = time.monotonic() + 60 * arguments.minutes
    return arguments, Contest(list(filter(_can_run, contenders)), timing, arguments.rounds, deadline, arguments.json)


def _package(tool: str) -> str:
    return tool.partition("_")[0]


def _can_run(contender: Contender) -> bool:
    needed = [_package(contender.tool), *(_PACKAGES[word] for word in contender.settings.split() if word in _PACKAGES)]
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        print(f"Left out, since {missing[0]} is not installed: {contender}", file=sys.stderr)
    return not missing
