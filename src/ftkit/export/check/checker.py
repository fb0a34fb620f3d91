"""`Checker`: asks the trained model and each engine the same few prompts, prints the agreement, and may refuse."""

import dataclasses
import gc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from ftkit.checkpoint import folders
from ftkit.checkpoint.merged.adaptation import Adaptation
from ftkit.data.model_limits import read_limits
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from ftkit.evaluate.settings import Settings
from ftkit.evaluate.trained_model import TrainedModel, open_trained_model
from ftkit.export.check.comparison import Comparison, Precision
from ftkit.export.check.engine import Engine, EngineFailed, Probe, first_line, lacks_memory
from ftkit.export.check.head import compare_head, trained_outputs
from ftkit.export.check.probes import Probes
from ftkit.export.check.transformers_engine import LoadedModel
from ftkit.export.model_card import add_checks
from ftkit.generation.requests import Request, SamplingOptions
from ftkit.generation.stopping import Stop, end_of_turn, stop_of
from ftkit.models.description import ModelDescription
from ftkit.runtime import log
from ftkit.runtime.device import GIB, choose_device, memory_size

_MOST_MEMORY = 0.6  # of what is free on the device, for the weights
_T = TypeVar("_T")


class _Failed(UserError):
    """The export differs from the trained model, or does not run."""


def generates(model: ModelDescription) -> bool:
    """Return whether it is a causal language model, and no masked one, classifier or reward model."""
    return not (model.bidirectional or model.classifies)


