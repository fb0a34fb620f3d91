"""The trainable state: float32 master weights, their compute copies, gradient all-reduce, and the optimizer.

Each trainable parameter is a float32 DTensor whose local tensor is a view of a flat buffer. Layers never read it. They
read a copy in the run's dtype, whose gradients are taken from autograd after each micro-batch and added up in float32.
A step therefore costs a few operations and one all-reduce for each buffer, however many adapters there are.
"""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ftkit.adapters.lora import Lora, fast_learners, trainable_parameters
from ftkit.adapters.projection import Projection
from ftkit.config.schema import OptimizerConfig
from ftkit.parallel.flat_buffer import FlatBuffer, Link, Segment
from ftkit.parallel.flat_optimizer import FlatOptimizer
from ftkit.parallel.mesh import Meshes
from ftkit.parallel.resident import bind, replace_parameters
from ftkit.plan.plan import Plan
from ftkit.runtime.shards import local


class _Location(NamedTuple):
    """Where a parameter lies: its buffer, its segment there, and the index of its compute copy."""

    group: dist.ProcessGroup  # which names its buffer
    segment: Segment
    leaf: int


@dataclasses.dataclass(frozen=True)
class ParameterSnapshot:
    """A copy of the trainable parameters, such as DPO's reference."""

    named: dict[str, Tensor]  # DTensors, like the parameters
    flats: list[Tensor]  # what those are views of


