"""What the user sees: the settings and the plan at the start, then a bar or a line for each step."""

import functools
import json
from collections.abc import Mapping
from datetime import timedelta
from types import TracebackType
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from ftkit.config.schema import Config
from ftkit.plan.plan import Plan
from ftkit.runtime import log
from ftkit.runtime.device import GIB
from ftkit.runtime.world import World
from ftkit.train.output import Output

_MAIN_KEYS = (
    "recipe",
    "model.path",
    "dataset.path",
    "lora.rank",
    "lora.alpha",
    "lora.target_modules",
    "train.global_batch_size",
    "optimizer.lr",
    "lr_scheduler.name",
)
# The figures that a step's line shows if the step has them.
_BESIDE_THE_LOSS = {
    "reward": "reward {:.3f}",
    "completion_length": "length {:.0f}",
    "reward_margin": "margin {:.3f}",
    "reward_accuracy": "accuracy {:.0%}",
    "accuracy": "accuracy {:.0%}",
    "lr": "lr {:.2e}",
}


def show_settings(config: Config, origins: Mapping[str, str]) -> None:
    """Print the main keys, each with the preset or the file that set it."""
    keys = [key for key in _MAIN_KEYS if key != "dataset.path" or "dataset.mix" not in origins]
    values = {key: functools.reduce(getattr, key.split("."), config) for key in keys}
    log.table(("Setting", "Value", "From"), [(key, _shown(values[key]), origins.get(key, "default")) for key in keys])


def show_plan(plan: Plan, world: World) -> None:
    """Print what each `auto` became and why, and warn if the run may not fit."""
    degrees = [f"{name} {size}" for name, size in vars(plan.layout).items() if type(size) is int and size > 1]
    rows = [("ranks", f"{world.size} × {world.device.type}", ", ".join(degrees))]
    rows += [(key, _shown(value), reason) for key, value, reason in plan.choices]
    rows.append(("memory", f"about {plan.memory / GIB:.1f} GiB", f"of tensors; a rank has {world.memory / GIB:.1f}"))
    log.table(("Plan", "Choice", "Why"), rows)
    if plan.memory > world.memory:
        log.warn("The run may not fit. More ranks, parallel.tp, parallel.cp or a lower dataset.max_seq_len would help.")


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(str, value)) if len(str(value)) < 120 else f"{len(value)} names"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


class Reporter:
    """Writes steps and validations to `metrics.jsonl`, and shows them in a progress bar, or in a log as lines."""

    def __init__(self, output: Output, steps: int, done: int = 0) -> None:
        self.output, self.steps = output, steps
        self.pace: float | None = None  # seconds a step, smoothed
        columns = (BarColumn(bar_width=12), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
        self.bar = Progress(*columns, console=log.console, refresh_per_second=1, disable=not self._draws_bar())
        self.task = self.bar.add_task("starting", total=steps, completed=done)

    @staticmethod
    def _draws_bar() -> bool:
        return log.is_rank_zero() and log.console.is_terminal and not log.console.is_dumb_terminal

    def __enter__(self) -> "Reporter":
        self.bar.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self._draws_bar():
            self.bar.stop()

    def step(self, line: Mapping[str, Any], epochs: float = 0.0) -> None:
        """Append a step's line to `metrics.jsonl`, and show it with the epochs that are done and the time left."""
        self.output.append_metrics(line)
        self.pace = line["step_seconds"] if self.pace is None else 0.8 * self.pace + 0.2 * line["step_seconds"]
        left = timedelta(seconds=round(self.pace * (self.steps - line["step"])))
        others = "".join(f"{form.format(line[name])}  " for name, form in _BESIDE_THE_LOSS.items() if name in line)
        text = (
            f"loss {line['loss']:z.4f}  {others}epoch {epochs:.2f}  {line['tokens_per_second']:,.0f} tokens/s  "
            f"{line['peak_memory_gib']:.1f} GiB  {left} left"
        )
        if self._draws_bar():
            self.bar.update(self.task, completed=line["step"], description=text)
        else:
            log.info(f"step {line['step']}/{self.steps}  {text}")

    def evaluation(self, step: int, means: Mapping[str, float], best_step: int | None = None) -> None:
        self.output.append_metrics({"step": step, **means} | ({} if best_step is None else {"best_step": best_step}))
        log.info(f"step {step}  " + "  ".join(f"{name} {value:.4f}" for name, value in means.items()))
