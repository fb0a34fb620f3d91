"""The figures of generated answers: each scorer's mean, the difference from the base model, and the files of rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ftkit.errors import UserError
from ftkit.evaluate.intervals import difference_estimate, score_estimate
from ftkit.scorers.scorer import Answer, Score, Scorer


@dataclass(frozen=True)
class Graded:
    """One model's answers, and each scorer's scores for them."""

    answers: Sequence[Answer]
    scores: dict[str, list[Score]]
    cut_off: int  # how many answers reached the limit on new tokens

    @classmethod
    def of(cls, answers: Sequence[Answer], cut_off: int, scorers: Sequence[Scorer]) -> "Graded":
        return cls(answers, {scorer.name: scorer(answers) for scorer in scorers}, cut_off)

    def figures(self) -> dict[str, float]:
        """Return each scorer's mean and interval, over the answers that it applies to."""
        figures: dict[str, float] = {}
        for name, scores in self.scores.items():
            applying = [
                (score, each.question.origin)
                for score, each in zip(scores, self.answers, strict=True)
                if score is not None
            ]
            if not applying:
                raise UserError(f"The scorer {name} gave None for every answer, so it has no mean.")
            figures |= score_estimate(*zip(*applying, strict=True)).named(name)
            if len(applying) < len(scores):
                figures[f"{name}_turns"] = len(applying)
        return figures | {"cut_off": self.cut_off}

    def differences(self, base: "Graded") -> dict[str, float]:
        """Return each scorer's mean gain over `base`, on the questions where it applies to both answers."""
        figures: dict[str, float] = {}
        rows = [each.question.origin for each in self.answers]
        for name, scores in self.scores.items():
            if pairs := [each for each in zip(scores, base.scores[name], rows, strict=True) if None not in each]:
                figures |= difference_estimate(*zip(*pairs, strict=True)).named(f"{name}_difference")
        return figures

    def predictions(self, base: "Graded | None") -> Iterator[dict[str, Any]]:
        """Yield a record for each answer, with its scores, and with the base model's if it answered too."""
        for place, answer in enumerate(self.answers):
            record = answer.record() | {name: scores[place] for name, scores in self.scores.items()}
            if base is not None:
                record["base_answer"] = base.answers[place].shown
                record |= {f"base_{name}": scores[place] for name, scores in base.scores.items()}
            yield record

    def wrong(self) -> list[dict[str, Any]]:
        """Return a record for each answer that the first scorer gives less than 1."""
        scores = next(iter(self.scores.values()))
        return [
            each.record() for each, score in zip(self.answers, scores, strict=True) if score is not None and score < 1
        ]
