"""The one training loop."""

import math
import time
from collections.abc import Mapping
from typing import Any

import torch

from ftkit.data.example import Example, Examples
from ftkit.data.prepare import Data
from ftkit.errors import UserError
from ftkit.models.network import Network
from ftkit.objectives.objective import Objective
from ftkit.objectives.sft import supervised_tokens
from ftkit.parallel.compilation import compiled_graphs
from ftkit.parallel.gradients import clip
from ftkit.parallel.verification import verify_gradients
from ftkit.plan.plan import Plan
from ftkit.plan.workload import training_order
from ftkit.runtime import log
from ftkit.runtime.device import GIB, keep_freed_memory, matmul_rate
from ftkit.runtime.seeds import derive_seed
from ftkit.train.compiling import CompileWatch
from ftkit.train.evaluation import evaluate
from ftkit.train.optimizer import build_optimizer, learning_rate
from ftkit.train.profiling import profile_steps
from ftkit.train.reporting import Reporter
from ftkit.train.run import Run
from ftkit.train.state import TrainState
from ftkit.train.step import Stepper, StepResult


def train(run: Run, plan: Plan, network: Network, objective: Objective, data: Data, tokenizer: Any) -> None:
    config = run.config
    stepper = Stepper(network.train(), objective, plan, run.meshes(plan.layout))
    state = TrainState(network, build_optimizer(stepper.parameters, config.optimizer, plan.optimizer))
    order = training_order(config, len(data.train))
    keep_freed_memory(run.world.device)
    peak_rate = sum(run.world.gather(matmul_rate(run.world.device, plan.dtype)))
    watch = CompileWatch(stepper, evaluates=bool(data.validation))
    run.output.begin(config, plan)

    profiler = profile_steps(config.profiler, run.output.folder, run.world.rank, plan.steps - state.step)
    with Reporter(run.output, plan.steps) as reporter, profiler as step_profiler:
        while state.step < plan.steps:
            started = time.perf_counter()
            examples = {index: data.train[index] for index in order.take(state.position)}
            # Dropout depends on the step, not on what was drawn before, so no random state needs saving.
            torch.manual_seed(derive_seed(config.seed, "dropout", state.step, run.world.rank))
            result = stepper.gradients(examples)
            if not result.finite:
                raise _not_finite(state.step + 1, result, examples, data.train)
            if state.step == 0:
                verify_gradients(network.model, network.towers)

            rate = learning_rate(
                config.optimizer.lr, config.lr_scheduler.name, state.step, plan.warmup_steps, plan.steps
            )
            for group in state.optimizer.param_groups:
                group["lr"] = rate
            if result.count:
                clip(stepper.parameters, result.grad_norm, config.optimizer.max_grad_norm)
                state.optimizer.step()
            else:
                log.warn(f"Step {state.step + 1} has nothing to learn from, and changes nothing.")
            state.optimizer.zero_grad()
            state.step += 1
            state.position += len(examples)
            seconds = time.perf_counter() - started
            reporter.step(_metrics(state.step, rate, result, list(examples.values()), seconds, peak_rate))
            step_profiler()

            due = state.step == plan.steps or (config.eval.every_steps and state.step % config.eval.every_steps == 0)
            if data.validation and due:
                means = evaluate(stepper, data.validation, config.train.global_batch_size)
                if not math.isfinite(means["eval_loss"]):
                    raise UserError(f"The validation loss after step {state.step} is not finite. Lower optimizer.lr.")
                reporter.evaluation(state.step, means)
            watch.check(state.step)

    run.output.save_adapter(network.model, config, tokenizer)
    log.info(f"The adapter is in {run.output.folder / 'adapter'}")


def _metrics(
    step: int, rate: float, result: StepResult, examples: list[Example], seconds: float, peak_rate: float
) -> dict[str, float]:
    tokens = sum(len(example.input_ids) for example in examples)
    return {
        "step": step,
        **result.means,
        "grad_norm": result.grad_norm,
        "lr": rate,
        "supervised_tokens": supervised_tokens(examples),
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
