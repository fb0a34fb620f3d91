"""The bytes that sample generations add to an offline W&B run, at a usual number of validations and at ten times it.

    python benchmarks/wandb_samples.py [VALIDATIONS]

It feeds the real relay and client one validation at a time, with no model. Linear growth has a ratio near 10.
"""

import json
import os
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

from ftkit.train.tracking.lines import SAMPLES_FILE
from ftkit.train.tracking.wandb_relay import Job, Relay

SAMPLES, CHARACTERS = 4, 800  # at each validation; of a prompt


def logged_bytes(folder: Path, validations: int) -> int:
    """Log the validations, and return the size of all that the client has written."""
    (folder / "wandb").mkdir(parents=True)
    os.environ["WANDB_DATA_DIR"] = str(folder / "wandb")
    job = Job(str(folder), "benchmark", None, folder.name, folder.name, {}, 0, False, [], False, 10)
    relay = Relay(job, lambda kind, text: None)
    thread = threading.Thread(target=relay.serve)
    thread.start()
    for step in range(1, validations + 1):
        texts = {"origin": "row", "prompt": "p" * CHARACTERS, "expected": "e" * 200, "answer": f"{step:a>200}"}
        with (folder / SAMPLES_FILE).open("a") as file:
            file.write((json.dumps({"step": step, **texts}) + "\n") * SAMPLES)
        while relay.logged.samples < step and thread.is_alive():
            time.sleep(0.01)
    relay.finished = True
    relay.ended.set()
    thread.join()
    files = (file for file in (folder / "wandb").rglob("*") if file.is_file() and not file.is_symlink())
    return sum(file.stat().st_size for file in files if file.suffix != ".log")


def main() -> None:
    usual = int(sys.argv[1]) if sys.argv[1:] else 15
    with tempfile.TemporaryDirectory() as name, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # the only address that the client knows, and nothing listens there
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        os.environ |= dict.fromkeys(("WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"), url)
        os.environ |= {"WANDB_MODE": "offline", "WANDB_SILENT": "true", "WANDB_ERROR_REPORTING": "false"}
        os.environ |= {f"WANDB_X_DISABLE_{part}": "true" for part in ("STATS", "META", "MACHINE_INFO")}
        os.environ |= {f"WANDB_{kind}_DIR": str(Path(name, kind)) for kind in ("CONFIG", "CACHE", "ARTIFACT")}
        os.environ.pop("WANDB_DIR", None)
        small, large = (logged_bytes(Path(name, f"run{count}"), count) for count in (usual, 10 * usual))
    print(f"{usual} validations: {small / 1e6:.2f} MB; {10 * usual}: {large / 1e6:.2f} MB; ratio {large / small:.1f}")


if __name__ == "__main__":
    main()
