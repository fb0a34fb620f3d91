"""Telling a batch script whether this start of a job has stored any work that the next one need not repeat.

`launch/slurm.sbatch` requeues a job at its time limit only then. It names a folder that lasts for all starts of the
job in FTKIT_PROGRESS_DIR, deletes the file `new` in it at each start, and looks for that file at the end.
"""

import contextlib
import hashlib
import os
from pathlib import Path


def record_progress(task: str, amount: int = 1) -> None:
    """Note that `amount` of `task` is on disk, such as the steps of a run. Outside a batch job it does nothing.

    It counts only if no earlier start of the job got as far. So a job whose caches are wiped between its starts, and
    which downloads the same files each time, is not requeued without end.
    """
    if not (folder := os.environ.get("FTKIT_PROGRESS_DIR")):
        return
    record, earlier = Path(folder, hashlib.sha256(os.fsencode(task)).hexdigest()), 0
    with contextlib.suppress(OSError, ValueError):
        earlier = int(record.read_text())
    if amount > earlier:
        with contextlib.suppress(OSError):  # not every node need see the folder
            Path(folder, "new").touch()
            record.write_text(str(amount))
