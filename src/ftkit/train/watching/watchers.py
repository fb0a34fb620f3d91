"""All that watches a run, as the loop sees it."""

from types import TracebackType
from typing import Any

from ftkit.data.prepare import Data
from ftkit.models.network import Network
from ftkit.plan.plan import Plan
from ftkit.runtime import log
from ftkit.train.run import Run
from ftkit.train.watching import wandb_link
from ftkit.train.watching.samples import Sampler
from ftkit.train.watching.tensorboard_log import TensorBoardLog


class Watchers:
    """Every rank must make each call. Leave it only once the final adapter is in its place."""

    def __init__(self, run: Run, plan: Plan, network: Network, data: Data, tokenizer: Any) -> None:
        self.run, self.plan = run, plan
        # Ranks must agree on whether they sample, and WANDB_MODE may differ between nodes.
        self._wandb = run.world.gather(wandb_link.is_on(run.config.wandb))[0]
        tracked = self._wandb or run.config.tensorboard.enabled
        self._sampler = Sampler(run, plan, network, data.validation or data.train, tokenizer, tracked)
        self._trackers: list[TensorBoardLog | wandb_link.WandbLink] = []

    def __enter__(self) -> "Watchers":
        return self

    def begin(self, step: int) -> None:
        """Once the run's folder has gone back to `step`."""
        run = self.run
        self._sampler.go_back_to(step)
        if not run.output.writes:
            return
        if run.config.tensorboard.enabled:
            self._trackers.append(TensorBoardLog(run.output.folder))
        if self._wandb:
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
