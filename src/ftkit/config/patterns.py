"""Refusing a regular expression that takes exponential time on a module's path, such as `(.*.*)*(.*)*X`.

Python's `re` has no time limit, and PEFT uses it on the patterns that an adapter stores. So the patterns are tried in a
small child process, which the operating system ends once one of them has used too much CPU time.
"""

import functools
import json
import re
import subprocess
import sys

from ftkit.errors import UserError

_CPU_SECONDS = 0.2  # for one pattern on all the paths below, where an ordinary one takes microseconds
_PATHS = (
    "model.layers.31.self_attn.q_proj",
    "model.layers.31.mlp.experts.gate_up_proj",
    "language_model.model.layers.47.feed_forward.shared_expert.down_proj",
    "model.vision_tower.vision_model.encoder.layers.26.self_attn.out_proj",
)
_TRY_EACH = """
import json, re, signal, sys
seconds, trials = json.load(sys.stdin)
for pattern, paths in trials:
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        [re.fullmatch(pattern, path) for path in paths]
    except re.error:
        pass
    print(flush=True)
"""


@functools.cache
def check_speed(key: str, patterns: tuple[str, ...], wrapper: str) -> None:
    """Refuse the first of a key's patterns that is too slow. `wrapper` is the expression that each is put into."""
    if not (repeating := [pattern for pattern in patterns if re.search(r"[*+{?]", pattern)]):
        return
    # A pattern may turn slow only after its own words have matched.
    trials = [(wrapper.format(each), (*_PATHS, re.sub(r"[^\w.]", "", each)[:40] + _PATHS[0])) for each in repeating]
    command = [sys.executable, "-I", "-S", "-c", _TRY_EACH]
    child = subprocess.run(command, input=json.dumps([_CPU_SECONDS, trials]), capture_output=True, text=True)
    if child.returncode and (done := child.stdout.count("\n")) < len(repeating):
        raise UserError(
            f"{key}: the regular expression {repeating[done][:200]} takes too long to match a module's path. "
            "Simplify it: a repeat inside a repeat, as in (.*)*, takes exponential time."
        )
