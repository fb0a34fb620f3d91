"""A flat float32 buffer of trainable parameters and their gradients, like one of DDP's buckets."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_NORM_ROW = 1024  # a CPU adds up the squares of a longer vector too inexactly


class Segment(NamedTuple):
    """A contiguous tensor within a flat buffer."""

    start: int
    shape: torch.Size

    @property
    def stop(self) -> int:
        return self.start + self.shape.numel()

    @property
    def all_rows(self) -> slice:
        """The slice of all its rows. A scalar counts as one row."""
        return slice(0, self.shape[0] if self.shape else 1)

    def range_of(self, rows: slice) -> range:
        """Return where some of its rows lie in the buffer."""
        width = self.shape[1:].numel()
        return range(self.start + rows.start * width, self.start + rows.stop * width)

    def of(self, flat: Tensor) -> Tensor:
        """Return this segment of a flat tensor, as a view in its own shape."""
        return flat[self.start : self.stop].view(self.shape)


class Link(NamedTuple):
    """Ties a segment to its compute copy: the leaf tensor in the run's dtype that autograd differentiates."""

    segment: Segment
    leaf: int  # the index of the compute copy
    corner: tuple[int, int] | None = None  # the segment's first row and column there; None if it is all of it


class FlatBuffer:
    """The float32 values and gradients of some parameters. `group` is the ranks that hold the same ones."""

    def __init__(
        self,
        links: Sequence[Link],
        leaves: Sequence[Tensor],
        group: dist.ProcessGroup,
        device: torch.device,
        offload: bool,
    ) -> None:
        self.links, self.leaves, self.group, self.device = links, leaves, group, device
        self.size = math.ceil(links[-1].segment.stop / _NORM_ROW) * _NORM_ROW
        self.values = torch.zeros(self.size, device="cpu" if offload else device)
        self._copies = [_block_of(leaves[link.leaf].detach(), link) for link in links]
        self._value_views = self.views(self.values)
        # A `foreach` operation is one kernel only on contiguous tensors of one dtype, so links go in such batches.
        self._batches: dict[object, list[int]] = defaultdict(list)
        for number, link in enumerate(links):
            self._batches[link.corner is None, leaves[link.leaf].dtype].append(number)

    def views(self, flat: Tensor) -> list[Tensor]:
        return [link.segment.of(flat) for link in self.links]

    @functools.cached_property
    def gradients(self) -> Tensor:
        """The flat gradients, on the device. A model that is only evaluated never allocates them."""
        return torch.zeros(self.size, device=self.device)

    @functools.cached_property
    def optimizer_gradients(self) -> Tensor:
        """The gradients where the values are: `gradients` itself, unless the values are offloaded."""
        return self.gradients if self.values.device == self.device else torch.zeros_like(self.values)

    @functools.cached_property
    def _gradient_views(self) -> list[Tensor]:
        return self.views(self.gradients)

    def cast(self, flat: Tensor) -> None:
        """Fill the compute copies from `values`, or from another buffer with the same layout."""
        is_on_device = flat is self.values and flat.device == self.device
        sources = self._value_views if is_on_device else self.views(flat.to(self.device))
        for batch in self._batches.values():
            torch._foreach_copy_([self._copies[number] for number in batch], [sources[number] for number in batch])

    def accumulate(self, grads: Sequence[Tensor | None], reached: Sequence[bool]) -> None:
        """Add one backward pass's gradients to the flat ones. Both arguments have an entry for each leaf.

        A leaf that is not yet `reached` has had no gradient in this step, so its old one is overwritten.
        """
        totals = self._gradient_views
        for batch in self._batches.values():
            first: tuple[list[Tensor], list[Tensor]] = ([], [])
            further: tuple[list[Tensor], list[Tensor]] = ([], [])
            for number in batch:
                link = self.links[number]
                if (grad := grads[link.leaf]) is not None:
                    targets, sources = further if reached[link.leaf] else first
                    targets.append(totals[number])
                    sources.append(_block_of(grad, link))
            if first[0]:
                torch._foreach_copy_(*first)
            if further[0]:
                torch._foreach_add_(*further)

    def all_reduce(self, reached: Sequence[bool]) -> None:
        """Sum the gradients over the group, in one collective. Leaves that this rank never `reached` count as zero."""
        views = zip(self.links, self._gradient_views, strict=True)
        if stale := [total for link, total in views if not reached[link.leaf]]:
            torch._foreach_zero_(stale)
        if self.group.size() > 1:
            dist.all_reduce(self.gradients, group=self.group)

    def squared_norm_share(self) -> Tensor:
        """Return this rank's share of the squared gradient norm. Call it after `all_reduce`.

        The shares of the group's ranks add up to the whole.
        """
        rows = torch.linalg.vector_norm(self.gradients.view(-1, _NORM_ROW), dim=1)
        return rows.square().sum() / self.group.size()

    def own_rows(self, segment: Segment) -> slice:
        """Return this rank's rows of a parameter, when the buffer is sharded evenly over the group."""
        rows, width = segment.all_rows.stop, max(1, segment.shape[1:].numel())
        bounds = (self.size * rank // self.group.size() for rank in (self.group.rank(), self.group.rank() + 1))
        return slice(*(min(rows, max(0, -((segment.start - bound) // width))) for bound in bounds))

    def share_updated_values(self, own: slice) -> None:
        """Give every rank the values that each has updated, which are its `own` range. It overwrites the gradients.

        The ranges differ in size, so this all-gather is an all-reduce of buffers that are zero elsewhere.
        """
        self.gradients.zero_()[own].copy_(self.values[own])
        dist.all_reduce(self.gradients, group=self.group)
        self.values.copy_(self.gradients)


def _block_of(matrix: Tensor, link: Link) -> Tensor:
    """Return the view of a compute copy, or of its gradient, that belongs to the link's segment."""
    if link.corner is None:
        return matrix
    (row, column), strides = link.corner, matrix.stride()
    offset = matrix.storage_offset() + row * strides[0] + column * strides[1]
    return matrix.as_strided(link.segment.shape, strides, offset)