class Checker:
    """Made before the export, so that a mistake in `dataset.path` shows at once. Then `run` checks the files.

    The folder is finished first, so that neither Ctrl-C nor a lack of memory during the check costs hours of writing.
    """

    def __init__(self, settings: Settings, adaptation: Adaptation, enabled: bool) -> None:
        # `model.dtype` is for the files. The comparison would show a fault of the fast path, as the self-check does.
        model = dataclasses.replace(settings.config.model, dtype="auto")
        train = dataclasses.replace(settings.config.train, self_check="off")
        settings = dataclasses.replace(settings, config=dataclasses.replace(settings.config, model=model, train=train))
        self._settings = settings
        self._description, self._enabled = adaptation.adapted, enabled
        self._device = choose_device(settings.config.device if enabled else "cpu", 0, 1)
        self._stop: Stop | None = None
        self._named: list[Probe] = []
        self._trained_in_float32 = False  # known once the trained model has run
        is_masked = self._description.bidirectional and not self._description.classifies
        if enabled and not is_masked and (tokenizer := load_tokenizer(settings.config)):
            self._stop = stop_of(settings.config, tokenizer, settings.folder)
        self._why_unchecked = "it is a masked language model" if is_masked else "there is no tokenizer"
        if any(settings.origins.get(f"dataset.{key}") for key in ("path", "mix")):
            if self._stop is None or self._description.classifies:
                log.warn("dataset.path has no effect, since no answers are checked.")
            else:
                self._named = self._probes(self._stop).from_named_data()

    def run(self, out: Path, engines: Sequence[Engine], precision: Precision) -> None:
        """Check the finished folder `out` in each engine that is installed, and add the results to its card.

        It removes the folder and raises a `UserError` if an engine differs from the trained model, or if none of them
        can run the export for another reason than memory.
        """
        self._run(out, lambda stop: self._check_engines(engines, precision, stop))

    def run_on_head(self, out: Path, precision: Precision) -> None:
        """Do the same for a merged classifier or reward model, whose outputs are compared in transformers."""
        self._run(out, lambda stop: self._check_head(out, precision, stop))

    def _run(self, out: Path, check: Callable[[Stop], list[str]]) -> None:
        if self._stop is None:
            log.info(f"The export is unchecked{f', since {self._why_unchecked}' if self._enabled else ''}.")
            return
        written = set(out.rglob("*"))
        try:
            results = check(self._stop)
        except _Failed as error:
            if set(out.rglob("*")) != written:
                raise UserError(f"{error}\n{out} is kept, since its files have changed meanwhile.") from error
            folders.delete(out)
            raise UserError(f"{error}\nThe folder is removed. --no-check writes the files all the same.") from error
        except BaseException:
            log.warn(f"The check did not finish. {out} is whole, and unchecked.")
            raise
        add_checks(out, results)

    def _check_engines(self, engines: Sequence[Engine], precision: Precision, stop: Stop) -> list[str]:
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
                results += self._check(engine, probes, stop, precision)
            except EngineFailed as error:
                if lacks_memory(error):
                    log.warn(f"The export is unchecked in {engine.name}, which lacks the memory here: {error}")
                else:
                    failures.append(f"{engine.name} cannot run the export: {error}")
        if failures and not results:
            raise _Failed("\n".join(failures))
        for failure in failures:
            log.warn(failure)
        return results

    def _check(self, engine: Engine, probes: Sequence[Probe], stop: Stop, precision: Precision) -> list[str]:
        assert engine.start is not None
        try:
            with engine.start(stop.tokenizer) as ask:
                pairs = [(probe, reply) for probe in probes if (reply := ask(probe)) is not None]
        except (KeyError, IndexError) as error:
            raise EngineFailed(f"its answer lacks {error}. Install a newer release.") from error
        if not pairs:
            log.warn(f"The export is unchecked in {engine.name}, which can be asked none of the prompts.")
            return []
        comparison = Comparison.of(pairs, stop, self._on_both_sides(precision))
        result = f"In {engine.name}, {comparison.summary()}."
        if precision.loss and comparison.answers:
            changed = 1 - comparison.equal_answers / comparison.answers
            result += f" With {precision.loss}, {changed:.0%} of the answers changed."
        return _verdict(engine.name, result, comparison.faults)

    def _check_head(self, out: Path, precision: Precision, stop: Stop) -> list[str]:
        if not (probes := self._fitting(self._probes(stop).for_a_head(), stop)):
            log.warn("The export is unchecked, since the model can read none of ftkit's texts.")
            return []
        texts = f"{len(probes)} texts of ftkit's"
        trained = self._from_trained_model("outputs", texts, lambda model: trained_outputs(model, probes))
        if trained is None:
            return []
        try:
            with LoadedModel.open(out, self._description, self._device.type) as loaded:
                summary, faults = compare_head(loaded, probes, trained, self._on_both_sides(precision))
        except EngineFailed as error:
            if not lacks_memory(error):
                raise _Failed(f"transformers cannot run the export: {error}") from error
            log.warn(f"The export is unchecked in transformers, which lacks the memory here: {error}")
            return []
        return _verdict("transformers", f"In transformers, {summary}.", faults)

    def _on_both_sides(self, precision: Precision) -> Precision:
        return dataclasses.replace(precision, is_float32=precision.is_float32 and self._trained_in_float32)

    def _probes(self, stop: Stop) -> Probes:
        settings = self._settings
        # Rows may hold the adapter's new tokens.
        model = dataclasses.replace(settings.config.model, vocab_size=self._description.sizes.vocabulary)
        return Probes(dataclasses.replace(settings, config=dataclasses.replace(settings.config, model=model)), stop)

    def _fitting(self, probes: Sequence[Probe], stop: Stop) -> list[Probe]:
        """Leave out the probes that are too long for the model, or have a token without an embedding."""
        limits, vocabulary = read_limits(self._settings.config, stop.tokenizer), self._description.sizes.vocabulary
        longest = limits.positions if limits.positions and limits.learned_positions else float("inf")
        return [
            each
            for each in probes
            if len(each.tokens) + each.max_new_tokens <= longest and max(each.tokens) < vocabulary
        ]

    def _answered_probes(self, stop: Stop) -> list[Probe]:
        """Return the probes, with the trained model's answers if it fits this machine."""
        maker, config = self._probes(stop), self._settings.config
        probes = self._named or maker.from_run()
        origin = config.dataset.path if self._named else "the run's data"
        if not probes:
            probes, origin = maker.built_in(), "ftkit, since the run's data is not at hand (dataset.path names some)"
        fitting = self._fitting(probes, stop)
        others = [*(each for each in probes if each not in fitting), *maker.of_the_template()]
        end = (
            end_of_turn(stop.tokenizer, config.dataset.chat_template_kwargs)[0]
            if self._settings.trained_on.has_chats
            else stop.tokenizer.eos_token_id
        )
        if end is not None and probes:
            others.append(dataclasses.replace(probes[0], forced=end, max_new_tokens=2))

        if fitting:
            requests = [Request(each.tokens, each.max_new_tokens, stop.reached) for each in fitting]
            prompts = f"{len(probes)} prompts from {origin}"
            answers = self._from_trained_model(
                "answers", prompts, lambda model: model.generate(requests, SamplingOptions(statistics=True), quiet=True)
            )
            if answers is not None:
                fitting = [dataclasses.replace(each, answer=own) for each, own in zip(fitting, answers, strict=True)]
        return [*fitting, *others]

    def _from_trained_model(self, results: str, inputs: str, compute: Callable[[TrainedModel], _T]) -> _T | None:
        """Run the trained model, and then free its memory for the engine. It warns and returns None if it cannot run.

        `results` and `inputs` name what it computes, and from what.
        """
        device = self._device
        is_wide = device.type == "cpu" or self._settings.trained_on.dtype == "float32"
        size = self._description.sizes.parameters * (4 if is_wide else 2)
        if size > _MOST_MEMORY * (memory := _free_memory(device)):
            log.warn(
                f"The {results} are unchecked: the model takes {size / GIB:.1f} GiB, and {memory / GIB:.1f} GiB are "
                "free here. `ftkit eval` scores a merged model on several devices, and with --server a served one."
            )
            return None
        log.info(
            f"Checking it on {inputs}. That loads the whole model, "
            f"{size / GIB:.2f} GiB on the {device.type.upper()}; --no-check leaves it out."
        )
        try:
            return self._compute(compute)
        except (UserError, RuntimeError, MemoryError) as error:
            if not (isinstance(error, UserError) or lacks_memory(error)):
                raise
            log.warn(f"The {results} are unchecked, since the trained model cannot run here: {first_line(error)}")
            return None
        finally:
            gc.collect()
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()

    def _compute(self, compute: Callable[[TrainedModel], _T]) -> _T:
        with open_trained_model(self._settings) as model:
            found = compute(model)
            self._trained_in_float32 = model.network().plan.dtype == torch.float32
            return found


def _free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return min(psutil.virtual_memory().available, memory_size(device, 1))
    return int(torch.get_device_module(device).mem_get_info(device)[0])


def _verdict(engine: str, result: str, faults: Sequence[str]) -> list[str]:
    """Print an engine's result, and return it for the card unless it has faults."""
    log.info(result)
    if faults:
        raise _Failed("\n".join([f"The export fails its check in {engine}.", *list(dict.fromkeys(faults))[:3]]))
    return [result]
