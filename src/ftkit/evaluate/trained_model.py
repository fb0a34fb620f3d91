"""`TrainedModel`: an adapter on its base, or a merged model, built as the network that trains, on any layout."""

import contextlib
import dataclasses
import gc
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch

from ftkit.adapters.targets import Targets
from ftkit.build import build
from ftkit.checkpoint.adapter_files import StoredAdapter
from ftkit.checkpoint.merged.adaptation import read_adaptation, unadapted
from ftkit.checkpoint.merged.weights import MergedWeights
from ftkit.checkpoint.start_adapter import fitted_to_adapter, on_base, read_start
from ftkit.checkpoint.stored_weights import StoredWeights
from ftkit.config.compose import Composed
from ftkit.config.lora import LoraConfig
from ftkit.config.schema import Config
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from ftkit.evaluate.progress import reporting_progress
from ftkit.evaluate.settings import Settings
from ftkit.generation.engine import Engine
from ftkit.generation.requests import Completion, Request, SamplingOptions
from ftkit.models.description import ModelDescription, with_vocabulary
from ftkit.parallel.network import ParallelNetwork
from ftkit.plan.plan import Plan
from ftkit.plan.workload import GenerationWork, Workload, added_token_ids
from ftkit.runtime import log
from ftkit.runtime.device import keep_freed_memory
from ftkit.runtime.hub import model_folder
from ftkit.runtime.world import World, join_world
from ftkit.train.output import Output
from ftkit.train.run import Run
from ftkit.train.same_config import check_same_config
from ftkit.train.selfcheck.checked_plan import checked_plan

EXAMPLES_A_RANK = 128  # dealt at a time: more than in a training step, so that more of them share a prefix
_PLANNED_PROMPT = 512  # tokens. The plan is a training step's, whose backward pass generating never makes


@contextlib.contextmanager
def open_trained_model(settings: Settings) -> Iterator["TrainedModel"]:
    """Join the ranks, and read the adapter. The weights are loaded when they are first needed."""
    settings = settings.in_trained_dtype()
    with join_world(settings.config.device, timedelta(minutes=settings.config.parallel.timeout_minutes)) as world:
        check_same_config(settings.config, world)
        yield TrainedModel(settings, world)


