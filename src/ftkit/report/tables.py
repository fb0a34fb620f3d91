"""The page's text: each run's figures, the settings, and the samples."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from ftkit.report.runs import StoredRun
from ftkit.train.watching.lines import Line

COLUMNS = ("Steps", "Last loss", "Last validation loss", "Best validation loss", "Tokens/s", "Peak GiB", "Time")
_NONE = "—"
_MOST_PROMPTS, _EARLIER_ANSWERS, _LONGEST_TEXT = 32, 8, 4000


def figures(run: StoredRun) -> list[str]:
    """One for each of `COLUMNS`."""
    loss, held, speed, memory = map(run.values, ("loss", "eval_loss", "tokens_per_second", "peak_memory_gib"))
    steps = f"{run.last_step:,}"
    if run.planned_steps and run.planned_steps != run.last_step:
        steps += f" of {run.planned_steps:,}"
    minutes, seconds = divmod(round(sum(run.values("step_seconds"))), 60)
    return [
        steps,
        f"{loss[-1]:.4f}" if loss else _NONE,
        f"{held[-1]:.4f}" if held else _NONE,
        f"{min(held):.4f} at {run.metrics['eval_loss'].steps[held.index(min(held))]:,}" if held else _NONE,
        f"{statistics.median(speed):,.0f}" if speed else _NONE,
        f"{max(memory):.2f}" if memory else _NONE,
        f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if run.values("step_seconds") else _NONE,
    ]


def compare_settings(runs: Sequence[StoredRun]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The keys that differ, with each run's value; and those that are the same. A run with no config has no say."""
    differing, shared = {}, {}
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        values = {run.settings.get(key) for run in runs if run.settings}
        if len(values) > 1:
            differing[key] = [_cut(run.settings.get(key, _NONE)) for run in runs]
        else:
            shared[key] = _cut(str(values.pop()))
    return differing, shared


@dataclass
class Question:
    origin: str
    prompt: str
    expected: str
    answers: dict[int, list[Line]] = field(default_factory=dict)  # by the run's number, the newest first


def questions(runs: Sequence[StoredRun]) -> list[Question]:
    """Runs that were given the same prompt answer it side by side."""
    found: dict[tuple[str, str], Question] = {}
    for number, run in enumerate(runs):
        for line in run.samples:
            if (key := (line["prompt"], line["expected"])) not in found:
                prompt = _cut(line["prompt"][::-1])[::-1]  # its end is what the model answers
                found[key] = Question(line["origin"], prompt, _cut(line["expected"]))
            found[key].answers.setdefault(number, []).append({"step": line["step"], "text": _cut(line["answer"])})
    for question in found.values():
        for answers in question.answers.values():
            answers[:] = answers[:: -(1 + (len(answers) - 1) // (_EARLIER_ANSWERS + 1))]
    return list(found.values())[:_MOST_PROMPTS]


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…"
