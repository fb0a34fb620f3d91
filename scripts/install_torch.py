"""Installs the build of torch that suits this machine: CUDA where there is an NVIDIA GPU, else the small CPU one."""

import importlib.metadata
import platform
import shutil
import subprocess
import sys

CPU_BUILDS = "https://download.pytorch.org/whl/cpu"


def has_gpu() -> bool:
    return (
        bool(shutil.which("nvidia-smi")) and subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0
    )


def installed() -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name="torch")), None)


def pip(*arguments: str, silent: bool = False) -> bool:
    command = [sys.executable, "-m", "pip", "install", "--quiet", *arguments]
    return subprocess.run(command, capture_output=silent).returncode == 0


def main(requirement: str) -> None:
    version = requirement.partition("==")[2]
    # On Linux the default build is the CUDA one. Elsewhere there is only one.
    wants_cpu_build = platform.system() == "Linux" and not has_gpu()
    if installed() == (f"{version}+cpu" if wants_cpu_build else version):
        return
    if not wants_cpu_build:
        # `===` passes over a CPU build of the same version.
        sys.exit(0 if pip(f"torch==={version}") else 1)
    # pip's own configuration may offer the CPU build, as on a machine behind a mirror.
    if pip(f"{requirement}+cpu", silent=True) or pip(f"{requirement}+cpu", "--extra-index-url", CPU_BUILDS):
        return
    print("The CPU build of torch is out of reach. Taking the default one, which is larger.", file=sys.stderr)
    sys.exit(0 if pip(requirement) else 1)


if __name__ == "__main__":
    main(sys.argv[1])
