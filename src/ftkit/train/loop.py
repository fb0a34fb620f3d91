"""The one training loop: steps, validations and checkpoints, for any objective."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ftkit.data.example import Example
from ftkit.data.prepare import Data
from ftkit.errors import NotFinite
from ftkit.generation.engine import Engine
from ftkit.parallel.compilation import compiled_graphs
from ftkit.parallel.verification import verify_gradients
from ftkit.plan.workload import training_order
from ftkit.runtime import log
from ftkit.runtime.device import GIB, keep_freed_memory, matmul_rate
from ftkit.runtime.seeds import derive_seed, seed_generators
from ftkit.train.checkpointing import Checkpointer
from ftkit.train.compiling import warm_up
from ftkit.train.metrics import Metrics
from ftkit.train.objective_check import refuse_own_parameters
from ftkit.train.profiling import profile_steps
from ftkit.train.reporting import Reporter
from ftkit.train.run import Run
from ftkit.train.schedule import scheduled_rate
from ftkit.train.selfcheck.checked_plan import SELF_CHECK_FILE
from ftkit.train.step import PackedStep, StepResult
from ftkit.train.step_logs import StepLogs
from ftkit.train.step_queue import StepQueue
from ftkit.train.tracking.trackers import Trackers
from ftkit.train.trainer import Trainer
from ftkit.train.validation import validation_means


def train(run: Run, trainer: Trainer, data: Data, tokenizer: Any, metrics: Metrics) -> None:
    """Train from `trainer.progress` to the end of the plan or of the patience, and publish the adapter.

    Every rank calls it.
    """
    plan, progress = trainer.plan, trainer.progress
    keep_freed_memory(run.world.device)
    loop = _Loop(
        run,
        trainer,
        data,
        StepQueue(trainer, data.train, training_order(run.config, len(data.train))),
        Checkpointer(run, trainer, tokenizer),
        Reporter(run.output, plan.steps, progress.step),
        Trackers(run, plan, trainer.network, data, tokenizer),
        metrics,
        StepLogs(run),
        peak_flops=sum(run.world.all_gather(matmul_rate(run.world.device, plan.dtype))),
    )
    recompiles = warm_up(trainer, evaluates=bool(data.validation))
    steps_left = max(0, plan.steps - progress.step)
    profiler = profile_steps(run.config.profiler, run.output.folder, run.world.rank, steps_left)
    with loop.trackers, loop.checkpoints.saving(), loop.reporter, profiler as step_profiler:
        if run.self_check_failures and run.output.writes:
            with run.output.writing():
                (run.output.folder / SELF_CHECK_FILE).write_text("\n".join(run.self_check_failures))
        loop.logs.go_back_to(progress.step)
        loop.trackers.begin(progress.step)
        loop.after_step(minutes_are_up=False)  # the run may have been stopped between a step and its validation
        while not loop.checkpoints.is_finished:
            result = loop.step()
            step_profiler()
            loop.after_step(minutes_are_up=result.checkpoint_due)
            recompiles.check(progress.step)
    if progress.step < plan.steps:
        log.info(
            f"Stopped early at step {progress.step}: {progress.validations_since_best} validations found no new best."
        )
    log.info(f"The adapter is in {run.output.folder / 'adapter'}")
    if progress.best_step is not None:
        log.info(f"The best one, of step {progress.best_step}, is in {run.output.folder / 'best'}")


@dataclass(frozen=True)
class _Loop:
    """The parts of a running loop, and what it does in one turn."""

    run: Run
    trainer: Trainer
    data: Data
    steps: StepQueue
    checkpoints: Checkpointer
    reporter: Reporter
    trackers: Trackers
    metrics: Metrics
    logs: StepLogs
    peak_flops: float  # a second, of all ranks together

    def step(self) -> StepResult:
        """Take the next rows, compute their gradients, update the adapter and report the step."""
        run, trainer, progress = self.run, self.trainer, self.trainer.progress
        started = time.perf_counter()
        rows, packed = self.steps.take(progress.position)
        # Dropout depends on the step, not on what was drawn before, so no random state needs saving.
        seed_generators(derive_seed(run.config.seed, "dropout", progress.step, run.world.rank), run.world.device)
        is_last = progress.step + 1 == trainer.plan.steps
        pack_next = None if is_last else partial(self.steps.pack_ahead, progress.position + len(rows))
        rate = scheduled_rate(run.config, trainer.plan, progress.step)
        for update in range(trainer.objective.updates_each_step - 1):
            self._check(result := trainer.gradients(packed), rows)
            with self.checkpoints.changing():
                if not update:
                    self.checkpoints.keep_last_step()
                trainer.update(result, rate)
        result = trainer.gradients(packed, self.checkpoints.minutes_are_up, meanwhile=pack_next)
        self._check(result, rows)

        with self.checkpoints.changing():
            trainer.update(result, rate)
            progress.step += 1
            progress.position += len(rows)
            self.logs.append(trainer.objective.step_records())
            line = self._metrics(packed, result, rate, time.perf_counter() - started)
            self.reporter.step(line, self.steps.epochs_at(progress.position))
        return result

    def after_step(self, minutes_are_up: bool) -> None:
        """Validate, save a checkpoint and generate samples, each if it is due."""
        progress, every = self.trainer.progress, self.run.config.eval.every_steps
        is_due = progress.step == self.trainer.plan.steps or (every and progress.step % every == 0)
        if progress.step == 0 or (is_due and progress.validated_step < progress.step):
            self._validate()
        self.checkpoints.save_if_due(minutes_are_up)
        if is_due:
            self.trackers.sample(progress.step)

    def _validate(self) -> None:
        """Report the objective's means on the validation data, if there is any, and note a new best step.

        Step 0 shows where the training starts from, and is never the best.
        """
        if not self.data.validation:
            return
        config, progress = self.run.config, self.trainer.progress
        means = validation_means(self.trainer, self.data, config.train.global_batch_size)
        if not math.isfinite(means["eval_loss"]):
            cure = "Lower optimizer.lr" if progress.step else "Check the model's weights, or raise model.dtype"
            raise NotFinite(f"The validation loss at step {progress.step} is not finite. {cure}.")
        scores, answers = self.metrics.measure(
            Engine(self.trainer.network, self.run.world), self.run.world, progress.step
        )
        means |= scores
        with self.checkpoints.changing():
            progress.validated_step = progress.step
            if config.keeps_best and progress.step > 0:
                self._note_best(means)
            self.logs.append({"answers": answers})
            self.reporter.evaluation(progress.step, means, progress.best_step if config.eval.select != "loss" else None)

    def _note_best(self, means: Mapping[str, float]) -> None:
        """Compare a validation with the best so far, by `eval.select`.

        A metric that applied to no answer is not best.
        """
        progress, name = self.trainer.progress, self.run.config.eval.select
        loss = means["eval_loss"] if name == "loss" else -means.get(f"eval_{name}", -math.inf)
        if loss < (math.inf if progress.best_loss is None else progress.best_loss):
            progress.best_step, progress.best_loss, progress.validations_since_best = progress.step, loss, 0
        else:
            progress.validations_since_best += 1

    def _check(self, result: StepResult, rows: Mapping[int, Example]) -> None:
        """Stop before a step that is not finite. After the first, check that exactly the adapter gets gradients."""
        network, step = self.trainer.network, self.trainer.progress.step + 1
        if not result.finite:
            what = "gradient" if math.isfinite(result.means["loss"]) else "loss"
            origins = ", ".join(map(self.data.train.origin, sorted(rows)))
            raise NotFinite(
                f"The {what} of step {step} is not finite, so the run stopped before it could reach the weights. "
                f"Lower optimizer.lr, or look at the step's rows: {origins}."
            )
        if step == 1:
            verify_gradients(network.trainable, network.towers)
            refuse_own_parameters(self.trainer.objective, network)  # it may have made one in its first call

    def _metrics(self, packed: PackedStep, result: StepResult, rate: float, seconds: float) -> dict[str, float]:
        """Return a step's line of `metrics.jsonl`."""
        figures = {"tokens": packed.tokens, **self.trainer.objective.step_figures()}
        return {
            "step": self.trainer.progress.step,
            **result.means,
            "grad_norm": result.grad_norm,
            "lr": rate,
            "supervised_tokens": result.labels,
            **figures,
            "computed_tokens": result.computed_tokens,
            "step_seconds": seconds,
            "tokens_per_second": figures["tokens"] / seconds,
            "mfu": result.flops / seconds / self.peak_flops,
            "peak_memory_gib": result.peak_memory / GIB,
            "compiled_graphs": compiled_graphs(),
        }
