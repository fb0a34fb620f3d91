"""What a recipe is handed: the config, the ranks and the folder of one run."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from ftkit.checkpoint.stored import Checkpoint
from ftkit.config.compose import Composed
from ftkit.config.schema import Config
from ftkit.parallel.mesh import Meshes, build_meshes
from ftkit.plan.plan import Layout
from ftkit.runtime.world import World, join_world
from ftkit.train.claiming import claim_output
from ftkit.train.output import Output
from ftkit.train.resuming import find_checkpoint
from ftkit.train.watching.checks import check_trackers


@dataclass(frozen=True)
class Run:
    config: Config
    origins: Mapping[str, str]  # which preset, file or command line set each key
    world: World
    output: Output
    checkpoint: Checkpoint | None = None  # the one that the run continues from
    fingerprints: dict[str, dict[str, Any]] = field(default_factory=dict)  # of its inputs, as they are loaded
    _meshes: dict[Layout, Meshes] = field(default_factory=dict)

    def meshes(self, layout: Layout) -> Meshes:
        """Built once, since each process group holds memory on an accelerator."""
        if layout not in self._meshes:
            self._meshes[layout] = build_meshes(layout, self.world.device.type, _timeout(self.config))
        return self._meshes[layout]


@contextlib.contextmanager
def start_run(composed: Composed) -> Iterator[Run]:
    config = composed.config
    check_trackers(config)
    with join_world(config.device, _timeout(config)) as world, claim_output(config, world) as output:
        yield Run(config, composed.origins, world, output, find_checkpoint(config, output.folder, world))


def _timeout(config: Config) -> timedelta:
    return timedelta(minutes=config.parallel.timeout_minutes)
