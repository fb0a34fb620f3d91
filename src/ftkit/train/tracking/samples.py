"""Sample generations: the model's answers to a few fixed prompts at each validation, written to a file."""

import contextlib
import json
from typing import Any, NamedTuple

import numpy as np

from ftkit.checkpoint import folders
from ftkit.config.schema import Config
from ftkit.data.example import IGNORED, Example, Examples
from ftkit.data.model_limits import read_limits
from ftkit.generation.engine import Engine
from ftkit.generation.requests import Request
from ftkit.parallel.network import ParallelNetwork
from ftkit.plan.plan import Plan
from ftkit.runtime import log
from ftkit.runtime.hub import model_folder
from ftkit.train.run import Run
from ftkit.train.tracking.lines import SAMPLES_FILE, Line, read_samples

_OPENING = 64  # most tokens that serve as the prompt of a text which is trained from its start
_SEARCHED = 1000  # examples, beyond the number wanted


class Prompt(NamedTuple):
    """A prompt to answer. `origin` is its file and line, and `expected` the token ids of the row's own answer."""

    origin: str
    given: Example
    expected: list[int]


class Sampler:
    """Generates the samples and keeps their file. Every rank must make each call."""

    def __init__(self, run: Run, plan: Plan, network: ParallelNetwork, examples: Examples, tokenizer: Any) -> None:
        self.run, self.plan, self.network, self.tokenizer = run, plan, network, tokenizer
        wanted = run.config.samples.count or 0
        self.prompts = _choose_prompts(examples, wanted) if network.model.can_generate() else []
        if wanted and not self.prompts:
            why = "the first examples have no answer" if network.model.can_generate() else "the model cannot generate"
            log.warn(f"samples.count={wanted} gives no samples: {why}.")
        self._taken_at = 0

    def go_back_to(self, step: int) -> None:
        """Drop the samples after `step` from the file. A run that resumes in a new folder copies the earlier ones."""
        output, checkpoint = self.run.output, self.run.checkpoint
        kept: list[Line] = []
        if output.writes:
            if checkpoint is not None and checkpoint.folder.parent.name == "checkpoints":
                with contextlib.suppress(OSError):
                    kept = [line for line in read_samples(checkpoint.folder.parent.parent) if line["step"] <= step]
            file = output.folder / SAMPLES_FILE
            with output.writing():
                if _text(kept) != (file.read_bytes() if file.exists() else b""):
                    folders.aside(file).write_bytes(_text(kept))
                    folders.aside(file).replace(file)
        self._taken_at = self.run.world.all_gather(kept[-1]["step"] if kept else 0)[0]

    def take(self, step: int) -> None:
        """Answer the prompts greedily with the current weights, and append the answers to the file."""
        if not self.prompts or step <= self._taken_at:
            return
        self._taken_at, config, output = step, self.run.config, self.run.output
        positions, most = read_limits(config, self.tokenizer).positions, config.samples.max_new_tokens
        stops, requests = _stop_tokens(config, self.network, self.tokenizer, self.prompts), []
        for prompt in self.prompts:
            ids = prompt.given.input_ids.tolist()
            limit = most if positions is None else max(1, min(most, positions - len(ids)))
            requests.append(Request(ids, limit, lambda answer: answer[-1] in stops, prompt.given.images))
        answers = [each.tokens for each in Engine(self.network, self.run.world).generate(requests)]
        if output.writes:
            lines = [self._line(step, *pair) for pair in zip(self.prompts, answers, strict=True)]
            with output.writing(), open(output.folder / SAMPLES_FILE, "ab") as file:
                file.write(_text(lines))
            log.info(f"step {step}  sample  {lines[0]['answer'][:200]!r}")

    def _line(self, step: int, prompt: Prompt, answer: list[int]) -> Line:
        """Return one line of the file. Each image's tokens are shown as its checksum."""
        ids, shown, at = prompt.given.input_ids.tolist(), "", 0
        for image in prompt.given.images:
            shown, at = f"{shown}{self._decode(ids[at : image.start])}[image {image.digest % 2**24:06x}]", image.stop
        texts = {"expected": self._decode(prompt.expected), "answer": self._decode(answer)}
        return {"step": step, "origin": prompt.origin, "prompt": shown + self._decode(ids[at:]), **texts}

    def _decode(self, ids: list[int]) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        known = len(self.tokenizer)  # a model's table may have more rows, which some tokenizers refuse
        return str(self.tokenizer.decode([each for each in ids if each < known], clean_up_tokenization_spaces=False))


def _text(lines: list[Line]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def _choose_prompts(examples: Examples, count: int) -> list[Prompt]:
    """Return the first `count` different prompts among the examples."""
    found: dict[bytes, Prompt] = {}
    for index in range(min(len(examples), count + _SEARCHED)):
        if len(found) == count:
            break
        if parts := _split(examples[index]):
            found.setdefault(parts[0].keys.tobytes(), Prompt(examples.origin(index), *parts))
    return list(found.values())


def _split(example: Example) -> tuple[Example, list[int]] | None:
    """Split an example into the prompt before its first answer, and that answer. Return None if it has none."""
    trained = np.flatnonzero(example.labels[1:] != IGNORED) + 1
    if not len(trained):
        return None
    start = int(trained[0])
    stop = start + int((trained == np.arange(start, start + len(trained))).sum())
    if start == 1:
        start = min(_OPENING, stop // 2)
    images = tuple(image for image in example.images if image.start < start)
    if (start := max([start, *(image.stop for image in images)])) >= stop:
        return None
    given = Example(example.input_ids[:start].astype(np.int64), np.full(start, IGNORED), images=images)
    return given, example.input_ids[start:stop].tolist()


def _stop_tokens(config: Config, network: ParallelNetwork, tokenizer: Any, prompts: list[Prompt]) -> set[int]:
    """Return the ids that end an answer: the model's and the tokenizer's EOS, and the template's end of a turn."""
    own = network.model.config
    named = [getattr(each, "eos_token_id", None) for each in (own, own.get_text_config(), tokenizer)]
    with contextlib.suppress(OSError, ValueError, AttributeError):
        defaults = json.loads((model_folder(config.model) / "generation_config.json").read_bytes())
        named.append(defaults.get("eos_token_id"))
    # A template's end of a turn, which a base model does not list.
    special = {token for token, added in getattr(tokenizer, "added_tokens_decoder", {}).items() if added.special}
    named += special & {prompt.expected[-1] for prompt in prompts}
    return {token for each in named for token in (each if isinstance(each, list) else [each]) if type(token) is int}
