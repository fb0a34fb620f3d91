"""When each tensor's memory is taken and given back, and what it is for."""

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
class Entry:
    """One storage. Its purpose often shows only later, so the peak is worked out at the end."""

    size: int = 0
    kind: Kind = "activations"
    on_host: bool = False  # offloaded from the device
    resident: bool = False  # there through every step but the first, which is the one that is traced


class Ledger:
    def __init__(self) -> None:
        self._live: dict[int, tuple[Entry, weakref.ref[UntypedStorage]]] = {}
        self._changes: list[tuple[Entry, int]] = []

    def note(self, tensor: Tensor) -> Entry:
        """The entry of a tensor's storage, which views share."""
        storage = (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).untyped_storage()
        if (key := id(storage)) not in self._live:
            self._live[key] = (Entry(), weakref.ref(storage, partial(self._free, key)))
            self._set(self._live[key][0], storage.nbytes())
            # FSDP frees and refills gathered weights through this method, which is no operator that a mode could see.
            storage.resize_ = partial(self._resize, key)  # type: ignore[method-assign]
        return self._live[key][0]

    def label(self, tensors: Iterable[Tensor], kind: Kind, on_host: bool = False, resident: bool = False) -> None:
        for entry in map(self.note, tensors):
            entry.kind, entry.on_host, entry.resident = kind, on_host, resident

    def alive(self) -> set[Entry]:
        return {entry for entry, _ in self._live.values()}

    def borrow(self, size: int) -> None:
        """Memory that one operator takes and gives back."""
        self._set(entry := Entry(), size)
        self._set(entry, 0)

    def now(self) -> int:
        return len(self._changes)

    def growth_since(self, moment: int) -> int:
        """At its greatest."""
        return max(itertools.accumulate((size for _, size in self._changes[moment:]), initial=0))

    def forget_the_past(self) -> None:
        self._changes = [(entry, entry.size) for entry in self.alive()]

    def peak(self, on_host: bool = False) -> dict[Kind, int]:
        """Bytes of each kind at the moment when their sum is greatest."""
        changes = [(entry, size) for entry, size in self._changes if entry.on_host == on_host]
        changes.sort(key=lambda change: not change[0].resident)
        held: Counter[Kind] = Counter()
        total, most, at_most = 0, 0, dict(held)
        for entry, size in changes:
            held[entry.kind] += size
            if (total := total + size) > most:
                most, at_most = total, dict(held)
        return {kind: at_most.get(kind, 0) for kind in KINDS}

    def _set(self, entry: Entry, size: int) -> None:
        self._changes.append((entry, size - entry.size))
        entry.size = size

    def _free(self, key: int, _: object) -> None:
        self._set(self._live.pop(key)[0], 0)

    def _resize(self, key: int, size: int) -> None:
        entry, reference = self._live[key]
        UntypedStorage.resize_(reference(), size)  # type: ignore[arg-type]
        entry.kind = "communication"
        self._set(entry, size)
