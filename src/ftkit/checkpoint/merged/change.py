"""What an adapter does to one tensor of its base model, worked out a few rows at a time."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_ELEMENTS = 2**20  # at a time, or one row if that is more

Rows = Callable[[slice], Tensor]


def row_runs(shape: tuple[int, ...]) -> Iterator[slice]:
    step = max(1, _ELEMENTS // math.prod(shape[1:]))
    return (slice(first, min(first + step, shape[0])) for first in range(0, shape[0], step))


@dataclass(eq=False)
class Change:
    """The change to one tensor. Its parts apply in this order, and are laid out as the model's tensor is."""

    whole: Tensor | None = None  # takes the place of the base model's values
    shift: Tensor | None = None
    left: Tensor | None = None  # `scale * left @ right` is added; fused experts have a pair each
    right: Tensor | None = None
    scale: float = 1.0
    row_norms: Tensor | None = None  # DoRA, where a row is an output
    column_norms: Tensor | None = None  # DoRA, where a column is
    token_ids: Tensor | None = None
    token_rows: Tensor | None = None
    _column_factors: Tensor | None = dataclasses.field(default=None, init=False)

    def rows(self, wanted: slice, base: Rows, shape: tuple[int, ...]) -> Tensor:
        """Return some rows of the changed tensor, in float32. `wanted` has a start and a stop."""
        values = self._added(wanted, base)
        if self.row_norms is not None:
            factors = self.row_norms.flatten()[wanted].float() / values.flatten(1).norm(dim=1)
            values = (values.flatten(1) * factors[:, None]).reshape(values.shape)
        if self.column_norms is not None:
            if self._column_factors is None:
                squares = torch.stack([self._added(run, base).square().sum(0) for run in row_runs(shape)]).sum(0)
                self._column_factors = self.column_norms.float() / squares.sqrt()
            values = values * self._column_factors
        if self.token_ids is not None and self.token_rows is not None:
            here = (self.token_ids >= wanted.start) & (self.token_ids < wanted.stop)
            values = values.index_copy(0, self.token_ids[here] - wanted.start, self.token_rows[here].float())
        return values

    def _added(self, wanted: slice, base: Rows) -> Tensor:
        """Return some rows with all that is added to them, before DoRA's scaling."""
        values = (base(wanted) if self.whole is None else self.whole[wanted]).float()
        if self.shift is not None:
            values = values + self.shift[wanted]
        if self.left is not None and self.right is not None:
            right = self.right[wanted] if self.right.ndim == 3 else self.right
            values = (self.left[wanted].float() @ right.float()).reshape(values.shape).mul_(self.scale).add_(values)
        return values

    def equals(self, other: "Change") -> bool:
        """Whether two changes have equal parts."""
        pairs = (
            (getattr(self, each.name), getattr(other, each.name)) for each in dataclasses.fields(self) if each.init
        )
        return all(
            torch.equal(ours, theirs)
            if isinstance(ours, Tensor) and isinstance(theirs, Tensor)
            else _same(ours, theirs)
            for ours, theirs in pairs
        )


def _same(ours: object, theirs: object) -> bool:
    return type(ours) is type(theirs) and ours == theirs
