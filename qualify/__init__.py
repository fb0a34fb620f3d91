"""`make qualify`: checks and measures a machine, with no network. docs/gpu.md gives the method.

checks.py lists what is checked, and runner.py runs it. Those two import no ML library. The other modules hold the
checks' functions, each of which worker.py calls in a process of its own.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
