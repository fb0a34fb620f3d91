"""The process of one check: `python -m qualify.worker MODULE.FUNCTION PACKAGES [ARGUMENT...]`.

The function takes a `Context` and the arguments, and returns the detail of a pass. PACKAGES are the modules that it
needs, with commas between them.
"""

import faulthandler
import importlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from qualify.context import Context, Failed, Skipped
from qualify.runner import DETAIL_FILE, SKIPPED


def _call(target: str, packages: str, *arguments: str) -> str:
    folder, shared, seconds = (os.environ[f"QUALIFY_{name}"] for name in ("FOLDER", "SHARED", "SECONDS"))
    context = Context(Path(folder), Path(shared), time.monotonic() + float(seconds))
    for package in filter(None, packages.split(",")):
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise Skipped(f"needs {package}: {error}") from error
    module, _, function = target.rpartition(".")
    return str(getattr(importlib.import_module(f"qualify.{module}"), function)(context, *arguments))


def main() -> int:
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # a time-out then shows where the check was
    try:
        detail, status = _call(*sys.argv[1:]), 0
    except Skipped as error:
        detail, status = str(error), SKIPPED
    except Failed as error:
        detail, status = str(error), 1
    except subprocess.CalledProcessError as error:
        # With no detail, the runner quotes the end of the command's output. A command that was killed printed no cause.
        if error.returncode < 0:
            print(f"The command was killed by {signal.Signals(-error.returncode).name}.")
        return 1
    Path(os.environ["QUALIFY_FOLDER"], DETAIL_FILE).write_text(detail, encoding="utf-8")
    return status


if __name__ == "__main__":
    sys.exit(main())
