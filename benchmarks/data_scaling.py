"""The cost of preparing data, at a usual size and at ten times it.

    python benchmarks/data_scaling.py [--rows 200000] [--only dealing split_turns resuming warm_start]

Times are CPU seconds of all processes, the best of three where the work can be repeated. Linear work has a ratio near
10.
"""

import argparse
import json
import multiprocessing
import os
import resource
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from ftkit.config.dataset import DatasetConfig
from ftkit.config.schema import Config, ModelConfig
from ftkit.data.batching.dealing import deal
from ftkit.data.prepare import prepare_data
from ftkit.data.tokenizer import load_tokenizer

MODEL = ModelConfig("HuggingFaceTB/SmolLM2-135M-Instruct")
FORK = multiprocessing.get_context("fork")
RANKS = 8
# Like Qwen3's, it keeps the reasoning of the last answer only.
REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

Figures = Iterator[tuple[str, int, float]]  # what was measured, at which size, and the result


def cpu_seconds(work: Callable[[], object], repeats: int = 1) -> float:
    def clock() -> float:
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    seconds = []
    for _ in range(repeats):
        start = clock()
        work()
        seconds.append(clock() - start)
    return min(seconds)


def fresh_cache(folder: Path) -> None:
    os.environ["FTKIT_CACHE"] = tempfile.mkdtemp(dir=folder)


def preparer(model: ModelConfig = MODEL, **keys: Any) -> Callable[[], object]:
    config = Config(model=model, dataset=DatasetConfig(**keys))
    tokenizer = load_tokenizer(config)
    return lambda: prepare_data(config, tokenizer)


def exchange(number: int, **more: str) -> list[dict[str, str]]:
    answer = {"role": "assistant", "content": f"It is {2 * number}, since {number} is added to itself.", **more}
    return [{"role": "user", "content": f"What is twice {number}?"}, answer]


def write_rows(folder: Path, rows: Iterator[dict[str, Any]]) -> str:
    with (folder / "rows.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return file.name


def dealing(scale: int, rows: int, folder: Path) -> Figures:
    draw = np.random.default_rng(0)
    sequences = [draw.integers(50_000, size=length) for length in draw.integers(700, 1300, 512 * scale)]
    for sharing in (False, True):
        name = f"Dealing examples into micro-batches of 1,800 tokens{', with shared prefixes' * sharing}, s"
        yield name, len(sequences), cpu_seconds(lambda sharing=sharing: deal(sequences, RANKS, 1800, sharing), 10)


def split_turns(scale: int, rows: int, folder: Path) -> Figures:
    turns = 200 * scale
    (template := folder / "template.jinja").write_text(REWRITING)
    for value, more in ((True, {}), ("auto", {"reasoning_content": "Add."})):
        path = write_rows(folder, iter([{"messages": [each for n in range(turns) for each in exchange(n, **more)]}]))
        prepare = preparer(path=path, split_turns=value, chat_template=str(template), max_seq_len=10**6)
        seconds = cpu_seconds(lambda prepare=prepare: (fresh_cache(folder), prepare()), 3)
        yield f"One chat's answers under split_turns={str(value).lower()}, s", turns, seconds


def resuming(scale: int, rows: int, folder: Path) -> Figures:
    """Kill the process once it has written 91% of the examples, and start it again."""
    prepare = preparer(path=write_rows(folder, ({"messages": exchange(number)} for number in range(rows * scale))))
    yield "Tokenising rows, s", rows * scale, cpu_seconds(prepare)
    whole = next(Path(os.environ["FTKIT_CACHE"]).glob("data/*/records")).stat().st_size
    fresh_cache(folder)
    (child := FORK.Process(target=prepare)).start()
    while sum(file.stat().st_size for file in Path(os.environ["FTKIT_CACHE"]).glob("data/*/records")) < 0.91 * whole:
        time.sleep(0.02)
    os.kill(child.pid, signal.SIGKILL)
    child.join()
    yield "The rest, after SIGKILL at 91%, s", rows * scale, cpu_seconds(prepare)


def read_by_ranks(prepare: Callable[[], object]) -> float:
    """Return the MiB that `RANKS` processes read in all, beyond what a start on unchanged files reads."""

    def rank(results: Any) -> None:
        before = psutil.Process().io_counters().read_chars
        prepare()
        results.put(psutil.Process().io_counters().read_chars - before)

    def start() -> int:
        results = FORK.SimpleQueue()
        ranks = [FORK.Process(target=rank, args=(results,)) for _ in range(RANKS)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        return sum(results.get() for _ in ranks)

    time.sleep(2)  # a file that has only just changed is hashed every time
    return (start() - start()) / 2**20


def warm_start(scale: int, rows: int, folder: Path) -> Figures:
    import PIL.Image

    def after_chmod(noun: str, count: int, prepare: Callable[[], object], files: list[Path]) -> Figures:
        prepare()
        time.sleep(2)
        yield f"A warm start on {noun}, s", count, cpu_seconds(prepare, 3)
        for file in files:
            file.chmod(0o600)
        size = sum(file.stat().st_size for file in files) / 2**20
        yield f"Times that {RANKS} ranks read the {noun} after a chmod", count, read_by_ranks(prepare) / size

    path = write_rows(folder, ({"messages": exchange(number)} for number in range(rows * scale)))
    yield from after_chmod("rows", rows * scale, preparer(path=path), [Path(path)])
    images = [folder / f"{number}.png" for number in range(100 * scale)]
    for number, file in enumerate(images):
        PIL.Image.fromarray(np.random.default_rng(number).integers(256, size=(256, 256, 3), dtype=np.uint8)).save(file)
    path = write_rows(folder, ({"messages": exchange(0), "image": file.name} for file in images))
    prepare = preparer(ModelConfig("HuggingFaceTB/SmolVLM-256M-Instruct"), path=path)
    yield from after_chmod("images", len(images), prepare, images)


def main() -> None:
    parts = {part.__name__: part for part in (dealing, split_turns, resuming, warm_start)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=200_000, help="the usual number of rows to tokenise")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    print("| Work | Size | Result | Ten times the size | Ratio |\n|---|---|---|---|---|")
    for name in arguments.only:
        results = []
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                fresh_cache(Path(folder))
                results.append(list(parts[name](scale, arguments.rows, Path(folder))))
        for (work, size, usual), (_, _, large) in zip(*results, strict=True):
            print(f"| {work} | {size:,} | {usual:.3g} | {large:.3g} | {large / usual:.1f} |", flush=True)


if __name__ == "__main__":
    main()
