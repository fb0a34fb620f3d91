"""Comparing an engine's replies with the trained model's: the prompts' tokens, the greedy answers, and stopping."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from ftkit.data.rows import excerpt
from ftkit.export.check.engine import Probe, Reply
from ftkit.generation.requests import Completion
from ftkit.generation.stopping import Stop

# Rounding swaps two tokens that are nearly as likely. It does not overturn one that has this much of the probability.
_CERTAIN = math.log(0.9)
_MOST_OVERTURNED = 0.25  # of the answers, since a router that chooses another expert can overturn a few


@dataclass(frozen=True)
class Precision:
    """How closely an export is to follow the trained model."""

    loss: str | None = None  # names the quantisation, or whatever else is expected to change some answers
    is_float32: bool = False  # whether both the files and the engine's arithmetic are

    def explains(self, gap: float) -> bool:
        """Return whether it can account for this mean difference of log-probabilities or logits."""
        return math.isfinite(gap) and (self.loss is not None or gap <= (0.02 if self.is_float32 else 0.25))


@dataclass
class Comparison:
    """The counts of one engine's check. `faults` has a sentence for each difference that fails it."""

    stop: Stop
    prompts: int = 0
    equal_prompts: int = 0
    answers: int = 0
    equal_answers: int = 0
    overturned: int = 0  # answers that part at a token of which the trained model was certain
    stopping: int = 0  # answers that the trained model ends by itself
    stopped: int = 0  # those of them that the engine ends too
    gaps: list[float] = field(default_factory=list)  # between the log-probabilities of the trained answers' tokens
    faults: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, pairs: Sequence[tuple[Probe, Reply]], stop: Stop, precision: Precision) -> "Comparison":
        """Compare them all. The answers of a lossy export, such as a quantised one, are counted and never fail it."""
        result = cls(stop)
        for probe, reply in pairs:
            if probe.forced is None:
                result._compare_prompt(probe, reply)
            result._compare_answer(probe, reply)
        if result.stopping > 1 and not result.stopped:
            result.faults.append(
                f"Stopping differs: it ends none of the {result.stopping} answers that the trained model ends."
            )
        if not precision.loss and result.overturned > max(1, _MOST_OVERTURNED * result.answers):
            result.faults.append(
                f"{result.overturned} of {result.answers} answers differ where the trained model is certain, which "
                "rounding does not explain."
            )
        if result.gaps and not precision.explains(gap := fmean(result.gaps)):
            result.faults.append(
                f"The log-probabilities of the trained answers differ by {gap:.2g} on average, which rounding does not "
                "explain."
            )
        return result

    def summary(self) -> str:
        parts = [f"{self.equal_prompts} of {self.prompts} prompts have the same tokens"]
        if self.answers:
            parts.append(f"{self.equal_answers} of {self.answers} greedy answers are the same")
        if self.stopping:
            parts.append(f"{self.stopped} of {self.stopping} answers stop when they should")
        if self.gaps:
            parts.append(f"log-probabilities differ by {fmean(self.gaps):.2g} on average")
        return ", ".join(parts)

    def _compare_prompt(self, probe: Probe, reply: Reply) -> None:
        ours, theirs = probe.tokens, reply.prompt_tokens
        self.prompts += 1
        if ours != theirs:
            at = next(
                (at for at, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]),
                min(len(ours), len(theirs)),
            )
            trained, served = (self.stop.tokenizer.convert_ids_to_tokens(each[at : at + 6]) for each in (ours, theirs))
            self.faults.append(
                f"The prompt's tokens differ for {probe.where}, from token {at}: {served}, and {trained} in training."
            )
        elif reply.prompt_length not in (None, len(ours)):
            self.faults.append(
                f"The prompt's tokens differ for {probe.where}: {reply.prompt_length}, and {len(ours)} in training."
            )
        else:
            self.equal_prompts += 1

    def _compare_answer(self, probe: Probe, reply: Reply) -> None:
        if reply.answer is None:
            return
        stop, answer = self.stop, reply.answer
        if (passed := self._passed_end(answer)) is not None:
            self.faults.append(f"Stopping differs: it goes on after {excerpt(passed)}, which ends a trained answer.")
        elif reply.stopped and not isinstance(answer, str) and self._stops_early(probe, answer):
            self.faults.append(
                f"Stopping differs: it stops at {excerpt(stop.decode(answer[-1:]))}, which ends no trained answer."
            )
        if probe.answer is None:
            return
        tokens = probe.answer.tokens
        served, trained = (
            _visible(answer if isinstance(answer, str) else stop.before(answer)),
            _visible(stop.before(tokens)),
        )
        self.gaps += _gaps(probe.answer, reply)
        self.answers += 1
        self.stopping += probe.answer.finished
        self.stopped += probe.answer.finished and reply.stopped
        if served == trained:
            self.equal_answers += 1
        else:
            parts_at = (
                at for at in range(len(tokens)) if not served.startswith(_visible(stop.before(tokens[: at + 1])))
            )
            self.overturned += probe.answer.log_probs[next(parts_at, -1)] > _CERTAIN

    def _stops_early(self, probe: Probe, answer: list[int]) -> bool:
        """Return whether an answer was ended by a token that belongs inside one.

        llama.cpp also stops at tokens that it knows by name, such as <|endoftext|>. That is harmless unless the trained
        model uses that token on the way to its own end.
        """
        if not answer or self.stop.reached(answer):
            return False
        is_used = probe.answer is not None and probe.answer.finished and answer[-1] in probe.answer.tokens
        return is_used or answer[-1] not in self.stop.hidden

    def _passed_end(self, answer: list[int] | str) -> str | None:
        """Return the end token or the closing text after which an answer goes on, if there is one."""
        stop = self.stop
        if isinstance(answer, str):  # a server leaves out the text that it stopped at
            ends = [
                *(stop.decode([token]) for token in stop.tokens & stop.tokenizer.added_tokens_decoder.keys()),
                stop.text,
            ]
            return next((each for each in ends if each and each in answer), None)
        passed = next((token for token in answer[:-1] if token in stop.tokens), None)
        if passed is not None:
            return stop.decode([passed])
        return stop.text if stop.text and stop.text in stop.decode(answer[:-1]) else None


def _gaps(trained: Completion, reply: Reply) -> Iterator[float]:
    """Yield how far each trained token's log-probability is off, up to and with the one at which the answers part.

    A small update, such as a DPO run's, changes few greedy answers, so these show its loss where the answers do not.
    """
    for token, ours, likeliest, served in zip(
        trained.tokens, trained.log_probs, reply.likeliest, reply.answer or (), strict=False
    ):
        yield abs(ours - likeliest.get(token, min(ours, *likeliest.values())))
        if served != token:
            return


def _visible(text: str) -> str:
    """Drop outer white space, which servers treat in their own ways, and the first bytes of a cut character."""
    return text.rstrip("\ufffd").strip()
