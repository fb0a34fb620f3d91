"""The benchmarks: ftkit's speed beside TRL + PEFT, and where its step spends the time."""

import json
import math
import statistics
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from qualify import ROOT
from qualify.context import Context, Skipped, expect, run_python
from qualify.models import model_folder
from qualify.rows import write_rows
from qualify.traces import summarise_trace
from qualify.training import run


@dataclass(frozen=True)
class Benchmark:
    rows: str  # a kind in rows.py
    batch_size: int
    steps: int  # that are timed, over and over. Twice as many warm up
    least_gib: int  # of the GPU's memory
    target: int  # tokens a second on an H100 or an H200
    ftkit: tuple[str, ...]  # settings, as benchmarks/sft_speed.py takes them. The first is profiled
    trl: tuple[str, ...]  # with the likeliest winner first, in case time runs out


_PACKED = "micro_batch=all padding_free=1"
# By the name of a shape in models.py.
BENCHMARKS = {
    "smollm2_135m": Benchmark(
        "chats",
        batch_size=16,
        steps=4,
        least_gib=8,
        target=50_000,
        ftkit=("train.compile=true", "train.compile=reduce-overhead"),
        trl=(
            f"{_PACKED} attention=varlen compile=blocks",
            "micro_batch=all",
            f"{_PACKED} attention=varlen liger=1",
            f"{_PACKED} attention=flash_attention_2 liger=1",
        ),
    ),
    # One sequence at a time needs no mask, so the peer's SDPA is a flash kernel.
    "llama3_8b": Benchmark(
        "4096_tokens",
        batch_size=4,
        steps=1,
        least_gib=70,
        target=12_500,
        ftkit=("train.compile=true",),
        trl=(
            "micro_batch=1 compile=blocks",
            "micro_batch=1 liger=1",
            "micro_batch=1",
            "micro_batch=1 attention=flash_attention_2 liger=1",
        ),
    ),
}
# On a CPU the model is tiny, and this shows only that the benchmark works.
_ON_A_CPU = Benchmark("chats", 4, 1, least_gib=0, target=0, ftkit=("train.compile=false",), trl=("micro_batch=all",))
_SPARE_SECONDS = 15  # for the comparison to print its table before the check's time is up


def _prepare(context: Context, shape: str) -> tuple[Benchmark, Path, Path]:
    """The benchmark for this machine, its model and its rows."""
    benchmark = BENCHMARKS[shape] if context.machine.gpus else _ON_A_CPU
    if context.machine.gpu_gib < benchmark.least_gib:
        raise Skipped(f"needs a GPU with {benchmark.least_gib} GiB")
    write_rows(rows := context.folder / "rows.jsonl", benchmark.rows, benchmark.steps * benchmark.batch_size)
    return benchmark, model_folder(context, shape, all_layers=True), rows


def _dtype(context: Context) -> str:
    return "bfloat16" if context.machine.gpus else "float32"


def profile(context: Context, shape: str) -> str:
    """Time some steps of ftkit alone, then trace one more."""
    benchmark, model, rows = _prepare(context, shape)
    untraced = 8  # the profiler starts to warm up in the last of them
    keys = [f"model.path={model}", f"model.dtype={_dtype(context)}", f"dataset.path={rows}", "dataset.shuffle=false"]
    keys += [f"train.global_batch_size={benchmark.batch_size}", f"train.max_steps={untraced + 1}"]
    keys += ["profiler.enabled=true", f"profiler.skip_steps={untraced}", *benchmark.ftkit[0].split()]
    finished = run(context, "run", *keys)
    rate, seconds = (
        statistics.median(finished.column(name)[2 : untraced - 1]) for name in ("tokens_per_second", "step_seconds")
    )
    plan = json.loads((finished.folder / "plan.json").read_text())
    choices = ", ".join(
        f"{key}={each['value']}" for key, each in plan.items() if isinstance(each, dict) and "value" in each
    )
    return (
        f"{rate:,.0f} tokens/s, {1e3 * seconds:.0f} ms a step, {finished.column('peak_memory_gib')[-1]:.1f} GiB\n\n"
        f"The plan: {choices}.\n\n{summarise_trace(finished.folder / 'profile/rank0.json', seconds)}"
    )


def compare(context: Context, shape: str) -> str:
    """Run benchmarks/sft_speed.py for as many rounds as fit, and judge its figures."""
    benchmark, model, rows = _prepare(context, shape)
    figures = context.folder / "figures.json"
    options = {
        "model": model,
        "dtype": _dtype(context),
        "batch-size": benchmark.batch_size,
        "steps": benchmark.steps,
        "warmup": 2 * benchmark.steps,
        "seconds": 6 if context.machine.gpus else 1,
        "rounds": 3 if context.machine.gpus else 1,
        "minutes": (context.deadline - time.monotonic() - _SPARE_SECONDS) / 60,
        "json": figures,
    }
    words = [f"--{name}={value}" for name, value in options.items()]
    words += ["--torchtune", "--ftkit", *benchmark.ftkit, "--trl", *benchmark.trl]
    try:
        table = run_python(ROOT / "benchmarks/sft_speed.py", rows, *words)
    except subprocess.CalledProcessError as error:
        if not figures.exists():
            raise
        table = error.stdout  # it says which run failed, beside the figures of the others
    return judge(json.loads(figures.read_text()), table, benchmark.target, context.machine.gpu_name)


def judge(entries: list[dict], table: str, target: int, gpu_name: str) -> str:
    """ftkit must run in each setting and start from the peer's loss. On a GPU it must also be the faster.

    `entries` are what `sft_speed.py --json` wrote. The target holds on the GPUs that it was set for.
    """
    ours, theirs = ([each for each in entries if each["contender"]["tool"] == tool] for tool in ("ftkit", "trl"))
    expect(all(each["failure"] is None for each in ours), f"a run of ftkit failed\n\n{table}")
    expect(any(each["runs"] for each in theirs), f"no setting of TRL ran\n\n{table}")
    our_rate, their_rate = (
        max(statistics.median(each_run["rate"] for each_run in each["runs"]) for each in side if each["runs"])
        for side in (ours, theirs)
    )
    detail = f"ftkit {our_rate:,.0f} tokens/s, TRL {their_rate:,.0f}: {our_rate / their_rate:.2f}×\n\n{table}"
    losses = [each["runs"][0]["first_loss"] for each in entries if each["runs"]]
    expect(math.isclose(min(losses), max(losses), rel_tol=0.01), f"the first losses differ; {detail}")
    expect(not gpu_name or our_rate > their_rate, f"slower than TRL; {detail}")
    expect(our_rate >= target or not ("H100" in gpu_name or "H200" in gpu_name), f"below {target:,}; {detail}")
    return detail
