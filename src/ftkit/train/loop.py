"""The one training loop."""

import math
import time
from collections.abc import Mapping
from typing import Any

import torch

from ftkit.adapters.lora import trainable_parameters
from ftkit.config.manifest import Progress
from ftkit.data.example import Example, Examples
from ftkit.data.prepare import Data
from ftkit.errors import UserError
from ftkit.models.network import Network
from ftkit.objectives.objective import Objective
from ftkit.parallel.compilation import compiled_graphs
from ftkit.parallel.verification import verify_gradients
from ftkit.plan.plan import Plan
from ftkit.plan.workload import training_order
from ftkit.runtime import log
from ftkit.runtime.device import GIB, keep_freed_memory, matmul_rate
from ftkit.runtime.seeds import derive_seed
from ftkit.train.checkpointing import Checkpointer
from ftkit.train.compiling import CompileWatch
from ftkit.train.evaluation import evaluate
from ftkit.train.loading import check_data
from ftkit.train.optimizer import build_optimizer, scheduled_rate
from ftkit.train.profiling import profile_steps
from ftkit.train.reporting import Reporter
from ftkit.train.run import Run
from ftkit.train.state import TrainState
from ftkit.train.step import Stepper, StepResult
from ftkit.train.watching.watchers import Watchers


def train(run: Run, plan: Plan, network: Network, objective: Objective, data: Data, tokenizer: Any) -> None:
    config = run.config
    check_data(run, data)  # a recipe may have changed it since its own check
    stepper = Stepper(network.train(), objective, plan, run.meshes(plan.layout))
    optimizer = build_optimizer(stepper.parameters, config.optimizer, plan.optimizer, network)
    state = TrainState(network, dict(trainable_parameters(network)), optimizer, objective=objective)
    checkpoints = Checkpointer(run, plan, state, tokenizer)
    progress, order = state.progress, training_order(config, len(data.train))
    keep_freed_memory(run.world.device)
    peak_rate = sum(run.world.gather(matmul_rate(run.world.device, plan.dtype)))
    watch = CompileWatch(stepper, evaluates=bool(data.validation))
    reporter = Reporter(run.output, plan.steps, progress.step)
    watchers = Watchers(run, plan, network, data, tokenizer)

    def after_step(minutes_are_up: bool) -> None:
        due = progress.step == plan.steps or (config.eval.every_steps and progress.step % config.eval.every_steps == 0)
        if data.validation and due and progress.validated_step < progress.step:
            means = evaluate(stepper, data.validation, config.train.global_batch_size)
            with checkpoints.changing():
                _note_validation(progress, means["eval_loss"], config.checkpoint.keep_best)
                reporter.evaluation(progress.step, means)
        checkpoints.save_if_due(minutes_are_up)
        if due:
            watchers.sample(progress.step)

    profiler = profile_steps(config.profiler, run.output.folder, run.world.rank, max(0, plan.steps - progress.step))
    with watchers, checkpoints.saving(), reporter, profiler as step_profiler:
        watchers.begin(progress.step)
        after_step(minutes_are_up=False)  # the run may have been stopped between a step and its validation
        while progress.step < plan.steps:
            started = time.perf_counter()
            examples = {index: data.train[index] for index in order.take(progress.position)}
            # Dropout depends on the step, not on what was drawn before, so no random state needs saving.
            torch.manual_seed(derive_seed(config.seed, "dropout", progress.step, run.world.rank))
            result = stepper.gradients(examples, checkpoints.minutes_are_up, progress.position // order.epoch_size)
            if not result.finite:
                raise _not_finite(progress.step + 1, result, examples, data.train)
            if progress.step == 0:
                verify_gradients(network.model, network.towers)

            rate = scheduled_rate(config, plan, progress.step)
            with checkpoints.changing():
                state.update(result, rate, config.optimizer.max_grad_norm)
                progress.step += 1
                progress.position += len(examples)
                seconds = time.perf_counter() - started
                reporter.step(_metrics(progress.step, rate, result, list(examples.values()), seconds, peak_rate))
            step_profiler()
            after_step(minutes_are_up=result.vote)
            watch.check(progress.step)

    log.info(f"The adapter is in {run.output.folder / 'adapter'}")


def _note_validation(progress: Progress, loss: float, keep_best: bool) -> None:
    if not math.isfinite(loss):
        raise UserError(f"The validation loss after step {progress.step} is not finite. Lower optimizer.lr.")
    progress.validated_step = progress.step
    if keep_best and (progress.best_loss is None or loss < progress.best_loss):
        progress.best_step, progress.best_loss = progress.step, loss


def _metrics(
    step: int, rate: float, result: StepResult, examples: list[Example], seconds: float, peak_rate: float
) -> dict[str, float]:
    tokens = sum(len(side.input_ids) for example in examples for side in example.sides)
    return {
        "step": step,
        **result.means,
        "grad_norm": result.grad_norm,
        "lr": rate,
        "supervised_tokens": result.labels,
        "tokens": tokens,
        "computed_tokens": result.computed_tokens,
        "step_seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "mfu": result.flops / seconds / peak_rate,
        "peak_memory_gib": result.peak_memory / GIB,
        "compiled_graphs": compiled_graphs(),
    }


def _not_finite(step: int, result: StepResult, examples: Mapping[int, Example], source: Examples) -> UserError:
    what = "gradient" if math.isfinite(result.means["loss"]) else "loss"
    return UserError(
        f"The {what} of step {step} is not finite, so the run stopped before it could reach the weights. "
        f"Lower optimizer.lr, or look at the step's rows: {', '.join(map(source.origin, sorted(examples)))}."
    )
