"""The store through which the ranks find each other, and the network interface that they listen on."""

import contextlib
import functools
import os
import socket
import time
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist

from ftkit.runtime.failure import CRASH, Ending

_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_LOOPBACK = "127.0.0.1"


def _on_one_node(size: int) -> bool:
    return size == 1 or os.environ.get("LOCAL_WORLD_SIZE") == str(size)


@contextlib.contextmanager
def loopback_on_one_node(size: int) -> Iterator[None]:
    """Make the process groups that are created inside listen on the loopback interface, if all ranks are on this node.

    By default gloo and NCCL listen on the node's public address, and accept anyone. A variable that is set is obeyed.
    """
    unset = [name for name in _INTERFACE_VARIABLES if name not in os.environ] if _on_one_node(size) else []
    if unset:
        loopback = "lo0" if "lo0" in dict(socket.if_nameindex()).values() else "lo"
        os.environ.update(dict.fromkeys(unset, loopback))
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)


def attempt_store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Return the store for `init_process_group`, under a prefix that no earlier attempt or run has written to.

    A store outlives torchrun's restarts and a sweep's runs, so new ranks would find the addresses of old ones in it.
    """
    if size == 1:
        return dist.HashStore()
    try:
        store = dist.PrefixStore("ftkit", _shared_store(rank, size, timeout))
        return dist.PrefixStore(f"attempt/{_agree_on_attempt(store, rank, size, timeout)}", store)
    except (dist.DistStoreError, dist.DistNetworkError) as error:
        reason = str(error).partition("\n")[0]
        # No UserError: the usual cause is a node that was lost, and a restart cures that.
        message = f"error: Some of the {size} ranks did not start within parallel.timeout_minutes, or have ended"
        raise Ending(f"{message}.\n({reason})", CRASH) from error


def _agree_on_attempt(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """Return a name that is new, and the same on every rank.

    torchrun's restart count differs between nodes. So each rank draws a ticket that was never drawn before, and rank 0
    answers every ticket with its own.
    """
    attempt = ticket = str(store.add("tickets", 1))
    if rank:
        store.set(f"ticket/{rank}", ticket)
        attempt = store.get(f"answer/{ticket}").decode()
        store.add(f"joined/{attempt}", 1)
    else:
        deadline = time.monotonic() + timeout.total_seconds()
        while (missing := size - 1 - store.add(f"joined/{attempt}", 0)) > 0:
            if time.monotonic() > deadline:
                raise dist.DistStoreError(f"{missing} are missing")
            for other in range(1, size):
                store.set(f"answer/{store.get(f'ticket/{other}').decode()}", attempt)
            time.sleep(0.05)
    return attempt


def client_environment(size: int) -> dict[str, str]:
    """Return the variables with which a rank's child process joins the store that `attempt_store` has opened."""
    is_ours = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address = {"MASTER_ADDR": _LOOPBACK} if is_ours and _on_one_node(size) else {}
    return {"TORCHELASTIC_USE_AGENT_STORE": "True", **address}


def _shared_store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Connect to the store that torchrun hosts, or else to one that rank 0 hosts."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return next(dist.rendezvous("env://", rank, size, timeout=timeout))[0]
    port, is_local = int(os.environ["MASTER_PORT"]), _on_one_node(size)
    if rank == 0:
        _store_server(port, is_local)
    return dist.TCPStore(_LOOPBACK if is_local else os.environ["MASTER_ADDR"], port, timeout=timeout)


@functools.cache
def _store_server(port: int, loopback_only: bool) -> dist.Store:
    """Host a store for the rest of this process's life, since a rank may begin a sweep's next run before rank 0 does.

    A `TCPStore` listens on every interface, whichever host it is given, unless it is handed a socket.
    """
    listener = socket.create_server((_LOOPBACK, port)).detach() if loopback_only else None
    return dist.TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener)
