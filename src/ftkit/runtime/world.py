"""Setting up the process group, and `World`, which describes it. One process is a world of one rank."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ftkit.runtime.device import choose_device, compiler_lacks, has_fast_bfloat16, memory_size
from ftkit.runtime.gloo_threads import wait_for_gloo_at_exit
from ftkit.runtime.messages import all_gather_values
from ftkit.runtime.monitor import RankMonitor
from ftkit.runtime.rendezvous import attempt_store, loopback_on_one_node

T = TypeVar("T")

# Downloading and tokenising take as long as they take. If a rank dies meanwhile, the monitor ends the wait.
_NO_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class World:
    """This rank's place among the run's ranks, and the hardware that all of them can count on."""

    size: int
    device: torch.device
    memory: int  # bytes, on the rank that has least
    fast_bfloat16: bool
    compiler_lacks: str | None = None  # what `torch.compile` needs and some rank does not have
    rank: int = 0
    local_rank: int = 0
    local_size: int = 1
    # A process group serves one thread: the main one, the one that writes a checkpoint, or the monitor's.
    no_timeout_group: Any = field(default=None, repr=False, compare=False)  # gloo, with no timeout to speak of
    saving_group: Any = field(default=None, repr=False, compare=False)
    monitor: RankMonitor = field(default_factory=RankMonitor, repr=False, compare=False)
    host_memory: float = math.inf  # bytes for each rank, on the node that has least; unknown for a planned machine
    elsewhere: bool = False  # it is only planned for, so the packages on this machine say nothing about it

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, which must be plain data (see `all_gather_values`).

        It waits for slow ranks without the collectives' timeout.
        """
        return [value] if self.size == 1 else all_gather_values(value, self.no_timeout_group)

    def barrier(self) -> None:
        """A barrier on the host, without the collectives' timeout."""
        self.all_gather(None)


@contextlib.contextmanager
def join_world(wanted_device: str, timeout: timedelta) -> Iterator[World]:
    """Join the ranks that torchrun started, or the process group that the caller has set up."""
    owned = not dist.is_initialized()
    rank = int(os.environ.get("RANK", 0)) if owned else dist.get_rank()
    size = int(os.environ.get("WORLD_SIZE", 1)) if owned else dist.get_world_size()
    wait_for_gloo_at_exit()
    with loopback_on_one_node(size), _joined(rank, size, owned, wanted_device, timeout) as world:
        yield world


@contextlib.contextmanager
def _joined(rank: int, size: int, owned: bool, wanted_device: str, timeout: timedelta) -> Iterator[World]:
    """Create the process groups, start the monitor, and yield the `World`.

    With `owned`, the default process group is created and destroyed here.
    """
    local_rank, local_size = int(os.environ.get("LOCAL_RANK", rank)), int(os.environ.get("LOCAL_WORLD_SIZE", size))
    device = choose_device(wanted_device, local_rank, local_size)
    if owned:
        # Offloaded gradients are reduced on the host, so gloo is always there too.
        backend = "gloo"
        if device.type != "cpu":
            backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
        store = attempt_store(rank, size, timeout)
        dist.init_process_group(backend, rank=rank, world_size=size, store=store, timeout=timeout)
    patient, saving = (dist.new_group(backend="gloo", timeout=_NO_TIMEOUT) for _ in range(2))
    monitored = dist.new_group(backend="gloo", timeout=timeout)  # a node that falls silent closes no socket
    monitor = RankMonitor(monitored if size > 1 else None, timeout.total_seconds())
    finished = False
    try:
        with monitor.running():
            _check_backend(device)
            peers = World(size, device, 0, False, no_timeout_group=patient)
            # Every rank must make the same plan, so each plans for the weakest.
            own = (memory_size(device, local_size), has_fast_bfloat16(device), compiler_lacks(device))
            memory, fast, lacks = zip(*peers.all_gather(own), strict=True)
            weakest = (min(memory), all(fast), next(filter(None, lacks), None))
            on_host = min(peers.all_gather(memory_size(torch.device("cpu"), local_size)))
            yield World(size, device, *weakest, rank, local_rank, local_size, patient, saving, monitor, on_host)
        finished = True
    finally:
        # After an error, several ranks would wait here for collectives which the others never join.
        if finished or (size == 1 and device.type == "cpu"):
            for group in (None,) if owned else (patient, saving, monitored):
                dist.destroy_process_group(group)


def _check_backend(device: torch.device) -> None:
    """Run one all-reduce on the device, and wait for its result.

    NCCL connects at its first collective. If it is broken, it fails here with its own error, before a download or the
    self-check, which would take the fault for its own.
    """
    dist.all_reduce(ranks := torch.ones(1, device=device))
    if (count := int(ranks.item())) != dist.get_world_size():
        raise RuntimeError(f"An all-reduce on {device} counted {count} of {dist.get_world_size()} ranks.")
