"""`ftkit plan`: whether and how a run fits, without weights or GPUs."""

import json
import math

from ftkit.cli.arguments import ConfigParser
from ftkit.config.compose import compose
from ftkit.errors import UserError

_EXAMPLE = "example:\n  ftkit plan model=llama4_scout --world-size 8 --device-memory 80"
_MOST_RANKS = 2**14


def main(argv: list[str]) -> None:
    parser = ConfigParser("ftkit plan", "Say whether and how a run fits. Give it the keys of the run.", _EXAMPLE)
    parser.add_argument("--world-size", type=int, metavar="N", help="ranks, on all nodes; default: this machine's")
    parser.add_argument("--device-memory", type=float, metavar="GIB", help="of one rank; default: this machine's")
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
    from ftkit.forecast.display import as_json, as_text
    from ftkit.forecast.forecast import forecast
    from ftkit.forecast.job import describe_job, imagined_world

    world = imagined_world(composed.config.device, size, memory)
    # A batch size that is given for each device depends on the number of ranks, which is known only now.
    config = compose(arguments.overrides, arguments.config, arguments.config_dir, world.size).config
    answer = forecast(describe_job(config, world))
    print(json.dumps(as_json(answer)) if arguments.json else as_text(answer))
