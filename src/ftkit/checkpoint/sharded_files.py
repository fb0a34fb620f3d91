"""Sharded tensors in and out of safetensors files, through DCP, which cuts them anew for any layout.

DCP's Hugging Face storage keeps each shard's offsets in the file's own header, so there is no pickled metadata. DCP is
told where each shard lies, because its own reading of a DTensor under both FSDP and TP can be silently wrong.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from ftkit.runtime.shards import local, local_box


class Shard(NamedTuple):
    """One rank's rectangular block of a tensor, and where it lies in the whole."""

    values: Tensor
    offsets: torch.Size
    whole_shape: torch.Size

    @staticmethod
    def of(tensor: Tensor) -> "Shard":
        """Return this rank's shard of a tensor. It shares the tensor's memory, so call it without gradients."""
        return Shard(local(tensor), torch.Size(axis.start for axis in local_box(tensor)), tensor.shape)

    def rows(self, rows: slice, values: Tensor | None = None) -> "Shard":
        """Return some of its rows, or other `values` in their place. A scalar counts as one row."""
        if not self.whole_shape:
            whole = self.values if values is None else values
            return self._replace(values=whole.view(()) if rows.stop > rows.start else whole.new_empty(0))
        offsets = torch.Size([self.offsets[0] + rows.start, *self.offsets[1:]])
        return Shard(self.values[rows] if values is None else values, offsets, self.whole_shape)

    @property
    def chunk(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(self.offsets, self.values.shape)


def write_shards(folder: Path, shards: Mapping[str, Shard], group: Any) -> None:
    """Write one file for each rank of `group`, from host memory. A shard that several hold is written once."""
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    writer.per_thread_copy_ahead = 0  # or it would use this thread's current GPU, which is GPU 0 on every rank
    try:
        dcp.save({}, storage_writer=writer, planner=_SavePlanner(shards), process_group=group)
    except dcp.CheckpointException as failed:  # every rank gets every rank's error
        raise next(iter(failed.failures.values()))[0] from None


class ShardReader:
    """Reads any blocks of the tensors that `write_shards` wrote, on any layout."""

    def __init__(self, folder: Path) -> None:
        self._reader = dcp.HuggingFaceStorageReader(str(folder))
        metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(metadata, is_coordinator=False)
        self.stored: Mapping[str, Any] = metadata.state_dict_metadata

    def read_into(self, shards: Mapping[str, Shard]) -> None:
        """Raises ValueError unless the files fill each shard exactly."""
        items = []
        for name, shard in shards.items():
            if name not in self.stored or self.stored[name].size != shard.whole_shape:
                raise ValueError(f"{name} is not stored with the shape {list(shard.whole_shape)}")
            if shard.values.numel():
                found = create_read_items_for_chunk_list(name, self.stored[name], [shard.chunk])
                if sum(math.prod(item.lengths) for item in found) != shard.values.numel():
                    raise ValueError(f"a part of {name} is missing, or is stored twice")
                items += found
        self._reader.read_data(LoadPlan(items), _LoadPlanner(shards)).wait()


class _SavePlanner(dcp.DefaultSavePlanner):
    """Tells DCP where each of this rank's shards lies, for writing."""

    def __init__(self, shards: Mapping[str, Shard]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._shards = shards

    def create_local_plan(self) -> SavePlan:
        def item(name: str, shard: Shard) -> WriteItem:
            data = TensorWriteData(shard.chunk, TensorProperties(shard.values.dtype), shard.whole_shape)
            return WriteItem(MetadataIndex(name, shard.offsets), WriteItemType.SHARD, tensor_data=data)

        return SavePlan([item(name, shard) for name, shard in self._shards.items() if shard.values.numel()])

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._shards[index.fqn].values


class _LoadPlanner(dcp.DefaultLoadPlanner):
    """Tells DCP which blocks this rank wants, and where they go."""

    def __init__(self, shards: Mapping[str, Shard]) -> None:
        super().__init__()
        self._shards = shards

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        return self.transform_tensor(read_item, self._shards[read_item.dest_index.fqn].values)
