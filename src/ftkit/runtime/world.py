"""The ranks of a run. One process is a world of one, so that every layout takes the same code."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ftkit.runtime.device import choose_device, compiler_lacks, has_fast_bfloat16, memory_size
from ftkit.runtime.rendezvous import attempt_store
from ftkit.runtime.watch import Watch

T = TypeVar("T")

# Downloading and tokenising take as long as they take. If a rank dies meanwhile, the watch ends the wait.
_PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class World:
    size: int
    device: torch.device
    memory: int  # bytes, on the rank that has least
    fast_bfloat16: bool
    compiler_lacks: str | None = None  # what `torch.compile` needs and some rank does not have
    rank: int = 0
    local_rank: int = 0
    local_size: int = 1
    # A process group serves one thread: the main one, the one that writes a checkpoint, or the watch's.
    patient_group: Any = field(default=None, repr=False, compare=False)
    saving_group: Any = field(default=None, repr=False, compare=False)
    watch: Watch = field(default_factory=Watch, repr=False, compare=False)
    elsewhere: bool = False  # it is only planned for, so the packages on this machine say nothing about it

    def gather(self, value: T) -> list[T]:
        """Every rank's value. It waits for slow ranks without the collectives' timeout."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.patient_group)
        return values

    def wait_for_all(self) -> None:
        self.gather(None)


@contextlib.contextmanager
def join_world(wanted_device: str, timeout: timedelta) -> Iterator[World]:
    """Join the ranks that torchrun started, or the process group that the caller has set up."""
    owned = not dist.is_initialized()
    rank = int(os.environ.get("RANK", 0)) if owned else dist.get_rank()
    size = int(os.environ.get("WORLD_SIZE", 1)) if owned else dist.get_world_size()
    local_rank, local_size = int(os.environ.get("LOCAL_RANK", rank)), int(os.environ.get("LOCAL_WORLD_SIZE", size))
    device = choose_device(wanted_device, local_rank, local_size)
    if owned:
        # Offloaded gradients are reduced on the host, so gloo is always there too.
        backend = "gloo"
        if device.type != "cpu":
            backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
        store = attempt_store(rank, size, timeout)
        dist.init_process_group(backend, rank=rank, world_size=size, store=store, timeout=timeout)
    patient, saving = (dist.new_group(backend="gloo", timeout=_PATIENCE) for _ in range(2))
    watched = dist.new_group(backend="gloo", timeout=timeout)  # a node that falls silent closes no socket
    watch = Watch(watched if size > 1 else None)
    finished = False
    try:
        with watch.watching():
            peers = World(size, device, 0, False, patient_group=patient)
            # Every rank must make the same plan, so each plans for the weakest.
            own = (memory_size(device, local_size), has_fast_bfloat16(device), compiler_lacks(device))
            memory, fast, lacks = zip(*peers.gather(own), strict=True)
            weakest = (min(memory), all(fast), next(filter(None, lacks), None))
            yield World(size, device, *weakest, rank, local_rank, local_size, patient, saving, watch)
        finished = True
    finally:
        # After an error, several ranks would wait here for collectives which the others never join.
        if finished or (size == 1 and device.type == "cpu"):
            for group in (None,) if owned else (patient, saving, watched):
                dist.destroy_process_group(group)
