"""The key-value store in which the ranks of one attempt find each other."""

import time
from datetime import timedelta

import torch.distributed as dist

from ftkit.errors import UserError


def attempt_store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """A part of torchrun's store that no earlier attempt has written to.

    torchrun keeps its store across restarts, where new ranks would find the addresses of dead ones. Its restart count
    cannot name the attempt, since it differs between nodes. So each rank draws a ticket that was never drawn before,
    and rank 0 answers every ticket with its own.
    """
    if size == 1:
        return dist.HashStore()
    store = dist.PrefixStore("ftkit", next(dist.rendezvous("env://", rank, size, timeout=timeout))[0])
    attempt = ticket = str(store.add("tickets", 1))
    if rank:
        store.set(f"ticket/{rank}", ticket)
        attempt = store.get(f"answer/{ticket}").decode()
        store.add(f"joined/{attempt}", 1)
    else:
        deadline = time.monotonic() + timeout.total_seconds()
        while (missing := size - 1 - store.add(f"joined/{attempt}", 0)) > 0:
            if time.monotonic() > deadline:
                raise UserError(f"{missing} of {size} ranks did not start within parallel.timeout_minutes.")
            for other in range(1, size):
                store.set(f"answer/{store.get(f'ticket/{other}').decode()}", attempt)
            time.sleep(0.05)
    return dist.PrefixStore(f"attempt/{attempt}", store)
