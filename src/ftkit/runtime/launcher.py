"""Start one node's ranks with torchrun's elastic agent, restart them after a failure, and pass their exit status on.

The torchrun command turns every status into 1, restarts the ranks after a user's mistake too, and gives up when the
node that hosts the rendezvous is replaced. So this module runs the same agent and rendezvous under its own policy.
"""

import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import psutil
import torch.distributed as dist
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.agent.server import WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler
from torch.distributed.elastic.utils.store import barrier

from ftkit.runtime import log
from ftkit.runtime.failure import CRASH, STOP_SIGNALS, USER_ERROR, stop_status

_POLL_SECONDS = 0.1
_RECONNECT_SECONDS = 2
_EXIT_BARRIER_SECONDS = 30
_STOP_STATUSES = {stop_status(number) for number in STOP_SIGNALS}
_USUAL_SENDERS = {
    -signal.SIGKILL: ", as the kernel does when the host or the container runs out of memory",
    -signal.SIGABRT: ", as NCCL's watchdog does when a collective has stalled",
    -signal.SIGBUS: ", as happens when /dev/shm is too small",
}


@dataclass(frozen=True)
class LaunchOptions:
    """The options of `ftkit launch`, which docs/launching.md describes."""

    nnodes: int
    nproc_per_node: int
    max_restarts: int
    stop_seconds: int
    join_seconds: int
    head_node: str | None
    head_port: int
    job_id: str
    node_address: str | None


def launch(options: LaunchOptions, python_arguments: Sequence[str]) -> int:
    """Run `python *python_arguments` as each of this node's ranks, and return the job's exit status.

    The agent runs in a thread, so that a signal is answered at once, also while torch waits for another node. That
    thread may still be waiting when this returns, so the caller must end the process with `os._exit`.
    """
    # By default the ranks share a store whose address the agents exchange only once, so a new node never learns it.
    # On one node that store would also listen on every interface.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    os.environ.pop("RANK", None)  # some schedulers set it for each node, which would silence this process's messages
    if options.nproc_per_node > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
    if "LOGLEVEL" not in os.environ:  # torchelastic's own variable
        logging.disable(logging.ERROR)  # the agent's reports repeat what the ranks and this module say
    received: list[int] = []
    for number in (*STOP_SIGNALS, signal.SIGQUIT):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: received.append(number))
    with tempfile.TemporaryDirectory(prefix="ftkit-launch-", ignore_cleanup_errors=True) as folder:
        node = _Node(options, python_arguments, folder)
        running = ThreadPoolExecutor(1).submit(node.run)
        while not received and not wait([running], _POLL_SECONDS).done:
            pass
        if not received:
            return running.result()
        node.stopping.set()
        _stop_ranks(received[0], options.stop_seconds)
        return stop_status(received[0])


