"""`ftkit eval`: an adapter's figures on a data set, and its base model's."""

import dataclasses
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from ftkit.data.prepare import Data
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from ftkit.inference.adaptation import read_adaptation
from ftkit.inference.examination import Examination
from ftkit.inference.likelihood import Likelihood, Scorer
from ftkit.inference.scored_data import prepare_scored_data
from ftkit.inference.settings import Settings
from ftkit.runtime import log
from ftkit.runtime.device import keep_freed_memory
from ftkit.runtime.world import join_world

_LARGEST_EXPONENT = 700  # that a float holds


@dataclass(frozen=True)
class Wishes:
    generate: bool = False
    base: bool = False
    wrong: Path | None = None
    max_new_tokens: int | None = None
    batch_size: int = 128


def evaluate_adapter(settings: Settings, wishes: Wishes) -> dict[str, float]:
    """The same on every rank. The base model's figures start with `base_`."""
    with join_world(settings.config.device, timedelta(minutes=settings.config.parallel.timeout_minutes)) as world:
        adaptation, tokenizer = read_adaptation(settings.folder, settings.config.model), load_tokenizer(settings.config)
        config, data = prepare_scored_data(settings, adaptation, tokenizer)
        settings = dataclasses.replace(settings, config=config)
        exam = Examination(settings, adaptation, world, data, tokenizer) if wishes.generate else None
        scorer = Scorer(settings, adaptation, world, data, tokenizer)
        keep_freed_memory(world.device)
        figures: dict[str, float] = {"examples": len(data.train)}
        margins: list[list[float]] = []
        for prefix in ("", "base_") if wishes.base else ("",):
            chosen, *rejected = scorer.score(_sides(data), with_adapter=not prefix)
            own = _token_figures(chosen)
            figures["tokens"] = sum(each.labels for each in chosen)
            if rejected:
                margins.append([a.log_probability - b.log_probability for a, b in zip(chosen, *rejected, strict=True)])
                own["preference_accuracy"] = _share([margin > 0 for margin in margins[-1]])
            if exam is not None:
                written = wishes.wrong if not prefix else None
                wrong = exam.wrong_answers(not prefix, chosen, wishes.max_new_tokens, wishes.batch_size, bool(written))
                own["exact_match"] = (len(exam.questions) - len(wrong)) / len(exam.questions)
                if written is not None and world.rank == 0:
                    _write_wrong(written, wrong)
            figures |= {prefix + name: value for name, value in own.items()}
        if len(margins) == 2:
            figures["reward_accuracy"] = _share([ours > theirs for ours, theirs in zip(*margins, strict=True)])
        return figures


def _sides(data: Data) -> list[Any]:
    return [data.train] if data.train_rejected is None else [data.train, data.train_rejected]


def _token_figures(examples: Sequence[Likelihood]) -> dict[str, float]:
    loss = -math.fsum(each.log_probability for each in examples) / max(1, sum(each.labels for each in examples))
    if not math.isfinite(loss):
        raise UserError("The loss is not finite. Check model.path, or try model.dtype=float32.")
    return {"loss": loss, "perplexity": math.exp(min(loss, _LARGEST_EXPONENT))}


def _share(flags: Sequence[bool]) -> float:
    return sum(flags) / len(flags)


def _write_wrong(file: Path, records: Sequence[dict[str, Any]]) -> None:
    try:
        with file.open("x", encoding="utf-8") as lines:
            lines.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    except OSError as error:  # the figures took long, and are still good
        log.warn(f"Cannot write the wrong answers to {file}: {error}")
    else:
        log.info(f"{len(records):,} wrong answers are in {file}")
