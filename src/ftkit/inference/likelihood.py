"""How likely a model finds each example's labels. It runs on the network that trains, so on any layout."""

import dataclasses
import gc
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ftkit.adapters.targets import Targets
from ftkit.build import build
from ftkit.checkpoint.adapter_files import read_adapter
from ftkit.checkpoint.base_weights import Weights
from ftkit.checkpoint.stored_weights import StoredWeights
from ftkit.config.lora import LoraConfig
from ftkit.config.schema import Config
from ftkit.data.example import Examples
from ftkit.data.prepare import Data
from ftkit.inference.adaptation import Adaptation
from ftkit.inference.merged_weights import MergedWeights
from ftkit.inference.progress import watched
from ftkit.inference.settings import Settings
from ftkit.objectives.mlm import MaskedTokenLoss
from ftkit.objectives.sft import NextTokenLoss
from ftkit.parallel import fsdp
from ftkit.plan.workload import measure_workload
from ftkit.runtime.hub import model_folder
from ftkit.runtime.world import World
from ftkit.train.output import Output
from ftkit.train.planning import checked_plan
from ftkit.train.run import Run
from ftkit.train.step import Stepper

# A token with more than half of the probability is the one that greedy decoding picks. The rest is for rounding.
_CERTAIN = math.log(0.6)
_EXAMPLES_A_RANK = 128  # dealt at a time: more than in a training step, so that more of them share a prefix


class Likelihood(NamedTuple):
    log_probability: float  # of all its labels
    labels: int
    certain: int  # how many of its last labels greedy decoding is sure to produce


class Scorer:
    """An adapter of ftkit's is attached as in training. Any other is merged into the weights as they are read."""

    def __init__(self, settings: Settings, adaptation: Adaptation, world: World, data: Data, tokenizer: Any) -> None:
        self._settings, self._adaptation = settings, adaptation
        config = self._config(world)
        self._run = Run(config, settings.origins, world, Output(settings.folder, writes=False))
        self._model = adaptation.base if settings.written_by_ftkit else adaptation.adapted
        work = measure_workload(config, dataclasses.replace(data, validation=data.train_rejected), tokenizer)
        self._plan = checked_plan(self._run, self._model, work)
        if not settings.written_by_ftkit:
            self._plan = dataclasses.replace(self._plan, targets=Targets(()))
        self._objective = NextTokenLoss()
        if self._model.bidirectional:
            self._objective = MaskedTokenLoss(config.mlm, tokenizer, config.seed)
        if world.local_rank == 0:
            model_folder(config.model, weights=True)  # one download for each node
        world.wait_for_all()

    def _config(self, world: World) -> Config:
        config, typed = self._settings.config, self._settings.origins
        usual: dict[str, Any] = {
            "compile": False,
            "activation_checkpointing": False,
            "global_batch_size": _EXAMPLES_A_RANK * world.size,
        }
        train = dataclasses.replace(config.train, **{key: usual[key] for key in usual if f"train.{key}" not in typed})
        if self._settings.written_by_ftkit:
            return dataclasses.replace(config, train=train, lora=dataclasses.replace(config.lora, dropout=0.0))
        model = dataclasses.replace(config.model, vision_encoder="frozen", projector="frozen", quantization=None)
        dataset = dataclasses.replace(config.dataset, added_tokens=())
        return dataclasses.replace(config, train=train, model=model, dataset=dataset, lora=LoraConfig())

    def score(self, sets: Sequence[Examples], with_adapter: bool) -> list[list[Likelihood]]:
        run, plan, config = self._run, self._plan, self._run.config
        weights: Weights
        if self._settings.written_by_ftkit:
            weights = StoredWeights(model_folder(config.model, weights=True), self._model)
            start = read_adapter(str(self._settings.folder), config.lora) if with_adapter else config.seed
        else:
            adaptation = self._adaptation if with_adapter else self._adaptation.undone()
            weights, start = MergedWeights(adaptation, self._settings.config.model), config.seed
        meshes = run.meshes(plan.layout)
        network = build(self._model, weights, config.lora, plan, meshes, run.world.device, start).eval()
        run.world.wait_for_all()  # a slow disk must not run into the timeout of the first collective
        results = [self._score(Stepper(network, self._objective, plan, meshes), examples) for examples in sets]
        fsdp.reshard(network)
        del network
        gc.collect()  # FSDP's state and the modules refer to each other, and the next model needs their memory
        return results

    @torch.no_grad()
    def _score(self, stepper: Stepper, examples: Examples) -> list[Likelihood]:
        network, size, found = stepper.network, self._run.config.train.global_batch_size, {}
        firsts = range(0, len(examples), size)
        for first in watched(firsts, len(firsts), "Scoring"):
            step = {index: examples[index] for index in range(first, min(len(examples), first + size))}
            batches = stepper.open_step(step, epoch=None)[0]
            values = [network(batch, lambda outputs, _: outputs.label_log_probs()) for batch in batches]
            for batch, log_probs in zip(batches, values, strict=True):
                for index, own in zip(batch.examples, log_probs.cpu().double().split(batch.label_counts), strict=False):
                    found[index] = Likelihood(
                        float(own.sum()), len(own), int((own > _CERTAIN).flip(0).cumprod(0).sum())
                    )
        for theirs in self._run.world.gather(found if network.leads else {}):
            found |= theirs
        return [found[index] for index in range(len(examples))]