class _Node:
    """This node's part of a job: one attempt after another, each with a rendezvous and a new set of ranks."""

    def __init__(self, options: LaunchOptions, python_arguments: Sequence[str], folder: str) -> None:
        self.options, self._arguments, self._folder = options, ("-u", *python_arguments), folder
        self._address = "127.0.0.1" if options.nnodes == 1 else options.node_address
        self.stopping = threading.Event()  # once set, no further attempt begins
        self._restarts = 0
        self._status = CRASH  # of the last attempt

    def run(self) -> int:
        """Take part in the job until it ends, and return its exit status. If the head node is lost, wait for it."""
        options = self.options
        while (handler := self._connect()) is not None:
            gc.collect()  # an earlier handler sends heartbeats for as long as it lives, and so holds this node's place
            try:
                return self._run_attempts(handler)
            except rendezvous.RendezvousClosedError:
                log.warn("Another node has given up on the job. Its log says why.")
                return self._status
            except rendezvous.RendezvousTimeoutError:
                break
            except (rendezvous.RendezvousConnectionError, dist.DistError):
                if options.nnodes == 1:
                    raise
                if self.stopping.wait(_RECONNECT_SECONDS) or not options.max_restarts:
                    return self._status
                log.warn(f"Lost the rendezvous at {options.head_node}. Waiting for the nodes to come back.")
        log.warn(
            f"The job's {options.nnodes} nodes did not meet at {options.head_node}:{options.head_port} within "
            f"{options.join_seconds} seconds. Check that all are running and can reach it, or raise --join-seconds."
        )
        return self._status

    def _connect(self) -> rendezvous.RendezvousHandler | None:
        """Connect to the rendezvous, or host it on the head node. Return None if it is not there in time."""
        options = self.options
        config: dict[str, Any] = {"join_timeout": options.join_seconds, "read_timeout": min(60, options.join_seconds)}
        endpoint = f"{options.head_node}:{options.head_port}"
        if options.nnodes == 1:
            endpoint, config["store_type"] = os.path.join(self._folder, "rendezvous"), "file"  # it opens no port
        elif options.node_address:
            config["is_host"] = options.node_address == options.head_node  # else torch goes by the host's name
        parameters = rendezvous.RendezvousParameters(
            "c10d", endpoint, options.job_id, options.nnodes, options.nnodes, self._address, **config
        )
        deadline = time.monotonic() + options.join_seconds
        while True:
            try:
                return get_rendezvous_handler(parameters)
            except rendezvous.RendezvousConnectionError as error:
                if time.monotonic() > deadline or self.stopping.wait(_RECONNECT_SECONDS):
                    log.warn(str(error.__cause__ or error).partition("\n")[0])
                    return None

    def _run_attempts(self, handler: rendezvous.RendezvousHandler) -> int:
        """Start the ranks, again after each failure that a restart can cure, and return the last exit status."""
        options = self.options
        spec = WorkerSpec(
            role="ftkit",
            local_world_size=options.nproc_per_node,
            rdzv_handler=handler,
            entrypoint=sys.executable,
            args=self._arguments,
            max_restarts=0,
            local_addr=self._address,
        )
        while not self.stopping.is_set():
            agent = LocalElasticAgent(spec, DefaultLogsSpecs(self._folder))
            result = agent.run()
            if result is None:
                raise rendezvous.RendezvousClosedError  # this node was one too many, and the job has ended
            if self.stopping.is_set():
                break
            self._status = _exit_status(result.failures)
            if not self._is_worth_a_restart():
                _leave(handler, agent.get_worker_group().store, options.nnodes, self._status)
                break
            self._restarts += 1
            meeting = f", once all {options.nnodes} nodes are there" * (options.nnodes > 1)
            log.info(f"Restart {self._restarts} of {options.max_restarts}{meeting}.")
        return self._status

    def _is_worth_a_restart(self) -> bool:
        if self._status in (0, USER_ERROR) or self._restarts >= self.options.max_restarts:
            return False
        # Ranks that stop though their launcher got no signal follow a rank on another node, which may be replaced.
        return self._status == CRASH or self.options.nnodes > 1


def _exit_status(failures: Mapping[int, ProcessFailure]) -> int:
    """Return one status for a node's failed ranks, and name those that a signal has killed.

    Once a rank has failed, the agent sends the others SIGTERM and later SIGKILL. Those deaths are no cause.
    """
    if not failures:
        return 0
    statuses = {failure.exitcode for failure in failures.values()}
    first = min(failure.timestamp for failure in failures.values())  # in whole seconds
    for rank, failure in failures.items():
        is_cause = failure.exitcode != -signal.SIGTERM or len(statuses) == 1
        if failure.exitcode < 0 and failure.timestamp <= first + 1 and is_cause:
            usually = _USUAL_SENDERS.get(failure.exitcode, "")
            log.warn(f"Rank {rank} on {socket.gethostname()} was killed by {failure.signal_name()}{usually}.")
    if USER_ERROR in statuses:
        return USER_ERROR
    return max(statuses & _STOP_STATUSES, default=CRASH)


def _leave(handler: rendezvous.RendezvousHandler, store: dist.Store | None, nnodes: int, status: int) -> None:
    """Close the rendezvous, so that no node waits for this one.

    After a failure, first let the other nodes' ranks end too, as the agent does after a success. Their launchers would
    otherwise see the head node vanish, and wait for its return.
    """
    with contextlib.suppress(rendezvous.RendezvousError, dist.DistError):
        handler.shutdown()
        if status != 0 and nnodes > 1:
            barrier(store, nnodes, "ftkit/exit", _EXIT_BARRIER_SECONDS)


def _stop_ranks(number: int, seconds: float) -> None:
    """Pass a signal on to the ranks, wait for them to save and exit, and kill those that take longer than `seconds`."""
    deadline = time.monotonic() + seconds
    signalled: set[int] = set()
    while ranks := _running_children():
        is_late = time.monotonic() > deadline
        for rank in ranks if is_late else ranks - signalled:
            with contextlib.suppress(OSError):  # it has just ended
                os.killpg(rank, signal.SIGKILL if is_late else number)  # the agent gives each rank a process group
        if is_late:
            log.warn(f"The ranks had not saved after {seconds} seconds, and were killed. Raise --stop-seconds.")
            return
        signalled |= ranks
        time.sleep(_POLL_SECONDS)


def _running_children() -> set[int]:
    running = set()
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.status() != psutil.STATUS_ZOMBIE:
                running.add(child.pid)
    return running
