"""Finding tokens that a base model never learned, from a few rows of its embeddings and without loading the model.

Many base models have a chat template whose tokens never occurred in pre-training. Their rows in the output head are
then nearly equal, so no hidden state can make one of them likelier than the others, and no adapter can teach the model
to stop.
"""

import json
import math
from collections.abc import Collection, Sequence
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from ftkit.config.schema import ModelConfig
from ftkit.errors import UserError
from ftkit.runtime.hub import MissingFile, Repository, model_folder

# In SmolLM2-135M, the chat tokens are 2% from their nearest rows in the base model, and 13% in the instruct model.
_ALIKE = 0.05
_COMPARED, _ORDINARY, _PADDING = 256, 32, 8  # how many rows of other added tokens, of words, and at the table's end
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_LARGEST_HEADER = 100_000_000  # safetensors' own limit


class StoredTable:
    """A [vocabulary, hidden_size] weight in a model's safetensors files, on this machine or still on the hub."""

    def __init__(self, model: ModelConfig, file: str, start: int, shape: Sequence[int], dtype: torch.dtype) -> None:
        self._model, self._file, self._start, self._dtype = model, file, start, dtype
        self.size, self._width = shape

    @classmethod
    def find(cls, model: ModelConfig, module: str) -> "StoredTable | None":
        """Find the weight of the module at a path. It returns None if the files lack it, as for a tied head."""
        ending = f".{module.rpartition('.')[2]}.weight"  # files and models differ in the prefixes of their names
        file, index = "model.safetensors", model_folder(model) / "model.safetensors.index.json"
        try:
            if index.is_file() and not (index.parent / file).is_file():
                files = json.loads(index.read_bytes())["weight_map"]
                file = next(own for name, own in files.items() if f".{name}".endswith(ending))
            length = int.from_bytes(_read(model, file, 0, 8), "little")
            header = json.loads(_read(model, file, 8, min(length, _LARGEST_HEADER)))
            entry = next(own for name, own in header.items() if f".{name}".endswith(ending))
            return cls(model, file, 8 + length + entry["data_offsets"][0], entry["shape"], _DTYPES[entry["dtype"]])
        except (StopIteration, OSError, ValueError, KeyError):  # loading the weights says what is wrong with them
            return None

    def rows(self, ids: Sequence[int]) -> Tensor:
        """Read [len(ids), hidden_size] in float32, with one read for each run of consecutive ids."""
        row_bytes, content = self._width * self._dtype.itemsize, bytearray()
        for _, run in groupby(enumerate(ids), key=lambda pair: pair[1] - pair[0]):
            own = [token for _, token in run]
            content += _read(self._model, self._file, self._start + own[0] * row_bytes, len(own) * row_bytes)
        if len(content) != len(ids) * row_bytes:
            raise UserError(f"{self._file} of model.path={self._model.path} is cut short. Download or copy it again.")
        return torch.frombuffer(content, dtype=self._dtype).view(len(ids), self._width).float()

    def untrained(self, tokens: Collection[int], added: Collection[int]) -> set[int]:
        """Return the `tokens` whose row nearly equals that of another `added` token, or one that pads the table."""
        wanted = sorted(token for token in tokens if token < self.size)
        if not wanted:
            return set()
        others = sorted((token for token in added if token < self.size), key=lambda token: abs(token - wanted[0]))
        ids = sorted({*wanted, *others[:_COMPARED], *range(self.size)[-_PADDING:]})
        rows, ordinary = self.rows(ids), self.rows(range(self.size)[self.size // 2 :][:_ORDINARY])
        typical = float(torch.pdist(ordinary).median())
        found = set()
        for token in wanted:
            own = rows[ids.index(token)]
            distances = (rows - own).norm(dim=1)
            distances[ids.index(token)] = math.inf
            # A small row can still be told from other small ones, since a norm follows the embeddings.
            if distances.min() <= _ALIKE * own.norm().clamp(typical / 1000, typical):
                found.add(token)
        return found


def _read(model: ModelConfig, file: str, start: int, size: int) -> bytes:
    """Read a range of bytes from one of the model's files, on the hub if it is not on this machine."""
    folder = model_folder(model)
    path = folder / file
    if not path.is_file() and not Path(model.path).expanduser().is_dir():
        try:  # a snapshot's folder is named after its commit
            return Repository("model", model.path, model.revision).read_range(folder.name, file, start, size)
        except MissingFile as error:
            raise FileNotFoundError(file) from error
    with path.open("rb") as content:
        content.seek(start)
        return content.read(size)