class TrainedModel:
    """Runs the adapter beside the weights, as in training, so that no update is rounded into them.

    In float32, another tool's adapter is added into the weights as they are read instead, which serves every option of
    PEFT's. In bfloat16 or on a quantised base, one that ftkit cannot attach is run in that way and in float32. Every
    rank must make each call.
    """

    def __init__(self, settings: Settings, world: World) -> None:
        self.settings, self.world = settings, world
        folder, model = settings.folder, settings.config.model
        self.adaptation = unadapted(model) if settings.is_whole_model else read_adaptation(folder, model, world)
        self.tokenizer: Any = load_tokenizer(settings.config)
        self._run = Run(settings.config, settings.origins, world, Output(folder, writes=False))
        self._work: Workload | None = None
        self._plan: Plan
        self._adapter: StoredAdapter | None = None  # None if it is added into the weights
        self._loaded: tuple[bool, ParallelNetwork] | None = None

    @property
    def batch_size(self) -> int:
        """How many examples to deal to the ranks at a time, once it is planned."""
        return self._run.config.train.global_batch_size

    def check_generates(self) -> None:
        if self.adaptation.base.classifies:
            raise UserError(
                f"{self.settings.folder} is a classifier or a reward model, and generates nothing. `ftkit eval "
                "--predictions FILE` writes what it gives each row."
            )
        if self.adaptation.base.bidirectional:
            path = self.settings.config.model.path
            raise UserError(f"{path} is a masked language model, and generates nothing. `ftkit eval` gives its loss.")

    def plan(self, work: Workload) -> None:
        """Choose the layout and the kernels for this work, and check them. `generate` does so if nothing else has."""
        settings, self._work = self.settings, work
        if settings.written_by_ftkit:
            self._plan_attached()
        else:
            self._plan_merged(settings.config.model.dtype)
            is_exact = self._plan.dtype == torch.float32 and self.adaptation.base.candidates.quantisation is None
            if not (is_exact or settings.is_whole_model):
                try:
                    self._plan_attached()
                except UserError as error:
                    self._merge_in_float32(error)
        if self._plan.generation.in_step:
            for choice in (each for each in self._plan.choices if each.key == "generation"):
                log.info(f"Generating {choice.value} {choice.reason}.")

    def network(self, with_adapter: bool = True) -> ParallelNetwork:
        """Return the model, or its base. Only one of the two is held at a time, so keep no reference to it."""
        if self._loaded is None or self._loaded[0] != with_adapter:
            self._loaded = None
            gc.collect()  # FSDP's state and the modules refer to each other, and the next model needs their memory
            try:
                network = self._build(with_adapter)
            except UserError as error:
                if self._adapter is None or self.settings.written_by_ftkit:
                    raise
                self._merge_in_float32(error)
                network = self._build(with_adapter)
            self._loaded = with_adapter, network.eval()
            self.world.barrier()  # a slow disk must not run into the timeout of the first collective
            keep_freed_memory(self.world.device)
        return self._loaded[1]

    def generate(
        self,
        requests: Sequence[Request],
        options: SamplingOptions | None = None,
        batch_size: int | None = None,
        with_adapter: bool = True,
        quiet: bool = False,
    ) -> list[Completion]:
        """Return a completion for each request, in order, on every rank. The default `options` are greedy."""
        if not requests:
            return []
        if self._work is None:
            self.plan_for(requests)
        engine = Engine(self.network(with_adapter), self.world)
        with reporting_progress("Generating", quiet) as progress:
            return engine.generate(requests, options, batch_size, progress)

    def plan_for(self, requests: Sequence[Request]) -> None:
        """Plan for generating alone, with these requests or others like them."""
        self.check_generates()
        longest = min(_PLANNED_PROMPT, max(len(each.prompt) for each in requests) + 1)
        added, images = added_token_ids(self.settings.config, self.tokenizer), any(each.images for each in requests)
        work = generation_work(requests)
        self.plan(Workload(len(requests), longest, longest, added_tokens=added, image_share=images, generation=work))

    def _plan_attached(self) -> None:
        settings, base = self.settings, self.adaptation.base
        config = fitted_to_adapter(Composed(settings.config, {})).config
        config = dataclasses.replace(config, lora=dataclasses.replace(config.lora, dropout=0.0))
        self._make_plan(config, with_vocabulary(base, config.model.vocab_size or base.sizes.vocabulary))
        self._adapter = read_start(str(settings.folder), config, self._plan.targets.tokens)

    def _plan_merged(self, dtype: Any) -> None:
        config = self.settings.config
        frozen: dict[str, Any] = {"vision_encoder": "frozen", "projector": "frozen"}
        quantization = config.model.quantization if self.settings.is_whole_model else None
        model = dataclasses.replace(config.model, **frozen, quantization=quantization, dtype=dtype)
        dataset = dataclasses.replace(config.dataset, added_tokens=())
        self._make_plan(
            dataclasses.replace(config, model=model, dataset=dataset, lora=LoraConfig()), self.adaptation.adapted
        )
        held = self._plan.targets
        targets = (
            dataclasses.replace(Targets(()), quantised=held.quantised)
            if self.settings.is_whole_model
            else Targets((), dequantises=True)
        )
        self._plan, self._adapter = dataclasses.replace(self._plan, targets=targets), None

    def _merge_in_float32(self, cause: UserError) -> None:
        log.info(f"Computing in float32, with the adapter added into the weights. It cannot run beside them: {cause}")
        self._plan_merged("float32")

    def _make_plan(self, config: Config, model: ModelDescription) -> None:
        assert self._work is not None
        usual: dict[str, Any] = {
            "compile": False,
            "activation_checkpointing": False,
            "global_batch_size": EXAMPLES_A_RANK * self.world.size,
        }
        unset = {key: value for key, value in usual.items() if f"train.{key}" not in self.settings.origins}
        config = dataclasses.replace(config, train=dataclasses.replace(config.train, **unset))
        self._run, self._model = dataclasses.replace(self._run, config=config), model
        self._plan = checked_plan(self._run, model, self._work)

    def _build(self, with_adapter: bool) -> ParallelNetwork:
        run, config = self._run, self._run.config
        layout = (config.lora, self._plan, run.meshes(self._plan.layout), run.world.device)
        if self._adapter is None and not self.settings.is_whole_model:
            adaptation = self.adaptation if with_adapter else self.adaptation.undone()
            return build(self._model, MergedWeights(adaptation, self.settings.config.model), *layout, config.seed)
        weights = StoredWeights(model_folder(config.model, weights=True), self._model)
        start = on_base(self._adapter, weights) if with_adapter else None
        return build(weights.description, weights, *layout, start or config.seed)


def generation_work(requests: Sequence[Request]) -> GenerationWork:
    """Return what the planner needs to know of these requests."""
    longest = max(len(each.prompt) + each.max_new_tokens for each in requests)
    return GenerationWork(len(requests), longest, max(each.max_new_tokens for each in requests))
