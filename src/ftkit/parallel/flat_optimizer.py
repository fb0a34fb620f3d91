"""torch's AdamW and SGD kernels on a flat buffer.

Both treat each element alone, so neighbouring parameters with the same rate and the same number of steps behind them
are stepped as one tensor. Usually that is the whole buffer, in one kernel.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from ftkit.config.schema import OptimizerConfig
from ftkit.parallel.flat_buffer import FlatBuffer, Segment

_MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "sgd": ()}


class FlatOptimizer:
    """AdamW or SGD for the parameters of one flat buffer.

    `segments` are in the buffer's order, and `ratios` multiply some of their learning rates, as LoRA+ asks. `kernel` is
    `fused`, `foreach` or `loop`. If `sharded`, this rank updates only its own rows and holds only their state, as in
    ZeRO-1.
    """

    def __init__(
        self,
        buffer: FlatBuffer,
        segments: Mapping[str, Segment],
        config: OptimizerConfig,
        kernel: str,
        ratios: Mapping[str, float],
        sharded: bool,
    ) -> None:
        self._buffer, self._config, self._kernel, self._segments = buffer, config, kernel, segments
        self._ratios = np.array([ratios.get(name, 1.0) for name in segments])
        self._numbers = {name: number for number, name in enumerate(segments)}
        self.rows = {name: buffer.own_rows(each) if sharded else each.all_rows for name, each in segments.items()}
        self._ranges = [each.range_of(self.rows[name]) for name, each in segments.items()]
        self._filled = np.flatnonzero([len(each) for each in self._ranges])  # those of which this rank steps a part
        filled = [self._ranges[number] for number in self._filled] or [range(0)]
        self.stepped = slice(filled[0].start, filled[-1].stop)  # of the buffer
        self.moments = {kind: torch.zeros_like(buffer.values[self.stepped]) for kind in _MOMENTS[config.name]}
        self._steps = np.zeros(len(segments), np.float32)  # a parameter without a gradient sits a step out

    def has_state(self, name: str) -> bool:
        return bool(self.moments and self._steps[self._numbers[name]])

    def state_of(self, name: str) -> dict[str, Tensor]:
        """Return views of a parameter's state, under torch's names: its `step`, and the moments of its `rows`."""
        number, rows = self._numbers[name], self.rows[name]
        shape = (rows.stop - rows.start, *self._segments[name].shape[1:])
        part = self._within_state(self._ranges[number]) if self._ranges[number] else slice(0, 0)
        moments = {kind: flat[part].view(shape) for kind, flat in self.moments.items()}
        return {"step": torch.from_numpy(self._steps)[number], **moments}

    def step(self, rate: float, has_gradient: np.ndarray) -> None:
        """Update the parameters that have a gradient, at the learning rate `rate`. `has_gradient` is [parameters]."""
        # A run of neighbours ends wherever one of these three changes.
        traits = np.stack([has_gradient, self._ratios, self._steps])[:, self._filled]
        edges = np.flatnonzero(np.diff(traits, prepend=-1, append=-1).any(0)).tolist()
        runs: dict[float, list[tuple[range, float]]] = defaultdict(list)
        for first, following in itertools.pairwise(edges):
            is_active, ratio, steps = traits[:, first].tolist()
            start, stop = self._ranges[self._filled[first]].start, self._ranges[self._filled[following - 1]].stop
            if is_active:
                runs[ratio].append((range(start, stop), steps))
        for ratio, same_rate in runs.items():
            self._update(same_rate, rate * ratio)
        self._steps += has_gradient

    def _update(self, runs: list[tuple[range, float]], rate: float) -> None:
        """Call torch's kernel on some ranges of the buffer, each given with the number of steps that it has taken."""
        config, buffer, fused = self._config, self._buffer, self._kernel == "fused"
        values, gradients = (
            [flat[run.start : run.stop] for run, _ in runs] for flat in (buffer.values, buffer.optimizer_gradients)
        )
        options = {"lr": rate, "weight_decay": config.weight_decay, "maximize": False}
        options |= {"fused": fused, "foreach": self._kernel == "foreach"}
        if config.name == "sgd":
            sgd(values, gradients, [None] * len(runs), momentum=0, dampening=0, nesterov=False, **options)  # type: ignore[arg-type]
            return
        first, second = ([flat[self._within_state(run)] for run, _ in runs] for flat in self.moments.values())
        # The fused kernel counts on the device, and the others on the host.
        steps = [torch.full((), count, device=buffer.values.device if fused else "cpu") for _, count in runs]
        options |= {"beta1": config.betas[0], "beta2": config.betas[1], "eps": config.eps, "amsgrad": False}
        adamw(values, gradients, first, second, [], steps, **options)  # type: ignore[arg-type]

    def _within_state(self, part: range) -> slice:
        return slice(part.start - self.stepped.start, part.stop - self.stepped.start)
