"""`Engine`: deals requests to the copies of the model, keeps ranks that share weights in step, and gathers answers."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ftkit.data.batching.packing import Packing, pack
from ftkit.data.images.image import PackedImages
from ftkit.generation.batching import generate_batched
from ftkit.generation.cuda_graphs import DecodeGraphs
from ftkit.generation.plain import generate_plain
from ftkit.generation.requests import Completion, Generation, Request, SamplingOptions
from ftkit.kernels.attention.sdpa import without_cudnn
from ftkit.parallel.network import ParallelNetwork
from ftkit.runtime.world import World


class Engine:
    """Generates with a network's current adapter. Every rank calls `generate` with the same requests.

    Each TP group answers a share of them. CP ranks hold the same weights, so here they are data-parallel ranks.
    """

    def __init__(self, network: ParallelNetwork, world: World) -> None:
        self._network, self._world, self._plan = network, world, network.plan.generation
        self._graphs = DecodeGraphs() if self._plan.cuda_graphs else None

    @torch.no_grad()
    def generate(
        self,
        requests: Sequence[Request],
        options: SamplingOptions | None = None,
        batch_size: int | None = None,
        progress: Callable[[float], None] | None = None,
    ) -> list[Completion]:
        """Return a completion for each request, in order, on every rank. The default `options` are greedy.

        `batch_size` is the most sequences that a rank decodes at a time. `progress` gets the share of this rank's
        requests that is done, before each forward pass.
        """
        network, was_training = self._network, self._network.training
        own = {index: Generation(requests[index]) for index in self._own_share(requests)}
        generations = list(own.values())
        blank = next((PackedImages(each.images[0].processor) for each in requests if each.images), None)

        def before_pass(has_images: bool) -> None:
            if progress is not None:
                progress(sum(each.is_over for each in generations) / len(generations))
            self._keep_in_step(blank, is_busy=True, has_images=has_images)

        job = (network, generations, options or SamplingOptions(), batch_size or self._plan.batch_size, before_pass)
        network.eval().trainable.refresh()
        try:
            # Compiled blocks would need a graph for each new number of rows.
            with torch.compiler.set_stance("force_eager"), without_cudnn(network.device):
                generate_plain(*job) if network.fast is None else generate_batched(*job, self._graphs)
                self._keep_in_step(blank, is_busy=False, has_images=False)
        finally:
            network.train(was_training)
            if self._graphs is not None:
                self._graphs.clear()

        found: list[tuple[int, Any]] = [
            (index, (each.answer, each.finished, each.log_probs, each.entropies)) for index, each in own.items()
        ]
        everyones = itertools.chain.from_iterable(self._world.all_gather([] if network.tp.rank else found))
        return [Completion(*fields) for _, fields in sorted(everyones)]

    def _own_share(self, requests: Sequence[Request]) -> list[int]:
        """Deal the requests by their length. Samples of one prompt stay together, unless a copy would be left idle."""
        copies, copy = (each // self._network.tp.size for each in (self._world.size, self._world.rank))
        order = sorted(range(len(requests)), key=lambda index: (len(requests[index].prompt), requests[index].prompt))
        groups = [list(members) for _, members in itertools.groupby(order, key=lambda index: requests[index].prompt)]
        if len(groups) < copies:
            # Rounded up, so that a single request goes to rank 0, which shows it as it grows.
            return order[math.ceil(len(order) * copy / copies) : math.ceil(len(order) * (copy + 1) / copies)]
        return [index for group in groups[copy::copies] for index in group]

    def _keep_in_step(self, blank: PackedImages | None, is_busy: bool, has_images: bool) -> None:
        """Run empty passes for as long as other ranks need this one's weights for a pass that it does not make itself.

        It returns when this rank's own next pass matches the others', or, if it has none, when all are done.
        """
        self._world.monitor.check()
        while self._plan.in_step:
            anyone_busy, any_images = map(any, zip(*self._world.all_gather((is_busy, has_images)), strict=True))
            if not anyone_busy or (is_busy and has_images == any_images):
                return
            empty = pack({}, Packing(0, multiple=self._network.tp.size))
            self._network.idle(dataclasses.replace(empty, images=blank if any_images else None))
