"""A summary of the trace that `profiler.enabled=true` writes."""

import json
import math
from collections import Counter
from pathlib import Path

_ON_THE_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_SHOWN = 20


def summarise_trace(file: Path, step_seconds: float) -> str:
    """Say in Markdown where one traced step spent its time: in which kernels, or on a CPU in which operations.

    `step_seconds` is the time of a step without the profiler, which slows the host and not the kernels.
    """
    events = [each for each in json.loads(file.read_text(errors="replace"))["traceEvents"] if each.get("ph") == "X"]
    kernels = [each for each in events if each.get("cat") in _ON_THE_GPU]
    operations = _outermost(
        [each for each in events if each.get("cat") == "cpu_op" and each["name"].startswith("aten::")]
    )
    if kernels:
        busy = sum(each["dur"] for each in kernels) / 1e6
        waits = sum(each.get("cat") == "cuda_runtime" and "Synchronize" in each["name"] for each in events)
        overview = (
            f"The GPU ran {len(kernels):,} kernels and copies in {1e3 * busy:.1f} ms, which is "
            f"{busy / step_seconds:.0%} of a step. The host called {len(operations):,} operations, and waited "
            f"{waits} times, the profiler's own waits included."
        )
    else:
        overview = f"The step called {len(operations):,} operations. The trace holds no kernel of a GPU."
    return f"{overview}\n\n{_table(kernels or operations)}"


def _outermost(events: list[dict]) -> list[dict]:
    """Leave out each event that lies inside another of its thread."""
    kept: list[dict] = []
    busy_until: dict[int, float] = {}  # by thread
    for event in sorted(events, key=lambda each: (each["ts"], -each["dur"])):
        if event["ts"] >= busy_until.get(event["tid"], -math.inf):
            busy_until[event["tid"]] = event["ts"] + event["dur"]
            kept.append(event)
    return kept


def _table(events: list[dict]) -> str:
    calls, microseconds = Counter(each["name"] for each in events), Counter[str]()
    for event in events:
        microseconds[event["name"]] += event["dur"]
    total = microseconds.total()
    rows = [
        f"| `{name[:100]}` | {calls[name]:,} | {spent / 1e3:.1f} | {spent / total:.0%} |"
        for name, spent in microseconds.most_common(_SHOWN)
    ]
    return "\n".join(["| Name | Calls | ms | Share |", "|---|---|---|---|", *rows])
