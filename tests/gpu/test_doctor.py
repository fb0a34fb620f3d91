import subprocess
import sys

import pytest


@pytest.mark.gpu
def test_every_check_passes_or_is_not_available():
    done = subprocess.run([sys.executable, "-m", "ftkit.cli.main", "doctor"], capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr[-6000:]
    assert "nccl" in done.stdout and "compile reduce-overhead   ok" in done.stdout
