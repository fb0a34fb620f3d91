"""Telling a stalled run from a crashed one, and saying where each rank stands.

When one rank hangs, it is the healthy ranks that fail: their collective times out, or NCCL's watchdog aborts them. So
the monitor records every rank's stack shortly before that timeout, and reports it if the run then fails.
"""

import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Sequence

_FRAMES_SHOWN = 4
_RANKS_NAMED = 8
_last_heartbeat = time.monotonic()


def heartbeat() -> None:
    """Note that this rank is still working. The training loop calls it for each micro-batch."""
    global _last_heartbeat
    _last_heartbeat = time.monotonic()


def seconds_since_heartbeat() -> float:
    return time.monotonic() - _last_heartbeat


def main_thread_stack() -> str:
    """Format the innermost calls of this process's main thread."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    calls = traceback.extract_stack(frame, _FRAMES_SHOWN)
    return "\n".join(f"  {call.filename}:{call.lineno} in {call.name}" for call in calls)


def describe_stacks(stacks: Sequence[str]) -> str:
    """Say where each rank's main thread stands, given one stack for each rank. The smallest group comes first."""
    ranks_by_stack = defaultdict(list)
    for rank, stack in enumerate(stacks):
        ranks_by_stack[stack].append(rank)
    groups = sorted(ranks_by_stack.items(), key=lambda group: len(group[1]))
    return "\n".join(f"{name_ranks(ranks).capitalize()} stood at:\n{stack}" for stack, ranks in groups)


def name_ranks(ranks: Sequence[int]) -> str:
    """Return "rank 3", or "ranks 0, 1, 2". A long list is cut short."""
    more = f" and {len(ranks) - _RANKS_NAMED} more" if len(ranks) > _RANKS_NAMED else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_RANKS_NAMED]))}{more}"
