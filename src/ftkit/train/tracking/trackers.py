"""The training loop's one interface to sample generations, TensorBoard and W&B."""

from types import TracebackType
from typing import Any

from ftkit.data.prepare import Data
from ftkit.parallel.network import ParallelNetwork
from ftkit.plan.plan import Plan
from ftkit.runtime import log
from ftkit.train.run import Run
from ftkit.train.tracking import wandb_link
from ftkit.train.tracking.samples import Sampler
from ftkit.train.tracking.tensorboard_log import TensorBoardLog


class Trackers:
    """A context manager for a run's trackers.

    Every rank must make each call. Leave it only once the final adapter is in its place, since W&B may upload it.
    """

    def __init__(self, run: Run, plan: Plan, network: ParallelNetwork, data: Data, tokenizer: Any) -> None:
        self.run, self.plan = run, plan
        self._sampler = Sampler(run, plan, network, data.validation or data.train, tokenizer)
        self._trackers: list[TensorBoardLog | wandb_link.WandbLink] = []

    def __enter__(self) -> "Trackers":
        return self

    def begin(self, step: int) -> None:
        """Start the trackers that are switched on. Call it once the run's folder has gone back to `step`."""
        run = self.run
        self._sampler.go_back_to(step)
        if not run.output.writes:
            return
        if run.config.tensorboard.enabled:
            self._trackers.append(TensorBoardLog(run.output.folder))
        if wandb_link.is_on(run.config.wandb):
            try:
                self._trackers.append(wandb_link.WandbLink(run, self.plan))
            except OSError as error:
                log.warn(f"The W&B client cannot be started, and the run goes on without it: {error}")
        elif not run.config.wandb.project and (earlier := wandb_link.earlier_run(run)):
            log.info(f"  The earlier steps are in W&B. To continue there, add wandb.project={earlier['project']}")

    def sample(self, step: int) -> None:
        self._sampler.take(step)

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        for tracker in self._trackers:
            tracker.close(finished=error is None)
