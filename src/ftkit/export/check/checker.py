"""`Checker`: asks the trained model and each engine the same few prompts, prints the agreement, and may refuse."""

import dataclasses
import gc
from collections.abc import Sequence

import torch

from ftkit.checkpoint.merged.adaptation import Adaptation
from ftkit.data.model_limits import read_limits
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from ftkit.evaluate.settings import Settings
from ftkit.evaluate.trained_model import open_trained_model
from ftkit.export.check.comparison import Comparison
from ftkit.export.check.engine import Engine, EngineFailed, Probe
from ftkit.export.check.probes import Probes
from ftkit.generation.requests import Request, SamplingOptions
from ftkit.generation.stopping import Stop, end_of_turn, stop_of
from ftkit.models.description import ModelDescription
from ftkit.runtime import log
from ftkit.runtime.device import GIB, choose_device, memory_size

_MOST_MEMORY = 0.6  # of the device's, for the weights
_KEEP = "Nothing was written. --no-check writes the files all the same."


def generates(model: ModelDescription) -> bool:
    """Return whether it is a causal language model, and no masked one, classifier or reward model."""
    return not (model.bidirectional or model.classifies)


class Checker:
    """Made before the export, so that a mistake in `dataset.path` shows at once. Then `run` checks the files."""

    def __init__(self, settings: Settings, adaptation: Adaptation, enabled: bool) -> None:
        # `model.dtype` is for the files. The comparison would show a fault of the fast path, as the self-check does.
        model = dataclasses.replace(settings.config.model, dtype="auto")
        train = dataclasses.replace(settings.config.train, self_check="off")
        settings = dataclasses.replace(settings, config=dataclasses.replace(settings.config, model=model, train=train))
        self._settings = settings
        self._description, self._enabled = adaptation.adapted, enabled
        self._stop: Stop | None = None
        self._named: list[Probe] = []
        if enabled and generates(self._description) and (tokenizer := load_tokenizer(settings.config)):
            self._stop = stop_of(settings.config, tokenizer, settings.folder)
        if any(settings.origins.get(f"dataset.{key}") for key in ("path", "mix")):
            if self._stop is None:
                log.warn("dataset.path has no effect, since there is no check.")
            else:
                self._named = self._probes(self._stop).from_named_data()

    def run(self, engines: Sequence[Engine], lossy: str | None) -> list[str]:
        """Check the export in each engine that is installed, and return the results as sentences.

        `lossy` names the quantisation or whatever else is expected to change some answers. It raises a `UserError` if
        an engine gives other tokens or stops otherwise, or if none of them can run the export.
        """
        if (stop := self._stop) is None:
            cause = "there is no tokenizer" if generates(self._description) else "the model generates nothing"
            log.info(f"The export is unchecked, since {cause}." if self._enabled else "The export is unchecked.")
            return []
        installed = [each for each in engines if each.start is not None]
        for engine in (each for each in engines if each.start is None):
            (log.info if installed else log.warn)(
                f"The export is unchecked in {engine.name}, which is not on the PATH. {engine.install}."
            )
        if not installed:
            return []
        probes, results, failures = self._answered_probes(stop), [], []
        for engine in installed:
            try:
                results += self._check(engine, probes, stop, lossy)
            except EngineFailed as error:
                failures.append(f"{engine.name} cannot run the export: {error}")
        if failures and not results:
            raise UserError("\n".join([*failures, _KEEP]))
        for failure in failures:
            log.warn(failure)
        return results

    def _check(self, engine: Engine, probes: Sequence[Probe], stop: Stop, lossy: str | None) -> list[str]:
        assert engine.start is not None
        try:
            with engine.start(stop.tokenizer) as ask:
                pairs = [(probe, reply) for probe in probes if (reply := ask(probe)) is not None]
        except (KeyError, IndexError) as error:
            raise EngineFailed(f"its answer lacks {error}. Install a newer release.") from error
        if not pairs:
            log.warn(f"The export is unchecked in {engine.name}, which can be asked none of the prompts.")
            return []
        comparison = Comparison.of(pairs, stop, lossy is not None)
        result = f"In {engine.name}, {comparison.summary()}."
        if lossy and comparison.answers:
            changed = 1 - comparison.equal_answers / comparison.answers
            result += f" With {lossy}, {changed:.0%} of the answers changed."
        log.info(result)
        if comparison.faults:
            faults = list(dict.fromkeys(comparison.faults))[:3]
            raise UserError("\n".join([f"The export fails its check in {engine.name}.", *faults, _KEEP]))
        return [result]

    def _probes(self, stop: Stop) -> Probes:
        settings = self._settings
        # Rows may hold the adapter's new tokens.
        model = dataclasses.replace(settings.config.model, vocab_size=self._description.sizes.vocabulary)
        return Probes(dataclasses.replace(settings, config=dataclasses.replace(settings.config, model=model)), stop)

    def _answered_probes(self, stop: Stop) -> list[Probe]:
        """Return the probes, with the trained model's answers if it fits this machine."""
        maker, config = self._probes(stop), self._settings.config
        probes = self._named or maker.from_run()
        origin = config.dataset.path if self._named else "the run's data"
        if not probes:
            probes, origin = maker.built_in(), "ftkit, since the run's data is not at hand (dataset.path names some)"
        limits, vocabulary = read_limits(config, stop.tokenizer), self._description.sizes.vocabulary
        longest = limits.positions if limits.positions and limits.learned_positions else float("inf")
        # The model cannot be asked what is too long for it, or has a token without an embedding.
        fitting = [
            each
            for each in probes
            if len(each.tokens) + each.max_new_tokens <= longest and max(each.tokens) < vocabulary
        ]
        others = [*(each for each in probes if each not in fitting), *maker.of_the_template()]
        end = (
            end_of_turn(stop.tokenizer, config.dataset.chat_template_kwargs)[0]
            if self._settings.trained_on.has_chats
            else stop.tokenizer.eos_token_id
        )
        if end is not None and probes:
            others.append(dataclasses.replace(probes[0], forced=end, max_new_tokens=2))

        device = choose_device(config.device, 0, 1)
        size = self._description.sizes.parameters * (4 if device.type == "cpu" else 2)
        if size > _MOST_MEMORY * (memory := memory_size(device, 1)):
            log.warn(
                f"The answers are unchecked: the model takes {size / GIB:.1f} GiB of the {memory / GIB:.1f} GiB here. "
                "Only the prompts' tokens and stopping are checked. `ftkit eval --server` scores the served model."
            )
            return [*fitting, *others]
        log.info(
            f"Checking it on {len(probes)} prompts from {origin}. That loads the whole model, "
            f"{size / GIB:.2f} GiB on the {device.type.upper()}; --no-check leaves it out."
        )
        try:
            return [*self._with_answers(fitting, stop), *others]
        except UserError as error:
            log.warn(f"The answers are unchecked, since the trained model cannot generate here: {error}")
            return [*fitting, *others]

    def _with_answers(self, probes: Sequence[Probe], stop: Stop) -> list[Probe]:
        """Generate with the trained model, and then free its memory for the engine."""
        requests = [Request(each.tokens, each.max_new_tokens, stop.reached) for each in probes]
        with open_trained_model(self._settings) as model:
            answers = model.generate(requests, SamplingOptions(statistics=True), quiet=True)
        del model
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        return [dataclasses.replace(probe, answer=answer) for probe, answer in zip(probes, answers, strict=True)]
