"""Wheels for a machine with no network: `make offline-wheels` gathers them, and `make qualify` uses them there.

Each folder in `wheels/` is a set, with a `requirements.txt` that says what it is to provide.
"""

import argparse
import importlib.metadata
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from qualify import ROOT
from qualify.requirements import is_met, project_requirements

FOLDER = ROOT / "wheels"
LARGEST_SET = 50 * 2**20
# Too large to carry, and on any machine that trains. What only they need is left out with them.
_ON_THE_MACHINE = {"torch", "numpy", "pandas", "pyarrow", "pillow"}
_NOT_NEEDED = {"wandb", "hf-xet"}  # they are imported only to talk to a server
_FOR_THE_CHECKS = ("pytest", "pytest-timeout", "hypothesis", "trl")
_LIGER = "liger-kernel==0.8.5"  # for the peer; it installs only beside Triton, so it is not in constraints.txt


def with_dependencies(wanted: Iterable[Requirement], find: Callable[[Requirement], Distribution | None]) -> list[str]:
    """Pin `wanted` and all that they need, as `NAME==VERSION`.

    `find` gives the package that serves a requirement. Where it gives None, that package's own needs are left out too.
    """
    waiting, seen, pins = list(wanted), set(), set()
    while waiting:
        if (requirement := waiting.pop()) in seen or (package := find(requirement)) is None:
            continue
        seen.add(requirement)
        pins.add(f"{canonicalize_name(package.name)}=={package.version}")
        extras = [{"extra": extra} for extra in ("", *requirement.extras)]
        needs = map(Requirement, package.requires or [])
        waiting += [each for each in needs if not each.marker or any(map(each.marker.evaluate, extras))]
    return sorted(pins)


def missing_here(folder: Path) -> list[str]:
    """The packages of a set that this Python lacks, or has in a version that will not do."""
    wheels = {parse_wheel_filename(file.name)[0]: file for file in folder.glob("*.whl")}

    def find(requirement: Requirement) -> Distribution | None:
        if is_met(requirement) or (file := wheels.get(canonicalize_name(requirement.name))) is None:
            return None
        return next(iter(importlib.metadata.distributions(path=[str(file)])))

    return with_dependencies(map(Requirement, (folder / "requirements.txt").read_text().splitlines()), find)


def unpack_missing() -> Path:
    """Unpack what is missing into a folder of its own, and return it for PYTHONPATH. The environment stays as it is."""
    site = FOLDER / f"unpacked-{sys.implementation.cache_tag}"
    sys.path.insert(0, str(site))  # what an earlier run unpacked counts, so the sets can arrive one by one
    for folder in sorted(listing.parent for listing in FOLDER.glob("*/requirements.txt")):
        if missing := missing_here(folder):
            print(f"Unpacking from {folder}: {' '.join(missing)}", flush=True)
            options = ["--no-index", f"--find-links={folder}", f"--target={site}", "--upgrade", "--no-compile"]
            _pip("install", *options, *missing)
    return site


def _worth_carrying(requirement: Requirement) -> Distribution | None:
    name = canonicalize_name(requirement.name)
    return None if name in _ON_THE_MACHINE | _NOT_NEEDED else importlib.metadata.distribution(name)


def gather(folder: Path, wanted: list[Requirement], uninstalled: list[str], pythons: list[str], machine: str) -> None:
    """Fill `folder` with Linux wheels of `wanted` and all that they need, in the versions that are installed here.

    `uninstalled` are pins of further packages, which come without their needs.
    """
    pins = [*with_dependencies(wanted, _worth_carrying), *uninstalled]
    platforms = [f"manylinux_2_{minor}_{machine}" for minor in range(28, 16, -1)] + [f"manylinux2014_{machine}"]
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as built:
        _pip("wheel", f"--wheel-dir={built}", *pins)  # Hydra's parser is published as source only
        for python in pythons:
            target = [f"--python-version={python}", *(f"--platform={each}" for each in platforms)]
            _pip("download", "--only-binary=:all:", f"--find-links={built}", f"--dest={folder}", *target, *pins)
    lines = [*map(str, wanted), *(Requirement(pin).name for pin in uninstalled)]
    (folder / "requirements.txt").write_text("\n".join(lines) + "\n")
    size = sum(file.stat().st_size for file in folder.iterdir())
    print(f"{folder}: {len(pins)} packages for Python {' and '.join(pythons)}, {size / 2**20:.1f} MiB", flush=True)
    if size >= LARGEST_SET:
        sys.exit(f"A set must stay under {LARGEST_SET // 2**20} MiB. Name one version of Python, as in PYTHONS=3.12.")


def _pip(command: str, *words: str) -> None:
    options = ["--quiet", "--no-deps", "--disable-pip-version-check"]
    if subprocess.run([sys.executable, "-m", "pip", command, *options, *words]).returncode:
        hint = " Were the wheels gathered for this version of Python?" if command == "install" else ""
        sys.exit(f"pip {command} failed.{hint}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m qualify.wheels", description=__doc__)
    pythons = sorted({"{}.{}".format(*sys.version_info), "3.12"})
    parser.add_argument("--python", nargs="+", default=pythons, help="the other machine's version, or several")
    parser.add_argument("--machine", default=platform.machine(), help="its processor: x86_64 or aarch64")
    arguments = parser.parse_args()
    core = [*project_requirements(), *map(Requirement, _FOR_THE_CHECKS)]
    gather(FOLDER / "core", core, [_LIGER], arguments.python, arguments.machine)
    gather(FOLDER / "bitsandbytes", project_requirements("qlora"), [], arguments.python, arguments.machine)


if __name__ == "__main__":
    main()
