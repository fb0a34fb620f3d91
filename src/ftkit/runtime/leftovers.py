"""Clearing what one run of a sweep would leave to the next."""

import contextlib
import ctypes
import gc
import platform
from pathlib import Path

import torch


def clear_leftovers() -> None:
    """Drop compiled graphs, return freed memory to the system, and reset the peak memory statistics."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    gc.collect()  # FSDP's hooks hold the model in cycles
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()
        with contextlib.suppress(RuntimeError):  # a run on the CPU has not started the device
            torch.accelerator.reset_peak_memory_stats()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # Linux then counts this process's peak from now
