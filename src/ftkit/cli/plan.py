"""`ftkit plan`: whether and how a run fits, without weights or GPUs."""

import json
import math

from ftkit.cli.arguments import ConfigParser
from ftkit.config.compose import compose
from ftkit.errors import UserError

_EXAMPLE = "example:\n  ftkit plan model=llama4_scout --world-size 8 --device-memory 80"
_MOST_RANKS = 2**14


def main(argv: list[str]) -> None:
    """Plan the run that the keys describe, and print the result."""
    parser = ConfigParser("ftkit plan", "Say whether and how a run fits. Give it the keys of the run.", _EXAMPLE)
    parser.add_argument("--world-size", type=int, metavar="N", help="ranks, on all nodes; default: this machine's")
    parser.add_argument("--device-memory", type=float, metavar="GIB", help="of one rank; default: this machine's")
    parser.add_argument("--longest", action="store_true", help="find the most tokens that one sequence may have")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments, composed = parser.parse_config(argv)
    size, memory = arguments.world_size, arguments.device_memory
    if size is not None and not 1 <= size <= _MOST_RANKS:
        raise UserError(f"--world-size {size} is not a number of ranks from 1 to {_MOST_RANKS:,}.")
    if memory is not None and not 0 < memory < math.inf:
        raise UserError(f"--device-memory {memory:g} is not a size. Give one rank's memory in GiB, such as 80.")
    if composed.origins.get("parallel.dp_replicate") == "parallel=hsdp":
        raise UserError("parallel=hsdp takes the nodes from torchrun. To plan it, add parallel.dp_replicate=NODES.")
    # torch comes in only now, so that help and mistakes in the config answer at once.
    from ftkit.checkpoint.start_adapter import fitted_to_adapter
    from ftkit.dry_run.display import as_json, as_text
    from ftkit.dry_run.job import describe_job, planned_world
    from ftkit.dry_run.longest import longest_that_fits
    from ftkit.dry_run.predict import dry_run

    world = planned_world(composed.config.device, size, memory)
    # A batch size that is given for each device depends on the number of ranks, which is known only now.
    config = fitted_to_adapter(compose(arguments.overrides, arguments.config, arguments.config_dir, world.size)).config
    job = describe_job(config, world)
    answer = dry_run(*longest_that_fits(job)) if arguments.longest else dry_run(job)
    print(json.dumps(as_json(answer, arguments.longest)) if arguments.json else as_text(answer, arguments.longest))
