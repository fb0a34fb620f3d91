"""Time and memory of `ftkit data` on small files that stand for huge rows.

    python benchmarks/data_limits.py [--only NAME ...]

Each runs in a fresh process, capped at 3 GiB of heap and two minutes of CPU. It must be refused with exit status 2, or
cost no more than its useful rows need. The times include the imports, which the first case shows.
"""

import argparse
import gzip
import io
import json
import os
import resource
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

MIB = 1 << 20


def text_row(text: str, count: int, folder: Path) -> Path:
    (file := folder / "rows.jsonl").write_text(json.dumps({"text": text * count}, ensure_ascii=False), "utf-8")
    return file


def parquet_with_repeats(column: str, folder: Path) -> Path:
    import pyarrow as pa
    import pyarrow.parquet as pq

    repeated = pa.DictionaryArray.from_arrays([0] * 1000, ["x" * 20_000_000])
    table = pa.table({"prompt": ["q"] * 1000, "completion": ["a"] * 1000, column: repeated})
    file = folder / "rows.parquet"
    pq.write_table(table, file, compression="zstd", store_schema=False, dictionary_pagesize_limit=1 << 30)
    return file


def workbook_with_cell(mebibytes: int, folder: Path) -> Path:
    import openpyxl

    book, small, file = openpyxl.Workbook(), io.BytesIO(), folder / "rows.xlsx"
    for row in (("prompt", "completion"), ("q", "HUGE")):
        book.active.append(row)
    book.save(small)
    with zipfile.ZipFile(small) as source, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as target:
        for name in source.namelist():
            before, found, after = source.read(name).partition(b"HUGE")
            with target.open(name, "w", force_zip64=True) as part:
                part.writelines([before, *[b"x" * MIB] * (mebibytes if found else 0), after])
    return file


def compressed_zeros(head: bytes, folder: Path) -> Path:
    (file := folder / "rows.parquet.gz").write_bytes(gzip.compress(head) + gzip.compress(bytes(64 * MIB)) * 96)
    return file


def row_with_png(side: int, folder: Path) -> Path:
    import PIL.Image

    PIL.Image.new("RGBA", (side, side), "red").save(folder / "image.png", compress_level=1)
    (file := folder / "rows.jsonl").write_text(json.dumps({"prompt": "q", "completion": "a", "image": "image.png"}))
    return file


CASES: dict[str, Callable[[Path], Path]] = {
    "an ordinary row": partial(text_row, "word ", 100),
    "7.9M CJK characters": partial(text_row, "漢字", 3_950_000),
    "2.7M CJK characters": partial(text_row, "漢字", 1_350_000),
    "Parquet, 20M characters repeated": partial(parquet_with_repeats, "prompt"),
    "Parquet, the same in an unused column": partial(parquet_with_repeats, "notes"),
    "a cell of 1 GiB": partial(workbook_with_cell, 1024),
    "a cell of 500 MiB": partial(workbook_with_cell, 500),
    "a PNG of 13,000 × 13,000": partial(row_with_png, 13_000),
    "a PNG of 8,192 × 8,192": partial(row_with_png, 8192),
    ".parquet.gz, 6 GiB of zeros": partial(compressed_zeros, b""),
    ".parquet.gz, the same after a header": partial(compressed_zeros, b"PAR1"),
}


def set_caps() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (3072 * MIB,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], help="words in the names of the cases to run")
    parser.add_argument("--write", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.write:  # in a process of its own, since a child inherits its parent's peak memory
        print(CASES[arguments.write[0]](Path(arguments.write[1])))
        return
    print("| Input | Exit status | CPU seconds | Peak GiB | Last line |\n|---|---|---|---|---|")
    for name in (name for name in CASES if any(word in name for word in arguments.only)):
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
            file = subprocess.check_output([sys.executable, __file__, "--write", name, folder], text=True).strip()
            model = ["model=smolvlm_256m"] if "PNG" in name else []
            command = [sys.executable, "-m", "ftkit.cli.main", "data", *model, f"dataset.path={file}", "--examples=0"]
            environment = os.environ | {"FTKIT_CACHE": f"{folder}/cache"}
            child = subprocess.Popen(
                command, stdout=subprocess.DEVNULL, stderr=log, env=environment, preexec_fn=set_caps
            )
            _, status, usage = os.wait4(child.pid, 0)
            figures = f"{usage.ru_utime + usage.ru_stime:.1f} | {usage.ru_maxrss / MIB:.2f}"
            log.seek(0)
            said = log.read().splitlines()[-1].replace(f"{folder}/", "")[:100]
            print(f"| {name} | {os.waitstatus_to_exitcode(status)} | {figures} | {said} |", flush=True)


if __name__ == "__main__":
    main()
