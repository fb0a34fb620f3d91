"""Replaying decode steps as CUDA graphs. A step launches a thousand small kernels, and is otherwise bound by Python."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ftkit.runtime import log


class DecodeGraphs:
    """Runs a step of each shape once as it is, which warms it up, then captures it, and from then on replays it."""

    def __init__(self) -> None:
        self.failed = False
        self.clear()

    def clear(self) -> None:
        """Forget all graphs, because tensors that they read have been replaced."""
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, tuple[Any, Tensor, Tensor]] = {}  # each with its input and its output

    def run(self, shape: Hashable, step: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Return `step(inputs)`. The result is valid until the next call."""
        if shape in self._seen and shape not in self._graphs and not self.failed:
            other = next(iter(self._graphs.values()), (None,))[0]
            try:
                graph, output = _capture(step, fixed := inputs.clone(), other)
                self._graphs[shape] = (graph, fixed, output)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:  # such as a model whose own code waits for the device
                log.warn(f"Generating without CUDA graphs, which is slower. The capture failed: {error}")
                self.failed = True
        self._seen.add(shape)
        if shape not in self._graphs:
            return step(inputs)
        graph, fixed, output = self._graphs[shape]
        fixed.copy_(inputs)
        graph.replay()
        return output


def _capture(step: Callable[[Tensor], Tensor], inputs: Tensor, other: Any) -> tuple[Any, Tensor]:
    """Record `step(inputs)` without running it. It shares its scratch memory with the graph `other`."""
    graph = torch.cuda.CUDAGraph()
    # Only this thread is restricted: another may be writing a checkpoint.
    with torch.cuda.graph(graph, pool=other and other.pool(), capture_error_mode="thread_local"):
        return graph, step(inputs)
