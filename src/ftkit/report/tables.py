"""The report's tables: a summary of each run, the settings that differ, and the sample generations."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from ftkit.report.runs import StoredRun
from ftkit.train.tracking.lines import Line

SUMMARY_COLUMNS = ("Steps", "Last loss", "Last validation loss", "Best validation loss", "Tokens/s", "Peak GiB", "Time")
_MISSING = "—"
_MAX_PROMPTS = 32
_MAX_ANSWERS_PER_RUN = 9  # to one prompt
_MAX_CHARACTERS = 4000  # of one cell


def summary_row(run: StoredRun) -> list[str]:
    """Format a run's cells of the summary table, one for each of `SUMMARY_COLUMNS`."""
    losses, speeds, memory, times = (
        run.series(metric).values for metric in ("loss", "tokens_per_second", "peak_memory_gib", "step_seconds")
    )
    steps = f"{run.last_step:,}"
    if run.planned_steps and run.planned_steps != run.last_step:
        steps += f" of {run.planned_steps:,}"
    last_eval_loss = best_eval_loss = _MISSING
    if (validation := run.series("eval_loss")).values:
        last_eval_loss = f"{validation.values[-1]:.4f}"
    if trained := [(loss, step) for loss, step in zip(validation.values, validation.steps, strict=True) if step]:
        best_eval_loss = "{:.4f} at {:,}".format(*min(trained))
    minutes, seconds = divmod(round(sum(times)), 60)
    return [
        steps,
        f"{losses[-1]:.4f}" if losses else _MISSING,
        last_eval_loss,
        best_eval_loss,
        f"{statistics.median(speeds):,.0f}" if speeds else _MISSING,
        f"{max(memory):.2f}" if memory else _MISSING,
        f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if times else _MISSING,
    ]


def compare_settings(runs: Sequence[StoredRun]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Split the config's keys into those that differ, with each run's value, and those that all runs share.

    A run whose config could not be read does not make a key differ.
    """
    differing, shared = {}, {}
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        values = {run.settings.get(key) for run in runs if run.settings}
        if len(values) > 1:
            differing[key] = [_keep_start(run.settings.get(key, _MISSING)) for run in runs]
        else:
            shared[key] = _keep_start(str(values.pop()))
    return differing, shared


@dataclass
class SampleGroup:
    """One prompt, with the answers that the runs generated for it."""

    origin: str  # the file and row
    prompt: str
    expected: str
    answers: dict[int, list[Line]] = field(default_factory=dict)  # by the run's index: `step` and `text`, newest first


def group_samples(runs: Sequence[StoredRun]) -> list[SampleGroup]:
    """Group the runs' sample generations by prompt, so that their answers stand side by side.

    Of many answers from one run, it keeps the newest and evenly spaced earlier ones.
    """
    groups: dict[tuple[str, str], SampleGroup] = {}
    for index, run in enumerate(runs):
        for line in run.samples:
            key = (line["prompt"], line["expected"])
            if key not in groups:
                # The end of a prompt is what the model answers.
                groups[key] = SampleGroup(line["origin"], _keep_end(line["prompt"]), _keep_start(line["expected"]))
            answer = {"step": line["step"], "text": _keep_start(line["answer"]), "scores": line.get("scores", "")}
            groups[key].answers.setdefault(index, []).append(answer)
    for group in groups.values():
        for index, answers in group.answers.items():
            stride = math.ceil(len(answers) / _MAX_ANSWERS_PER_RUN)
            group.answers[index] = answers[::-stride]
    return list(groups.values())[:_MAX_PROMPTS]


def best_and_worst(run: StoredRun) -> list[Line]:
    """Return the best and the worst answer of the newest step, and of evenly spaced earlier ones."""
    steps = sorted({line["step"] for line in run.best_and_worst}, reverse=True)
    shown = set(steps[:: max(1, math.ceil(len(steps) / _MAX_ANSWERS_PER_RUN))])
    lines = sorted((line for line in run.best_and_worst if line["step"] in shown), key=lambda line: -line["step"])
    return [line | {"prompt": _keep_end(line["prompt"]), "answer": _keep_start(line["answer"])} for line in lines]


def _keep_start(text: str) -> str:
    return text if len(text) <= _MAX_CHARACTERS else text[:_MAX_CHARACTERS] + "…"


def _keep_end(text: str) -> str:
    return text if len(text) <= _MAX_CHARACTERS else "…" + text[-_MAX_CHARACTERS:]
