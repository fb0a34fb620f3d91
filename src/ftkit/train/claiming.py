"""Taking a run's folder: one run at a time, seen by every node, and never over another run's work."""

import contextlib
import dataclasses
import errno
import fcntl
import os
import re
import socket
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from ftkit.checkpoint import folders
from ftkit.config.schema import Config
from ftkit.errors import UserError
from ftkit.runtime.world import World
from ftkit.train.output import OWNER_PREFIX, Output

_APPEARS_WITHIN = 10  # seconds, for a new file on a network file system


@contextlib.contextmanager
def claim_output(config: Config, world: World) -> Iterator[Output]:
    """Create and lock the run's folder for as long as the block lasts. Rank 0's name for it counts."""
    folder = Path(world.all_gather(config.output_dir or _default_folder(config))[0]).expanduser()
    marker = folder / f"{OWNER_PREFIX}{world.all_gather(uuid.uuid4().hex)[0]}"
    output = Output(folder, writes=world.rank == 0)
    with contextlib.ExitStack() as held:
        if output.writes:
            with output.writing():
                folder.mkdir(parents=True, exist_ok=True)
                _lock(folder, held.enter_context((folder / ".lock").open("ab")).fileno())
                for parent, names in ((folder, "adapter"), (folder, "best"), (folder / "checkpoints", "step_*")):
                    folders.tidy(parent, names)
                marker.write_text("The run that wrote this file stops if the file is gone.\n")
            held.callback(marker.unlink, missing_ok=True)
        _check_shared(marker, world)
        yield dataclasses.replace(output, marker=marker)


def _default_folder(config: Config) -> str:
    model = re.sub(r"[^\w.-]+", "-", Path(config.model.path).name)
    return f"runs/{model}-{Path(config.recipe).stem}-{time.strftime('%Y%m%d-%H%M%S')}"


def _lock(folder: Path, descriptor: int) -> None:
    """Lock the folder against other runs.

    A POSIX lock holds across NFS, and ends with this process even where a forked child lives on.
    """
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise UserError(
                f"output_dir={folder} is in use by another run. Stop it, or choose another folder."
            ) from None
        # The file system has no locks. A second run here then takes the folder over, and the first stops at its marker.


def _check_shared(marker: Path, world: World) -> None:
    """Refuse a folder that some rank cannot see or write to. Every rank writes its part of a checkpoint there."""
    world.barrier()
    fault = None
    if not _appears(marker):
        fault = "does not see the files that rank 0 writes there. All nodes must share it, as over NFS"
    elif not os.access(marker.parent, os.W_OK):
        fault = "cannot write to it"
    faults = world.all_gather(fault and f"rank {world.rank} on {socket.gethostname()} {fault}")
    if fault := next(filter(None, faults), None):
        raise UserError(f"output_dir={marker.parent} is not usable: {fault}.")


def _appears(file: Path) -> bool:
    """Return whether a file that another node wrote becomes visible here within a few seconds."""
    deadline = time.monotonic() + _APPEARS_WITHIN
    while not file.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
        for folder in reversed(file.parents):
            with contextlib.suppress(OSError), os.scandir(folder):  # opening it makes NFS ask the server again
                pass
    return True
