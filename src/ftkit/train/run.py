"""The start of a run: joining its ranks, taking its folder and finding its checkpoint."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from ftkit.checkpoint.adapter_record import AdapterRecord
from ftkit.checkpoint.start_adapter import fitted_to_adapter
from ftkit.checkpoint.stored import Checkpoint
from ftkit.config.compose import Composed
from ftkit.config.schema import Config
from ftkit.parallel.mesh import Meshes, build_meshes
from ftkit.plan.plan import Layout
from ftkit.runtime import hub
from ftkit.runtime.world import World, join_world
from ftkit.train.claiming import claim_output
from ftkit.train.output import Output
from ftkit.train.resume.changes import HUB_COMMITS, refuse_changed_keys
from ftkit.train.resume.choose import find_checkpoint
from ftkit.train.same_config import check_same_config
from ftkit.train.tracking.checks import check_trackers


@dataclass(frozen=True)
class Run:
    """The config, the ranks and the folder of one run, and what it has learned of its inputs so far."""

    config: Config
    origins: Mapping[str, str]  # which preset, file or command line set each key
    world: World
    output: Output
    checkpoint: Checkpoint | None = None  # the one that the run continues from
    fingerprints: dict[str, dict[str, Any]] = field(default_factory=dict)  # of its inputs, as they are loaded
    self_check_failures: list[str] = field(default_factory=list)  # with their tracebacks
    _meshes: dict[Layout, Meshes] = field(default_factory=dict)
    record: AdapterRecord = field(default_factory=AdapterRecord)  # what the adapter will say of its training
    in_sweep: bool = False

    def meshes(self, layout: Layout) -> Meshes:
        """Return a layout's device meshes, built once, since each process group holds memory on an accelerator."""
        if layout not in self._meshes:
            self._meshes[layout] = build_meshes(layout, self.world.device.type, _timeout(self.config))
        return self._meshes[layout]


@contextlib.contextmanager
def start_run(composed: Composed) -> Iterator[Run]:
    """Join the ranks and lock the run's folder, for as long as the block lasts."""
    config = composed.config
    check_trackers(config)
    with join_world(config.device, _timeout(config)) as world, contextlib.ExitStack() as stack:
        check_same_config(config, world)
        composed = fitted_to_adapter(composed)
        config = composed.config
        output = stack.enter_context(claim_output(config, world))
        checkpoint = find_checkpoint(config, output.folder, world)
        if checkpoint is not None:
            refuse_changed_keys(composed, checkpoint)
        earlier = checkpoint.manifest.fingerprints.get(HUB_COMMITS, {}) if checkpoint else {}
        commits = stack.enter_context(hub.pinning(earlier))
        yield Run(
            config, composed.origins, world, output, checkpoint, {HUB_COMMITS: commits}, in_sweep=composed.in_sweep
        )


def _timeout(config: Config) -> timedelta:
    return timedelta(minutes=config.parallel.timeout_minutes)
