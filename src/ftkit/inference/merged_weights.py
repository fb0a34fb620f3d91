"""The adapted model's weights. Each is worked out from the base model's files as it is read."""

import math
from functools import partial

import torch
from torch import Tensor

from ftkit.adapters.nf4 import quantised_names, require_bitsandbytes, round_trip
from ftkit.checkpoint.base_weights import AVERAGED_ROWS
from ftkit.checkpoint.stored_weights import StoredWeights
from ftkit.config.schema import ModelConfig
from ftkit.errors import UserError
from ftkit.inference.adaptation import Adaptation
from ftkit.inference.change import row_runs
from ftkit.models.skeleton import build_skeleton
from ftkit.runtime.hub import model_folder
from ftkit.runtime.shards import Box

_SAMPLED = 15  # every so many columns show how much rounding loses


class MergedWeights:
    def __init__(self, adaptation: Adaptation, model: ModelConfig) -> None:
        self.adaptation = adaptation
        self._quantised = frozenset(quantised_names(adaptation.base.candidates) if model.quantization else ())
        if self._quantised:
            require_bitsandbytes()
        self._latest: dict[tuple[str, int, int], Tensor] = {}
        self.stored = StoredWeights(model_folder(model, weights=True), adaptation.base)
        skeleton = build_skeleton(adaptation.adapted.model_class, adaptation.adapted.config, torch.float32)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in skeleton.state_dict().items()}
        self._squared_update = self._squared_rounding = 0.0
        for name in (*adaptation.changes, *dict(skeleton.named_parameters())):
            if name not in self:
                raise UserError(f"The files in {self.stored.folder} have no {name}. They are incomplete.")

    def __contains__(self, name: str) -> bool:
        change = self.adaptation.changes.get(name)
        return self.source(name) in self.stored or (change is not None and change.whole is not None)

    def source(self, name: str) -> str:
        """Tied weights are stored once, under either name."""
        return next((each for each in (name, *self.adaptation.aliases.get(name, ())) if each in self.stored), name)

    def differs(self, name: str) -> bool:
        changed = name in self.adaptation.changes or name in self._quantised
        return changed or self.shapes[name] != self.stored.shapes[name]

    def read(self, name: str, box: Box) -> Tensor:
        if not self.differs(name):
            return self.stored.read(self.source(name), box or (slice(None),) * len(self.shapes[name]))
        shape, change = self.shapes[name], self.adaptation.changes.get(name)
        if not shape and change is not None and change.whole is not None:
            return change.whole
        rows = slice(*(box[0] if box else slice(None)).indices(shape[0])[:2])
        values = self._base(name, rows) if change is None else change.rows(rows, partial(self._base, name), shape)
        return values[(slice(None), *box[1:])]

    def rounded(self, name: str, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
        """Without ever holding all of it in float32."""
        if not self.shapes[name]:
            return self.read(name, ()).to(dtype)
        first, last, _ = rows.indices(self.shapes[name][0])
        result = torch.empty((last - first, *self.shapes[name][1:]), dtype=dtype)
        change = self.adaptation.changes.get(name)
        for run in row_runs(result.shape):
            wanted = slice(first + run.start, first + run.stop)
            result[run] = exact = self.read(name, (wanted,))
            if change is not None and not result[run].isfinite().all():
                raise UserError(f"With the adapter, {name} is not finite in {dtype}. Try model.dtype=float32.")
            if change is not None and change.left is not None and change.whole is None and dtype != torch.float32:
                self._squared_update += _squared_distance(exact, self._base(name, wanted))
                self._squared_rounding += _squared_distance(exact, result[run])
            del exact  # or two experts would be held in float32
        return result

    @property
    def rounding(self) -> float:
        """The norm of what `rounded` has rounded off so far, over the norm of the adapter's update."""
        return math.sqrt(self._squared_rounding / self._squared_update) if self._squared_update else 0.0

    def _base(self, name: str, rows: slice) -> Tensor:
        source, length = self.source(name), self.stored.shapes[name][0]
        if name in self._quantised:
            # A block of four-bit weights may run from one row into the next, but not into the next expert.
            unit = rows if len(self.shapes[name]) == 3 else slice(0, length)
            if (key := (name, unit.start, unit.stop)) not in self._latest:
                self._latest = {key: round_trip(self.stored.read(source, (unit,)), torch.float32)}
            return self._latest[key][rows.start - unit.start : rows.stop - unit.start]
        if rows.stop <= length:
            return self.stored.read(source, (rows,))
        # As in training, a new token starts from an average row, and has the mean bias.
        averaged = length if len(self.shapes[name]) == 1 else min(length, AVERAGED_ROWS)
        average = self.stored.read(source, (slice(0, averaged),)).float().mean(0, keepdim=True)
        new = average.expand(rows.stop - max(rows.start, length), *average.shape[1:])
        return torch.cat([self._base(name, slice(rows.start, length)).float(), new]) if rows.start < length else new


def _squared_distance(one: Tensor, other: Tensor) -> float:
    return float((one[..., ::_SAMPLED] - other[..., ::_SAMPLED]).square().sum())
