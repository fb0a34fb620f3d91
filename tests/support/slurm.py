"""A real SLURM cluster of two nodes, inside a network namespace, with its own config, key and state."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.launching import activated, ip, launched
from tests.support.processes import wait_until

NODES = (socket.gethostname().partition(".")[0], "zsecond")  # the job script reaches the first one by its name
_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=20
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/linear
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=1
MessageTimeout=60
KillWait=60
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 Port=7001 CPUs=1
NodeName=zsecond NodeAddr=127.0.0.1 Port=7002 CPUs=1
PartitionName=plain Nodes=ALL PriorityTier=1 Default=YES
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Slurm:
    def __init__(self, prefix, config):
        self._prefix, self._config = prefix, config

    def __call__(self, *command, cwd=None, **variables):
        """Run one of SLURM's commands, and return its output."""
        environment = activated(SLURM_CONF=str(self._config), **variables)
        done = subprocess.run([*self._prefix, *map(str, command)], env=environment, cwd=cwd, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode().strip()

    def job(self, number):
        return dict(re.findall(r"(\w+)=(\S*)", self("scontrol", "show", "job", number)))


@contextlib.contextmanager
def slurm_cluster():
    """Start munge, the controller and the nodes. Nothing outside the namespace can reach them."""
    name = f"ftkit{os.getpid()}slurm"
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))) or not ip(f"netns add {name}"):
        pytest.skip("needs root, iproute2, and Debian's munge, slurmctld, slurmd and slurm-client")
    with contextlib.ExitStack() as stack:
        stack.callback(ip, f"netns delete {name}")
        # SLURM resolves no address unless the machine has one besides the loopback's.
        wires = "link add wire0 type veth peer name wire1"
        for command in ("link set lo up", wires, "addr add 10.77.1.1/24 dev wire0", "link set wire0 up"):
            assert ip(f"-n {name} {command}")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # a socket's path must be short
        config, key, prefix = folder / "slurm.conf", folder / "munge.key", ["ip", "netns", "exec", name]
        config.write_text(_CONFIG.format(host=NODES[0], folder=folder))
        # No plugin here uses cgroups, but slurmd would look for their file system unless it is told a version.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        key.touch(0o600)
        key.write_bytes(os.urandom(128))

        def start(name, ready, *command):
            log = folder / f"{name}.log"
            daemon = stack.enter_context(launched([*prefix, *command], log, {"SLURM_CONF": str(config)}))
            wait_until(lambda: daemon.poll() is not None or ready in log.read_text())
            assert daemon.poll() is None, log.read_text()

        files = [f"--{each}-file={folder}/munge.{each}" for each in ("key", "pid", "seed")]
        start("munged", "threads", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        start("slurmctld", "Running as primary", "slurmctld", "-D")
        for node in NODES:
            (folder / f"spool-{node}").mkdir()
            start(node, "started on", "slurmd", "-D", "-N", node)
        slurm = Slurm(prefix, config)
        wait_until(lambda: slurm("sinfo", "--noheader", "--partition=plain", "--format=%t %D") == "idle 2")
        yield slurm
