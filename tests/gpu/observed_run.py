"""`ftkit.run`, which also writes what each step cost the device: waits for it, and CUDA graphs recorded so far."""

import json
import sys
import warnings
from pathlib import Path

import torch
from torch._inductor import cudagraph_trees

from ftkit.cli.run import run_recipe
from ftkit.config.compose import compose
from ftkit.runtime import log
from ftkit.runtime.failure import run_and_exit
from ftkit.train import loop


def recorded_graphs():
    def count(nodes):
        return sum(1 + count(child for children in node.children.values() for child in children) for node in nodes)

    manager = cudagraph_trees.get_manager(torch.cuda.current_device(), create_if_none_exists=False)
    return count(manager.get_roots()) if manager else 0


def main():
    composed, steps = compose(sys.argv[1:]), []
    gradients, update = loop.Trainer.gradients, loop.Trainer.update

    def waits_in(function, *args, **kwargs):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            result = function(*args, **kwargs)
            torch.cuda.set_sync_debug_mode("default")
        return result, [f"{each.filename}:{each.lineno}" for each in caught if "called a synch" in str(each.message)]

    def observed_gradients(*args, **kwargs):
        result, waits = waits_in(gradients, *args, **kwargs)
        steps.append({"waits": waits, "recorded_graphs": recorded_graphs()})
        return result

    if composed.config.device == "cuda":
        loop.Trainer.gradients = observed_gradients
        loop.Trainer.update = lambda *args: steps[-1]["waits"].extend(waits_in(update, *args)[1])
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        run_recipe(composed)
    if log.is_rank_zero():
        skipped = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
        Path(composed.config.output_dir, "observed.json").write_text(json.dumps({"steps": steps, "skipped": skipped}))


if __name__ == "__main__":
    run_and_exit(main)
