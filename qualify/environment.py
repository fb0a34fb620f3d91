"""The first check: what this machine has, and whether ftkit supports those versions."""

import dataclasses
import json
import platform

import torch

from qualify.context import MACHINE_FILE, Context, Machine, expect
from qualify.requirements import installed_version, project_requirements

_ALSO_SHOWN = ("triton", "trl", "bitsandbytes", "flash-attn", "liger-kernel")


def describe(context: Context) -> str:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus:
        gpu = torch.cuda.get_device_properties(0)
        machine = Machine(gpus, gpu.name, gpu.total_memory / 2**30)
        devices = f"{gpus} × {gpu.name} ({machine.gpu_gib:.0f} GiB, CUDA {torch.version.cuda})"
    else:
        machine, devices = Machine(0, "", 0), "no GPU"
    (context.shared / MACHINE_FILE).write_text(json.dumps(dataclasses.asdict(machine)))

    required = project_requirements()
    versions = {name: installed_version(name) for name in (*(each.name for each in required), *_ALSO_SHOWN)}
    detail = (
        f"{devices}, Python {platform.python_version()}, torch {torch.__version__}\n\n"
        f"Installed: {', '.join(f'{name} {version}' for name, version in versions.items() if version)}.\n\n"
        f"Missing: {', '.join(name for name, version in versions.items() if not version) or 'nothing'}."
    )
    unsupported = [
        f"{each}, not {version}"
        for each in required
        if (version := versions[each.name]) and not each.specifier.contains(version, prereleases=True)
    ]
    expect(not unsupported, f"ftkit needs {'; '.join(unsupported)}. See `make offline-wheels`.\n\n{detail}")
    return detail
