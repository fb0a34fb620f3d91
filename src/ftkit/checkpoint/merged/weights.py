"""The adapted model's weights. Each is worked out from the base model's files as it is read."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ftkit.adapters.nf4 import round_trip, whole_blocks
from ftkit.adapters.quantisation.formats import require_bitsandbytes
from ftkit.adapters.quantisation.layers import quantised_names
from ftkit.checkpoint.merged.adaptation import Adaptation
from ftkit.checkpoint.merged.change import row_runs
from ftkit.checkpoint.stored_weights import StoredWeights, read_resized
from ftkit.config.schema import ModelConfig
from ftkit.errors import UserError
from ftkit.models.skeleton import build_skeleton
from ftkit.runtime.hub import model_folder
from ftkit.runtime.shards import Box


class MergedWeights:
    """The base model's tensors with the adapter's changes, by their names in the model. It serves as `Weights`."""

    def __init__(self, adaptation: Adaptation, model: ModelConfig) -> None:
        self.adaptation = adaptation
        self.rounded_to_nf4 = frozenset(quantised_names(adaptation.base.candidates) if model.quantization else ())
        if self.rounded_to_nf4:
            require_bitsandbytes()
        self.stored = StoredWeights(model_folder(model, weights=True), adaptation.base)
        skeleton = build_skeleton(adaptation.adapted.model_class, adaptation.adapted.config, torch.float32)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in skeleton.state_dict().items()}
        for name in (*adaptation.changes, *dict(skeleton.named_parameters())):
            if name not in self:
                raise UserError(f"The files in {self.stored.folder} have no {name}. They are incomplete.")

    def __contains__(self, name: str) -> bool:
        change = self.adaptation.changes.get(name)
        return self.source(name) in self.stored or (change is not None and change.whole is not None)

    def source(self, name: str) -> str:
        """Return the name under which the files hold a tensor. Tied weights are stored once, under either name."""
        return next((each for each in (name, *self.adaptation.aliases.get(name, ())) if each in self.stored), name)

    def differs(self, name: str) -> bool:
        """Return whether a tensor has other values or another shape than in the base model's files."""
        changed = name in self.adaptation.changes or name in self.rounded_to_nf4
        return changed or self.shapes[name] != self.stored.shapes[name]

    def read(self, name: str, box: Box) -> Tensor:
        """Return `tensor[box]`, in float32 if it `differs` or is stored quantised, and otherwise as it is stored."""
        if not self.differs(name):
            return self.stored.read(self.source(name), box or (slice(None),) * len(self.shapes[name]))
        shape, change = self.shapes[name], self.adaptation.changes.get(name)
        if not shape and change is not None and change.whole is not None:
            return change.whole
        rows = slice(*(box[0] if box else slice(None)).indices(shape[0])[:2])
        values = self._base(name, rows) if change is None else change.rows(rows, partial(self._base, name), shape)
        return values[(slice(None), *box[1:])]

    def rounded(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return a whole tensor in `dtype`, without ever holding all of it in float32."""
        if not self.shapes[name]:
            return self.read(name, ()).to(dtype)
        result = torch.empty(self.shapes[name], dtype=dtype)
        for rows in row_runs(self.shapes[name]):
            result[rows] = self.rounded_rows(name, dtype, rows)
        return result

    def pieces(self, name: str, dtype: torch.dtype) -> Iterator[Tensor]:
        """Yield a tensor in `dtype`, a run of rows or one expert at a time."""
        if not self.shapes[name]:
            return iter([self.rounded(name, dtype)])
        return (self.rounded_rows(name, dtype, rows) for rows in row_runs(self.shapes[name]))

    def rounded_rows(self, name: str, dtype: torch.dtype, rows: slice) -> Tensor:
        values = self.read(name, (rows,)).to(dtype)
        if name in self.adaptation.changes and not values.isfinite().all():
            raise UserError(f"With the adapter, {name} is not finite in {dtype}. Try model.dtype=float32.")
        return values

    def rounding(self, dtype_for: Callable[[str], torch.dtype]) -> float:
        """Return the norm of the error from rounding each changed tensor, over the norm of the adapter's update.

        Low-rank updates are measured apart from tensors that were trained directly, and the worse figure counts. A new
        token's row moves so far that it would hide the loss of all else.
        """
        errors: dict[bool, float] = defaultdict(float)
        updates: dict[bool, float] = defaultdict(float)
        for name, change in self.adaptation.changes.items():
            if (dtype := dtype_for(name)) == torch.float32 or not self.shapes[name] or not dtype.is_floating_point:
                continue
            for rows in row_runs(self.shapes[name]):
                exact = self.read(name, (rows,)).float()
                start = self._base(name, rows) if self.source(name) in self.stored else 0
                errors[change.left is not None] += float((exact - exact.to(dtype)).square_().sum())
                updates[change.left is not None] += float((exact - start).square_().sum())
        return max((math.sqrt(errors[kind] / update) for kind, update in updates.items() if update), default=0.0)

    def _base(self, name: str, rows: slice) -> Tensor:
        """Return some rows of the weight that the adapter was trained on."""
        source = self.source(name)
        if name in self.rounded_to_nf4:
            # A block of four-bit weights may run from one row into the next, but not into the next expert.
            unit = rows if len(self.shapes[name]) == 3 else whole_blocks(rows, self.shapes[name][1])
            values = round_trip(self.stored.read(source, (unit,)), torch.float32)
            return values[rows.start - unit.start : rows.stop - unit.start]
        return read_resized(partial(self.stored.read, source), self.stored.shapes[name], self.shapes[name][0], (rows,))
