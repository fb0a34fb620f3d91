"""How much a rank's resident memory grows while it loads a Scout-shaped model. Linux only.

    python benchmarks/loading_memory.py

The ranks run this file too, with the keys of a run.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ftkit.train.run import Run

LAYERS = 8
LAYOUTS = [(2, "parallel.dp_shard=2"), (4, "parallel.dp_shard=4"), (4, "parallel.tp=2")]
MIB = 2**20


def resident(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def measure(run: "Run") -> None:
    from ftkit.models.description import describe_model
    from ftkit.plan.workload import Workload
    from ftkit.train.loading import load_network
    from ftkit.train.selfcheck.checked_plan import checked_plan

    model = describe_model(run.config.model)
    plan = checked_plan(run, model, Workload(examples=16, mean_length=256, longest=256))
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = resident("VmRSS")
    load_network(run, model, plan)
    growth = max(run.world.all_gather(resident("VmHWM") - before))
    share, block = (
        count * plan.dtype.itemsize for count in (model.sizes.parameters / run.world.size, model.sizes.largest_block)
    )
    if run.world.rank == 0:
        layout = f"FSDP {plan.layout.dp_shard} × TP {plan.layout.tp}"
        print(f"| {layout} | {growth / MIB:,.0f} | {share / MIB:,.0f} | {(share + block) / MIB:,.0f} |", flush=True)


if __name__ == "__main__" and sys.argv[1:]:
    from ftkit.config.compose import compose
    from ftkit.train.run import start_run

    with start_run(compose(sys.argv[1:])) as started:
        measure(started)
elif __name__ == "__main__":
    from scout_shaped import save_model

    with tempfile.TemporaryDirectory() as scratch:
        keys = [
            f"model.path={save_model(Path(scratch) / 'model', LAYERS)}",
            "model.dtype=bfloat16",
        ]
        print("| Layout | Growth, MiB | 1/N of the weights | … plus one block |\n|---|---|---|---|", flush=True)
        for ranks, layout in LAYOUTS:
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
            command = [*torchrun, __file__, *keys, layout, "device=cpu", f"output_dir={scratch}/run"]
            if (done := subprocess.run(command, stderr=subprocess.PIPE, text=True)).returncode:
                sys.exit(done.stderr)
