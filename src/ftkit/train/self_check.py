"""Before the weights load, the planned path proves itself on a twin, against plain transformers and PEFT."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import peft
import torch
from torch import Tensor

from ftkit.adapters.lora import trainable_parameters
from ftkit.adapters.peft_format import load_from_peft, peft_config, to_peft
from ftkit.adapters.targets import Targets
from ftkit.build import build
from ftkit.checkpoint.base_weights import WeightsInMemory
from ftkit.config.schema import LoraConfig
from ftkit.data.example import IGNORED, Example
from ftkit.models.description import ModelDescription
from ftkit.models.twin import USED_TOKENS, random_twin
from ftkit.objectives.sft import NextTokenLoss, supervised_tokens
from ftkit.parallel.mesh import Meshes
from ftkit.plan.plan import Plan
from ftkit.runtime.shards import gather_whole
from ftkit.train.step import Stepper

_LORA = LoraConfig(rank=4, alpha=8.0)
# float32 agrees to about 1e-5, TF32 to about 1e-3, bfloat16 to about 2e-2, and a wrong mask or scale to about 1e-1.
_TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 6e-2}
_SHAPES = ((0, 21), (11, 14), (0, 5))  # of the examples: tokens taken from the first, and tokens of their own
EXAMPLE_LENGTHS = tuple(map(sum, _SHAPES))


def twin_mismatch(twin: ModelDescription, plan: Plan, meshes: Meshes, device: torch.device) -> str | None:
    """How the twin's loss or gradients differ between the two, if they do. Every rank must call it."""
    exotic = plan.fast and plan.attention not in ("eager", "sdpa")  # their kernels are checked alone
    twin_plan = dataclasses.replace(
        plan,
        dtype=torch.float32,
        attention="eager" if exotic else plan.attention,
        targets=Targets(twin.candidates.language, twin.candidates.experts if plan.targets.experts else ()),
        packing=dataclasses.replace(plan.packing, micro_batch_tokens=64, fixed_sizes=(), longest=32, sides=1),
        compile=False,
        most_spans=None,
    )
    return step_mismatch(twin, twin_plan, meshes, device)


def step_mismatch(
    twin: ModelDescription, plan: Plan, meshes: Meshes, device: torch.device, runs: int = 1
) -> str | None:
    """On a plan for the twin itself, taken as it is. The last of `runs` equal steps is compared."""
    reference, tolerance = random_twin(twin, device), _TOLERANCES[plan.dtype]
    network = build(twin, WeightsInMemory(reference.state_dict()), _LORA, plan, meshes, device, start=0)
    # Some layers take another way in training. The twin has no dropout, unless a family hides it from its config,
    # which may cost it the fast path but must not fail the plain one.
    network.train(plan.fast)
    reference.train(plan.fast)
    generator = torch.Generator().manual_seed(0)
    parameters = dict(trainable_parameters(network))
    values = {name: 0.05 * torch.randn(each.shape, generator=generator) for name, each in parameters.items()}
    adapter = to_peft(network, values)
    load_from_peft(network, adapter)

    examples = dict(enumerate(_examples()))
    for _ in range(runs):
        network.zero_grad()
        result = Stepper(network, NextTokenLoss(), plan, meshes).gradients(examples)
    reached = gather_whole({name: each.grad for name, each in parameters.items() if each.grad is not None})
    gradients = to_peft(network, {name: reached.get(name, 0 * value) for name, value in values.items()})
    loss, expected = _plain_gradients(twin, reference, peft_config(network.model, _LORA), adapter, examples)

    if not abs(result.means["loss"] - loss) <= tolerance * loss:
        return f"the loss is {result.means['loss']:.5f} and not {loss:.5f}"
    floor = 0.01 * max(float(each.norm()) for each in expected.values())  # a tiny gradient is mostly rounding
    for key, gradient in expected.items():
        if not (error := float((gradients[key] - gradient).norm()) / max(floor, float(gradient.norm()))) <= tolerance:
            return f"the gradient of {key.removeprefix('base_model.model.')} is off by {error:.1%}"
    return None


def _examples() -> Iterator[Example]:
    random = np.random.default_rng(0)
    first = np.empty(0, np.int64)
    for shared, own in _SHAPES:
        ids = np.concatenate([first[:shared], random.integers(1, USED_TOKENS, own)])
        first = first if len(first) else ids
        yield Example(ids, np.where(np.arange(len(ids)) < 3, IGNORED, ids))


def _plain_gradients(
    twin: ModelDescription, model: Any, config: Any, adapter: dict[str, Tensor], examples: Mapping[int, Example]
) -> tuple[float, dict[str, Tensor]]:
    device, count = model.device, supervised_tokens(list(examples.values()))
    config.task_type = None  # the twin is only called, never asked to generate
    wrapped = peft.get_peft_model(model, config).train(model.training)
    parameters = {name.replace(".default", ""): each for name, each in wrapped.named_parameters() if each.requires_grad}
    for key, parameter in parameters.items():
        parameter.detach().copy_(adapter[key])
    total = 0.0
    for example in examples.values():
        ids, labels = torch.tensor(example.input_ids, device=device), torch.tensor(example.labels, device=device)
        logits = wrapped(input_ids=ids[None], **twin.no_cache).logits[0]
        loss = (
            torch.nn.functional.cross_entropy(
                logits[1:] if twin.bidirectional else logits[:-1], labels[1:], reduction="sum"
            )
            / count
        )
        loss.backward()
        total += loss.item()
    return total, {
        key: 0 * adapter[key] if parameters[key].grad is None else parameters[key].grad.cpu() for key in adapter
    }
