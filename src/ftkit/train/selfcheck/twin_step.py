"""Comparing one training step of the twin through ftkit with the same step through plain transformers and PEFT."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import peft
import torch
from torch import Tensor

from ftkit.adapters.nf4 import round_trip
from ftkit.adapters.peft_format import load_from_peft, peft_config, to_peft
from ftkit.adapters.quantisation.layers import quantised_names
from ftkit.adapters.targets import Targets, quantised_layers
from ftkit.batch import Batch
from ftkit.build import build
from ftkit.checkpoint.base_weights import WeightsInMemory
from ftkit.config.schema import LoraConfig
from ftkit.data.example import IGNORED, Example
from ftkit.models.description import ModelDescription
from ftkit.models.network import Outputs
from ftkit.objectives.objective import Objective
from ftkit.objectives.sft import NextTokenLoss, supervised_tokens
from ftkit.parallel.mesh import Meshes
from ftkit.plan.plan import Plan
from ftkit.train.selfcheck.twin import USED_TOKENS, random_twin
from ftkit.train.trainer import Trainer

# float32 agrees to about 1e-5, TF32 to about 1e-3, bfloat16 to about 2e-2, and a wrong mask or scale to about 1e-1.
_TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 6e-2}
_SHAPES = ((0, 21), (11, 14), (0, 5))  # of the examples: tokens taken from the first, and tokens of their own
EXAMPLE_LENGTHS = tuple(map(sum, _SHAPES))


def twin_mismatch(
    twin: ModelDescription, plan: Plan, meshes: Meshes, device: torch.device, use_dora: bool = False
) -> str | None:
    """Describe how the twin's loss or gradients differ between the two, or return None. Every rank must call it.

    The twin runs in float32 on the plan's layout, with DoRA and four-bit weights if the run has them.
    """
    experts = twin.candidates.experts if plan.targets.experts else ()
    head = twin.candidates.classifier
    linears = tuple(path for path in twin.candidates.language if not Targets((), saved=head).trains_whole(path))
    quantised = quantised_layers(twin.candidates, head) if plan.targets.quantised else ()
    exotic = plan.fast and plan.attention not in ("eager", "sdpa")  # their kernels are checked alone
    twin_plan = dataclasses.replace(
        plan,
        dtype=torch.float32,
        attention="eager" if exotic else plan.attention,
        targets=Targets(linears, experts, saved=head, quantised=quantised),
        packing=dataclasses.replace(plan.packing, micro_batch_tokens=64, fixed_sizes=(), longest=32, sides=1),
        compile=False,
        most_spans=None,
        tile_tokens=plan.tile_tokens and 8 * plan.layout.tp,
        scan=plan.scan and "torch",
    )
    return step_mismatch(twin, twin_plan, meshes, device, use_dora)


def step_mismatch(
    twin: ModelDescription, plan: Plan, meshes: Meshes, device: torch.device, use_dora: bool = False, runs: int = 1
) -> str | None:
    """Like `twin_mismatch`, on a plan that was made for the twin itself. The last of `runs` equal steps counts."""
    # On the CPU, transformers runs its plain torch code, whichever kernel libraries are installed.
    reference, tolerance = random_twin(twin), _TOLERANCES[plan.dtype]
    lora = LoraConfig(rank=4, alpha=8.0, use_dora=use_dora)
    network = build(twin, WeightsInMemory(reference.state_dict()), lora, plan, meshes, device, start=0)
    quantised = quantised_names(twin.candidates, plan.targets.saved) if plan.targets.quantised else ()
    for weight in map(reference.get_parameter, quantised):
        weight.detach().copy_(round_trip(weight.to(device)))
    # Some layers take another way in training. The twin has no dropout, unless a family hides it from its config,
    # which may cost it the fast path but must not fail the plain one.
    network.train(plan.fast)
    reference.train(plan.fast)
    generator = torch.Generator().manual_seed(0)
    trainable, trainer = network.trainable, Trainer(network, _HeadLoss() if twin.classifies else NextTokenLoss())
    values = {
        name: 0.05 * torch.randn(each.shape, generator=generator) + name.endswith(".magnitude")
        for name, each in trainable.parameters.items()
    }
    adapter = to_peft(network, values)
    load_from_peft(network, adapter)
    trainable.values_changed()

    examples = dict(enumerate(_examples()))
    for _ in range(runs):
        result = trainer.gradients(trainer.pack(examples))
    gradients = to_peft(network, trainable.whole_gradients())
    loss, expected = _plain_gradients(twin, reference, peft_config(network.model, lora), adapter, examples)

    if not abs(result.means["loss"] - loss) <= tolerance * loss:
        return f"the loss is {result.means['loss']:.5f} and not {loss:.5f}"
    floor = 0.01 * max(float(each.norm()) for each in expected.values())  # a tiny gradient is mostly rounding
    for key, gradient in expected.items():
        if not (error := float((gradients[key] - gradient).norm()) / max(floor, float(gradient.norm()))) <= tolerance:
            return f"the gradient of {key.removeprefix('base_model.model.')} is off by {error:.1%}"
    return None


class _HeadLoss(Objective):
    """A loss that reaches every output of a classifier's head, whatever its kind of labels."""

    def count(self, examples: Sequence[Example]) -> int:
        return len(examples)

    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        return {"loss": _distance_from_one(outputs.sequence_logits)}


def _distance_from_one(logits: Tensor) -> Tensor:
    return (logits - 1).square().mean(-1).sum()


def _stored_key(name: str) -> str:
    """Return the key in PEFT's file of one of its parameters."""
    name = name.replace(".modules_to_save", "")
    return name.replace("lora_magnitude_vector.default.weight", "lora_magnitude_vector").replace(".default", "")


def _examples() -> Iterator[Example]:
    """Yield a few random examples, of which two share a prefix."""
    random = np.random.default_rng(0)
    first = np.empty(0, np.int64)
    for shared, own in _SHAPES:
        ids = np.concatenate([first[:shared], random.integers(1, USED_TOKENS, own)])
        first = first if len(first) else ids
        yield Example(ids, np.where(np.arange(len(ids)) < 3, IGNORED, ids))


def _plain_gradients(
    twin: ModelDescription, model: Any, config: Any, adapter: dict[str, Tensor], examples: Mapping[int, Example]
) -> tuple[float, dict[str, Tensor]]:
    """Return the step's loss and the adapter's gradients from PEFT, computed one example at a time."""
    count = supervised_tokens(list(examples.values()))
    config.task_type = None  # the twin is only called, never asked to generate
    wrapped = peft.get_peft_model(model, config).train(model.training)
    parameters = {_stored_key(name): each for name, each in wrapped.named_parameters() if each.requires_grad}
    for key, parameter in parameters.items():
        parameter.detach().copy_(adapter[key])
    total = 0.0
    for example in examples.values():
        ids, labels = torch.tensor(example.input_ids), torch.tensor(example.labels)
        logits = wrapped(input_ids=ids[None], **twin.no_cache).logits[0]
        if twin.classifies:
            loss = _distance_from_one(logits) / len(examples)
        else:
            predicting = logits[1:] if twin.bidirectional else logits[:-1]
            loss = torch.nn.functional.cross_entropy(predicting, labels[1:], reduction="sum") / count
        loss.backward()
        total += loss.item()
    return total, {key: 0 * adapter[key] if parameters[key].grad is None else parameters[key].grad for key in adapter}
