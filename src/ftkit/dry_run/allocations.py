"""A log of the allocations and frees of a traced step, from which its peak memory is found."""

import itertools
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

Kind = Literal["weights", "adapters", "optimizer", "activations", "communication"]
KINDS: tuple[Kind, ...] = ("weights", "adapters", "optimizer", "activations", "communication")


@dataclass(eq=False)
class Allocation:
    """One tensor storage. What it is for often shows only later, so the peak is worked out at the end."""

    size: int = 0
    kind: Kind = "activations"
    on_host: bool = False  # offloaded from the device
    pinned: bool = False  # in page-locked host memory, which torch allocates in powers of two


class AllocationLog:
    """Tracks the storages of the tensors that it is shown, through weak references, until they are freed."""

    def __init__(self) -> None:
        self._live: dict[int, tuple[Allocation, weakref.ref[UntypedStorage]]] = {}
        self._changes: list[tuple[Allocation, int]] = []

    def record(self, tensor: Tensor) -> Allocation:
        """Start tracking a tensor's storage if it is new, and return its allocation. Views share one."""
        storage = (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).untyped_storage()
        if (key := id(storage)) not in self._live:
            self._live[key] = (Allocation(), weakref.ref(storage, partial(self._free, key)))
            self._set(self._live[key][0], storage.nbytes())
            # FSDP frees and refills gathered weights through this method, which is no operator that a mode could see.
            storage.resize_ = partial(self._resize, key)  # type: ignore[method-assign]
        return self._live[key][0]

    def label(self, tensors: Iterable[Tensor], kind: Kind, on_host: bool = False, pinned: bool = False) -> None:
        """Say what these tensors are for, and whether a real run would keep them on the host."""
        for entry in map(self.record, tensors):
            entry.kind, entry.on_host, entry.pinned = kind, on_host, pinned

    def alive(self) -> set[Allocation]:
        return {entry for entry, _ in self._live.values()}

    def record_scratch(self, size: int) -> None:
        """Record memory that one operator allocates and frees again."""
        self._set(entry := Allocation(), size)
        self._set(entry, 0)

    def now(self) -> int:
        """Return the current position in the log, for `growth_since`."""
        return len(self._changes)

    def growth_since(self, moment: int) -> int:
        """Return the most bytes that were in use since `moment`, beyond those in use then."""
        return max(itertools.accumulate((size for _, size in self._changes[moment:]), initial=0))

    def reset_peak(self) -> None:
        """Forget the history, and keep the live allocations."""
        self._changes = [(entry, entry.size) for entry in self.alive()]

    def peak(self, on_host: bool = False) -> dict[Kind, int]:
        """Return the bytes of each kind at the moment when their sum is greatest, on the device or on the host."""
        changes = [(entry, _allocated(entry, size)) for entry, size in self._changes if entry.on_host == on_host]
        held: Counter[Kind] = Counter()
        total, most, at_most = 0, 0, dict(held)
        for entry, size in changes:
            held[entry.kind] += size
            if (total := total + size) > most:
                most, at_most = total, dict(held)
        return {kind: at_most.get(kind, 0) for kind in KINDS}

    def _set(self, entry: Allocation, size: int) -> None:
        self._changes.append((entry, size - entry.size))
        entry.size = size

    def _free(self, key: int, _: object) -> None:
        self._set(self._live.pop(key)[0], 0)

    def _resize(self, key: int, size: int) -> None:
        entry, reference = self._live[key]
        UntypedStorage.resize_(reference(), size)  # type: ignore[arg-type]
        entry.kind = "communication"
        self._set(entry, size)


def _allocated(entry: Allocation, change: int) -> int:
    """Return what an allocation (positive) or a free (negative) of so many bytes does to the memory in use."""
    if not entry.pinned or not change:
        return change
    rounded = 1 << (abs(change) - 1).bit_length()
    return rounded if change > 0 else -rounded
