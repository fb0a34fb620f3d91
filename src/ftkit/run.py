"""`torchrun -m ftkit.run KEY=VALUE…`, or `python -m ftkit.run` for one process."""

import sys

from ftkit.cli.run import main
from ftkit.runtime.failure import run_and_exit

if __name__ == "__main__":
    run_and_exit(lambda: main(sys.argv[1:]))
