"""Taking a run's folder: one run at a time, seen by every node, and never over another run's work."""

import contextlib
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
from ftkit.runtime import log
from ftkit.runtime.world import World
from ftkit.train.output import Output

_APPEARS_WITHIN = 10  # seconds, for a new file on a network file system


@contextlib.contextmanager
def claim_output(config: Config, world: World) -> Iterator[Output]:
    folder = Path(world.gather(config.output_dir or _default_folder(config))[0]).expanduser()
    output = Output(folder, writes=world.rank == 0)
    with contextlib.ExitStack() as held:
        if output.writes:
            with output.writing():
                folder.mkdir(parents=True, exist_ok=True)
                _lock(folder, held.enter_context((folder / ".lock").open("ab")).fileno())
                for parent, names in ((folder, "adapter"), (folder, "best"), (folder / "checkpoints", "step_*")):
                    folders.tidy(parent, names)
        _check_shared(output, world)
        yield output


def _default_folder(config: Config) -> str:
    model = re.sub(r"[^\w.-]+", "-", Path(config.model.path).name)
    return f"runs/{model}-{Path(config.recipe).stem}-{time.strftime('%Y%m%d-%H%M%S')}"


def _lock(folder: Path, descriptor: int) -> None:
    """A POSIX lock holds across NFS and ends with this process, even where a forked child lives on."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise UserError(
                f"output_dir={folder} is in use by another run. Stop it, or choose another folder."
            ) from None
        log.warn(f"{folder} cannot be locked ({error.strerror}), so nothing keeps a second run out of it.")


def _check_shared(output: Output, world: World) -> None:
    """Every rank writes its part of a checkpoint, so each must see rank 0's folder and be able to write in it."""
    probe = output.folder / f".probe-{world.gather(uuid.uuid4().hex)[0]}"
    with contextlib.ExitStack() as stack:
        if output.writes:
            with output.writing():
                probe.write_text("ftkit checks that it can write here")
            stack.callback(probe.unlink, missing_ok=True)
        world.wait_for_all()
        fault = None
        if not _appears(probe):
            fault = "does not see the files that rank 0 writes there. All nodes must share it, as over NFS"
        elif not os.access(output.folder, os.W_OK):
            fault = "cannot write to it"
        faults = world.gather(fault and f"rank {world.rank} on {socket.gethostname()} {fault}")
    if fault := next(filter(None, faults), None):
        raise UserError(f"output_dir={output.folder} is not usable: {fault}.")


def _appears(file: Path) -> bool:
    deadline = time.monotonic() + _APPEARS_WITHIN
    while not file.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
        for folder in reversed(file.parents):
            with contextlib.suppress(OSError), os.scandir(folder):  # opening it makes NFS ask the server again
                pass
    return True