class Trainable:
    """Owns a model's trainable parameters, their gradients and their optimizer.

    They must be replicated DTensors on the meta device. Fill `parameters`, and then call `bind`. Every rank must make
    the same calls from there on.
    """

    def __init__(self, model: nn.Module, plan: Plan, meshes: Meshes, device: torch.device) -> None:
        self._model, self._dtype, self._device = model, plan.dtype, device
        self._plan = plan
        self._leaves: list[Tensor] = []
        self._links: dict[dist.ProcessGroup, list[Link]] = defaultdict(list)
        self._copies: dict[nn.Parameter, Tensor] = {}
        placed = dict(trainable_parameters(model))
        places = self._lay_out(list(placed.values()), meshes)
        offload = plan.layout.cpu_offload
        self._buffers = {
            group: FlatBuffer(links, self._leaves, group, device, offload) for group, links in self._links.items()
        }
        self._locations = {name: places[each] for name, each in placed.items()}
        values = self._named({group: buffer.values for group, buffer in self._buffers.items()}, placed)
        # By names that no layout changes.
        self.parameters = {name: nn.Parameter(each) for name, each in values.items()}
        replace_parameters(model, {each: self.parameters[name] for name, each in placed.items()})
        self._copies = {self.parameters[name]: self._copies[each] for name, each in placed.items()}
        self.reached = [False] * len(self._leaves)  # which compute copies have had a gradient in this step
        self._copies_are_stale, self._values_are_partial = True, False
        self._optimizers: dict[dist.ProcessGroup, FlatOptimizer] = {}
        self._leaves_of: dict[dist.ProcessGroup, np.ndarray] = {}  # of each optimizer's parameters

    def _lay_out(self, parameters: list[nn.Parameter], meshes: Meshes) -> dict[nn.Parameter, _Location]:
        """Allocate the compute copies, and give each parameter a segment of its group's buffer."""
        places = {}

        def add(shape: Sequence[int], dtype: torch.dtype, corners: Mapping[nn.Parameter, tuple[int, int]]) -> Tensor:
            """Allocate one compute copy, which holds each of these parameters from the given row and column on."""
            leaf, index = nn.Parameter(torch.zeros(shape, dtype=dtype, device=self._device)), len(self._leaves)
            self._leaves.append(leaf)
            group = meshes.replicas_of(cast(DTensor, next(iter(corners))))
            first = start = self._links[group][-1].segment.stop if self._links[group] else 0
            links = []
            for parameter, (row, column) in corners.items():
                segment = Segment(start, local(parameter).shape)
                places[parameter], start = _Location(group, segment, index), segment.stop
                links.append(Link(segment, index, (row, column)))
                if segment.shape == leaf.shape:
                    self._copies[parameter] = leaf
                else:
                    rows, columns = segment.shape
                    self._copies[parameter] = leaf.detach()[row : row + rows, column : column + columns]
            stacked = start - first == leaf.numel()  # then the buffer holds the leaf just as it is
            self._links[group] += [Link(Segment(first, leaf.shape), index)] if stacked else links
            return leaf

        fused = {each: each.fused_factors() for each in self._model.modules() if isinstance(each, Projection)}
        for name in ("lora_a", "lora_b"):  # all the As first, since LoRA+ steps the Bs at another rate
            for projection in (each for each in fused if fused[each]):
                vars(projection)[name] = add(
                    fused[projection][name].shape, self._dtype, fused[projection][name].corners
                )
        # Rounding DoRA's magnitudes to bfloat16 would take away most of what they learn.
        magnitudes = {each.magnitude for each in self._model.modules() if isinstance(each, Lora)}
        for parameter in (each for each in parameters if each not in places):
            add(local(parameter).shape, torch.float32 if parameter in magnitudes else self._dtype, {parameter: (0, 0)})
        return places

    def _named(self, flats: Mapping[dist.ProcessGroup, Tensor], like: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return a DTensor for each parameter, as a view of buffers that are laid out like the values.

        It calls DTensor's constructor, since `from_local` would move host tensors to the device.
        """
        views = {name: place.segment.of(flats[place.group]) for name, place in self._locations.items()}
        return {name: DTensor(view, like[name]._spec, requires_grad=False) for name, view in views.items()}

    def bind(self) -> None:
        """Have the layers read the compute copies."""
        bind(self._model, self._copies)

    def device_tensors(self) -> list[Tensor]:
        """Return what stays on the device even under offloading: the compute copies and the gradients."""
        return [*self._leaves, *(buffer.gradients for buffer in self._buffers.values())]

    # ParameterSnapshot

    def values_changed(self) -> None:
        """Mark the compute copies as stale. Call this after writing to `parameters`."""
        self._copies_are_stale = True

    @torch.no_grad()
    def refresh(self) -> None:
        """Bring the compute copies up to date. The network calls this before each forward pass."""
        if self._copies_are_stale:
            self._complete_values()
            for buffer in self._buffers.values():
                buffer.cast(buffer.values)
            self._copies_are_stale = False

    def _complete_values(self) -> None:
        """Give every rank all the values. After a sharded optimizer's step, each has the new ones of its own rows."""
        if not self._values_are_partial:
            return
        for group, optimizer in self._optimizers.items():
            if group.size() > 1:
                self._buffers[group].share_updated_values(optimizer.stepped)
        self._values_are_partial = False

    def own_rows(self, name: str) -> slice:
        """Return the rows of a parameter's local tensor that this rank saves. Their values are always current."""
        place = self._locations[name]
        return self._buffers[place.group].own_rows(place.segment)

    @torch.no_grad()
    def copy_values(self) -> ParameterSnapshot:
        """Return a snapshot of the float32 values, for `using`."""
        self._complete_values()
        flats = {group: buffer.values.clone() for group, buffer in self._buffers.items()}
        return ParameterSnapshot(self._named(flats, self.parameters), list(flats.values()))

    @contextlib.contextmanager
    def using(self, values: ParameterSnapshot) -> Iterator[None]:
        """Compute with a snapshot inside the block. Only the compute copies change, so a save may run meanwhile."""
        with torch.no_grad():
            for buffer, flat in zip(self._buffers.values(), values.flats, strict=True):
                buffer.cast(flat)
        self._copies_are_stale = False
        try:
            yield
        finally:
            self._copies_are_stale = True

    def whole_values(self) -> dict[str, Tensor]:
        """Return each parameter unsharded, on the host of every rank."""
        self._complete_values()
        return self._whole(self.parameters)

    @torch.no_grad()
    def _whole(self, named: Mapping[str, Any]) -> dict[str, Tensor]:
        return {name: each.to(self._device).full_tensor().to("cpu", copy=True) for name, each in named.items()}

    # Gradients

    def backward(self, loss: Tensor) -> None:
        """Add the gradients of `loss` to the step's. Autograd's own `.grad` would add them up in the compute dtype."""
        grads = torch.autograd.grad(loss, self._leaves, allow_unused=True) if loss.requires_grad else None
        if grads is not None:
            with torch.no_grad():
                for buffer in self._buffers.values():
                    buffer.accumulate(grads, self.reached)
            self.reached = [before or grad is not None for before, grad in zip(self.reached, grads, strict=True)]

    @torch.no_grad()
    def reduce_gradients(self) -> Tensor:
        """All-reduce the step's gradients, and return this rank's share of their squared norm."""
        for buffer in self._buffers.values():
            buffer.all_reduce(self.reached)
        return torch.stack([buffer.squared_norm_share() for buffer in self._buffers.values()]).sum()

    def has_gradient(self, name: str) -> bool:
        return self.reached[self._locations[name].leaf]

    def whole_gradients(self) -> dict[str, Tensor]:
        """Return each parameter's gradient unsharded, on the host of every rank. Call `reduce_gradients` first."""
        flats = {group: buffer.gradients for group, buffer in self._buffers.items()}
        return self._whole(self._named(flats, self.parameters))

    def zero_grad(self) -> None:
        """Discard the gradients. The next ones overwrite them, so no kernel runs."""
        self.reached = [False] * len(self._leaves)

    # The optimizer

    def build_optimizer(self, config: OptimizerConfig) -> None:
        """Create an optimizer for each flat buffer, with zeroed state."""
        ratios = dict.fromkeys(fast_learners(self._model), config.lora_plus_ratio)
        in_order = sorted(self._locations.items(), key=lambda item: (item[1].segment.start, item[1].segment.stop))
        for group, buffer in self._buffers.items():
            segments = {name: place.segment for name, place in in_order if place.group is group}
            self._leaves_of[group] = np.array([self._locations[name].leaf for name in segments])
            self._optimizers[group] = FlatOptimizer(
                buffer, segments, config, self._plan.optimizer, ratios, sharded=self._plan.shard_optimizer
            )

    def optimizer_of(self, name: str) -> FlatOptimizer:
        return self._optimizers[self._locations[name].group]

    @torch.no_grad()
    def step(self, rate: float, gradient_scale: float = 1.0) -> None:
        """Update the values. It runs no collective. A parameter without a gradient is neither stepped nor decayed."""
        reached = np.array(self.reached)
        for group, buffer in self._buffers.items():
            if gradient_scale != 1:
                buffer.gradients.mul_(gradient_scale)
            if buffer.optimizer_gradients is not buffer.gradients:
                buffer.optimizer_gradients.copy_(buffer.gradients)
            self._optimizers[group].step(rate, reached[self._leaves_of[group]])
        self._copies_are_stale, self._values_are_partial = True, self._plan.shard_optimizer
