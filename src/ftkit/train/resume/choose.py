"""Choosing the checkpoint that a run continues from."""

import dataclasses
from pathlib import Path

from ftkit.checkpoint.stored import Checkpoint, newest_whole, open_checkpoint
from ftkit.config.manifest import Manifest, Progress, checkpoints_in, named_checkpoints
from ftkit.config.schema import Config
from ftkit.errors import UserError
from ftkit.runtime import log
from ftkit.runtime.world import World

_FILES_OF_A_RUN = ("config.yaml", "metrics.jsonl", "adapter", "best", "checkpoints")


def find_checkpoint(config: Config, output: Path, world: World) -> Checkpoint | None:
    """Return the checkpoint that `resume` stands for, or None for a new run. Rank 0 chooses for all ranks."""
    chosen = _choose(config, output) if world.rank == 0 else None
    message = world.all_gather(None if chosen is None else (str(chosen.folder), dataclasses.asdict(chosen.manifest)))[0]
    if message is None:
        return None
    folder, fields = message
    progress = Progress(**fields.pop("progress"))
    found = Checkpoint(Path(folder), Manifest(progress, **fields))
    if not found.folder.is_dir():
        raise UserError(f"Rank {world.rank} does not see {found.folder}. All nodes must share the folder of resume.")
    return found


def _holds_work(path: Path) -> bool:
    """Return whether `path` is a file or a folder with content. A run moved while it saves can leave an empty one."""
    return any(path.iterdir()) if path.is_dir() else path.exists()


def _choose(config: Config, output: Path) -> Checkpoint | None:
    """Take the newest whole checkpoint, and refuse a start that would overwrite another run's work."""
    own = list(checkpoints_in(output).values())
    held = next((name for name in _FILES_OF_A_RUN if _holds_work(output / name)), None)
    if config.resume == "auto":
        if held and not own and ((output / "adapter").exists() or not (output / "plan.json").exists()):
            raise UserError(
                f"output_dir={output} holds {'adapter' if (output / 'adapter').exists() else held} but no checkpoint "
                "to resume, and a fresh start would overwrite it. Choose another folder."
            )
        if (found := newest_whole(own)) is None:
            log.info(f"There is no whole checkpoint in {output}, so the run starts from the beginning.")
        return found

    named = named_checkpoints(config.resume) if config.resume else []
    if held and not (named and named[0].resolve().parent == (output / "checkpoints").resolve()):
        raise UserError(
            f"output_dir={output} already holds a run ({held}). Choose another folder, or continue it with resume=auto."
        )
    if config.resume and not named:
        log.info(
            f"resume={config.resume} is an adapter, not a checkpoint. Training continues from its weights; "
            "the optimizer, the schedule and the data position start afresh."
        )
    return (newest_whole(named[:-1]) or open_checkpoint(named[-1])) if named else None
