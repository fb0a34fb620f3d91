"""Which device a rank computes on, and the few things that differ between kinds of device."""

import contextlib
import ctypes
import functools
import importlib.util
import math
import os
import platform
import resource
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from ftkit.errors import UserError

GIB = 2**30


def _cpu_multiplies_bfloat16() -> bool:
    if platform.machine().lower() in ("aarch64", "arm64"):
        return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return torch.cpu._is_avx512_bf16_supported()


CPU_MULTIPLIES_BFLOAT16 = _cpu_multiplies_bfloat16()
_standing_in = False


def acts_as_cpu(device: torch.device) -> bool:
    """Return whether to take the CPU's code path, which a dry run for an accelerator does not."""
    return device.type == "cpu" and not _standing_in


@contextlib.contextmanager
def cpu_as_accelerator() -> Iterator[None]:
    """Have the CPU take the accelerator's code paths inside the block, for a trace on fake tensors.

    Fake tensors cannot be on a device that this build of torch lacks.
    """
    global _standing_in
    _standing_in = True
    try:
        yield
    finally:
        _standing_in = False


def matmul_dtype(operand: torch.Tensor) -> torch.dtype:
    """Return the dtype to multiply `operand` in: its own, or float32 on a CPU without bfloat16 instructions.

    There, torch's bfloat16 matmul is 7 to 70 times slower than one on upcast operands.
    """
    emulated = operand.dtype == torch.bfloat16 and acts_as_cpu(operand.device) and not CPU_MULTIPLIES_BFLOAT16
    return torch.float32 if emulated else operand.dtype


def accelerator_count() -> int:
    """Return the number of accelerators that can train. Apple's GPUs cannot, since they have no collectives."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return 0 if accelerator is None or accelerator.type == "mps" else torch.accelerator.device_count()


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"CPU ({platform.machine()})"
    return str(torch.get_device_module(device).get_device_name(device))


def choose_device(wanted: str, local_rank: int, local_size: int) -> torch.device:
    """Return this rank's device for the `device` key, and make it the current one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    present = ["cpu"] if accelerator is None or not accelerator_count() else [accelerator.type, "cpu"]
    kind = present[0] if wanted == "auto" else wanted
    if kind not in present:
        raise UserError(f"device={wanted} is not available here. Choose from: auto, {', '.join(present)}.")
    if kind == "cpu":
        _share_cores(local_size)
        return torch.device("cpu")
    if local_size > (count := torch.accelerator.device_count()):
        raise UserError(f"This node runs {local_size} ranks and has {count} {kind} devices. Lower --nproc_per_node.")
    torch.accelerator.set_device_index(local_rank)
    return torch.device(kind, local_rank)


def _share_cores(local_size: int) -> None:
    """Divide the cores among this node's CPU ranks. torchrun gives each one thread, which idles most of a CPU."""
    if local_size > 1 and os.environ.get("OMP_NUM_THREADS") == "1":
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(max(1, min(usable, psutil.cpu_count(logical=False) or usable) // local_size))


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return CPU_MULTIPLIES_BFLOAT16 if device.type == "cpu" else True


def compiler_lacks(device: torch.device) -> str | None:
    """Return the name of what `torch.compile` needs for this device and cannot find, or None."""
    if device.type != "cpu" and importlib.util.find_spec("triton") is None:
        return "Triton"
    # Triton builds its launchers with a C compiler, and the CPU's kernels are C++.
    variable, names = ("CXX", ("g++", "clang++")) if device.type == "cpu" else ("CC", ("gcc", "clang"))
    found = any(map(shutil.which, [os.environ[variable]] if variable in os.environ else names))
    return None if found else "a C++ compiler"


def memory_size(device: torch.device, local_size: int) -> int:
    """Return the bytes of memory that one rank may count on: a whole accelerator's, or its share of the host's."""
    if device.type != "cpu":
        return int(torch.get_device_module(device).get_device_properties(device).total_memory)
    limit = Path("/sys/fs/cgroup/memory.max")
    container = limit.read_text().strip() if limit.exists() else "max"
    return min(psutil.virtual_memory().total, int(container) if container.isdigit() else sys.maxsize) // local_size


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that this process has held: allocated on an accelerator, or resident on the host."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would count the peak of the process that started this one
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def keep_freed_memory(device: torch.device) -> None:
    """Have glibc keep freed memory on a CPU run. Otherwise each new large tensor pays a page fault every 4 KiB."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 * 2**20)
        libc.mallopt(trim_threshold, GIB)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a host tensor to the device without a synchronisation, through pinned memory."""
    if device.type in ("cuda", "xpu"):
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@functools.cache
def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Measure the device's FLOP/s in a large matmul, as the best of a few tries."""
    side = 768 if device.type == "cpu" else 8192
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    matrix = matrix.to(matmul_dtype(matrix))
    fastest = math.inf
    for _ in range(6):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        fastest = min(fastest, time.perf_counter() - started)
    return 2 * side**3 / fastest
