"""Checkpoints on disk: telling whole from damaged, choosing one, reading it, and deleting old ones."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from ftkit.checkpoint import folders
from ftkit.checkpoint.adapter_files import WEIGHTS_FILE
from ftkit.checkpoint.sharded_files import Shard, ShardReader
from ftkit.config.manifest import Damaged, Manifest, checkpoints_in, read_manifest
from ftkit.errors import UserError
from ftkit.parallel.trainable import Trainable
from ftkit.runtime import log

METRICS_FILE = "metrics.jsonl"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder with its manifest."""

    folder: Path
    manifest: Manifest


def file_checksum(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def open_checkpoint(folder: Path) -> Checkpoint:
    """Checks every byte."""
    manifest = read_manifest(folder)
    # Only what is in the folder is opened, whatever paths the manifest holds.
    present = {each.relative_to(folder).as_posix() for each in folder.rglob("*") if each.is_file()}
    if missing := ({METRICS_FILE, f"adapter/{WEIGHTS_FILE}"} | manifest.files.keys()) - present:
        raise Damaged(folder, f"{min(missing)} is missing")
    try:
        for name in sorted(present):
            used = name in manifest.files or (
                name.startswith(("optimizer/", "objective/")) and name.endswith(".safetensors")
            )
            if used and file_checksum(folder / name) != manifest.files.get(name):
                raise Damaged(folder, f"{name} does not match its checksum")
    except OSError as error:
        raise UserError(f"Cannot read the checkpoint {folder}: {error}") from error
    return Checkpoint(folder, manifest)


def newest_whole(candidates: Iterable[Path]) -> Checkpoint | None:
    for folder in candidates:
        try:
            return open_checkpoint(folder)
        except Damaged as error:
            log.warn(f"{error} It is skipped, and not deleted.")
    return None


def is_whole(folder: Path) -> bool:
    try:
        open_checkpoint(folder)
    except UserError:
        return False
    return True


def prune(run: Path, newest: int, keep: int) -> None:
    """Keep the whole checkpoint of step `newest`, and `keep - 1` whole ones before it. A damaged one always stays."""
    older = [folder for step, folder in checkpoints_in(run).items() if step < newest]
    if len(older) >= keep:
        for folder in list(filter(is_whole, older))[keep - 1 :]:
            folders.delete(folder)


@torch.no_grad()
def load_optimizer(folder: Path, trainable: Trainable) -> None:
    """Load the optimizer's state. Rates and decays come from the config, which may have changed."""
    if not (folder / "optimizer").is_dir():  # plain SGD has no state
        return
    try:
        reader, shards = ShardReader(folder / "optimizer"), {}
        for key in reader.stored:
            name, _, kind = key.rpartition(".")
            optimizer, place = trainable.optimizer_of(name), Shard.of(trainable.parameters[name])
            state = optimizer.state_of(name)[kind]
            shards[key] = Shard.of(state) if kind == "step" else place.rows(optimizer.rows[name], state)
        reader.read_into(shards)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise Damaged(folder, f"its optimizer state does not fit its adapter ({error})") from error


@torch.no_grad()
def load_objective_state(folder: Path, sharded: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Load the objective's state. It fills `sharded` in place, and reads any other tensor whole."""
    if not (folder / "objective").is_dir():
        raise UserError(
            f"Cannot resume {folder}: another recipe wrote it, and it lacks what this one keeps in a checkpoint. "
            f"Start a new run from its weights with lora.init_from={folder} and another output_dir."
        )
    try:
        reader = ShardReader(folder / "objective")
        others = {name: each for name, each in reader.stored.items() if name not in sharded}
        tensors = {name: torch.empty(each.size, dtype=each.properties.dtype) for name, each in others.items()}
        tensors |= sharded
        reader.read_into({name: Shard.of(each) for name, each in tensors.items()})
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise Damaged(folder, f"its objective's state does not fit this run ({error})") from error
    return tensors
