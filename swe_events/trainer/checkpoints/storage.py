"""The storage that `torch.distributed.checkpoint` writes to and reads from: safetensors parts, in memory.

A part is one file of a checkpoint. It holds one rank's rows of some of the tensors.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    LoadPlan,
    LoadPlanner,
    Metadata,
    SavePlan,
    SavePlanner,
    StorageReader,
    StorageWriter,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.futures import Future

from swe_events.models.stored import DTYPE_NAMES
from swe_events.runs.checkpoint_index import Checkpoint, CheckpointPart
from swe_events.weights.tensor_file import header_for
from swe_events.weights.tensors import TensorSpec

_PART_BYTES = 64 << 20

RawPart = tuple[dict[str, tuple[int, int]], bytes]
"""A part before it has a checksum: the range of rows that it holds of each tensor, and its safetensors bytes."""
ReadParts = Callable[[list[CheckpointPart]], Iterator[tuple[CheckpointPart, bytes]]]
"""Yields each of the given parts with its bytes, in any order."""


class _Stateless:
    """No-op versions of the `StorageWriter` and `StorageReader` methods that we do not need."""

    def _nothing(self, *_: Any, **__: Any) -> None:
        pass

    def _unchanged(self, plan: Any) -> Any:
        return plan

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False

    reset = set_up_storage_writer = set_up_storage_reader = finish = _nothing
    prepare_local_plan = prepare_global_plan = _unchanged


class PartWriter(_Stateless, StorageWriter):
    """Collects this rank's tensors in `parts`, starting a new part once one has reached `_PART_BYTES`."""

    def __init__(self) -> None:
        self.parts: list[RawPart] = []

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[Any]:
        """Serialise the tensors that `plan` lists into `parts`, skipping empty shards."""
        tensors: dict[str, Tensor] = {}
        rows: dict[str, tuple[int, int]] = {}
        size = 0
        for item in plan.items:
            tensor = planner.resolve_data(item)
            name = item.index.fqn
            assert isinstance(tensor, Tensor)
            if tensor.numel():
                first = item.index.offset[0] if item.index.offset else 0
                tensors[name] = tensor.cpu()
                rows[name] = (first, first + len(torch.atleast_1d(tensor)))
                size += tensor.nbytes
            if tensors and (size >= _PART_BYTES or item is plan.items[-1]):
                self.parts.append((rows, _as_file(tensors)))
                tensors = {}
                rows = {}
                size = 0
        return _done([])


class PartReader(_Stateless, StorageReader):
    """Fills this rank's tensors from a checkpoint, reading only the parts that hold their rows."""

    def __init__(self, checkpoint: Checkpoint, read_parts: ReadParts) -> None:
        self._read_parts = read_parts
        self._shapes = checkpoint.shapes
        self._parts_by_tensor: defaultdict[str, list[CheckpointPart]] = defaultdict(list)
        for part in checkpoint.parts:
            for name in part.rows:
                self._parts_by_tensor[name].append(part)

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        """Describe every saved tensor to torch: its shape, and how its rows are split among the parts."""
        return Metadata({name: self._describe(name, torch.Size(shape)) for name, shape in self._shapes.items()})

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        """Copy the regions that `plan` asks for into this rank's tensors, reading each needed part once."""
        parts = {}
        reads = defaultdict(list)
        for item in plan.items:
            part = self._parts_by_tensor[item.storage_index.fqn][item.storage_index.index or 0]
            parts[part.key] = part
            reads[part.key].append(item)
        for part, data in self._read_parts(list(parts.values())):
            tensors = safetensors.torch.load(data)
            for item in reads[part.key]:
                ranges = zip(item.storage_offsets, item.lengths, strict=True)
                region = tuple(slice(first, first + count) for first, count in ranges)
                values = tensors[item.storage_index.fqn][region]
                target = planner.resolve_tensor(item).detach()
                target.copy_(values)
                planner.commit_tensor(item, target)
        return _done(None)

    def _describe(self, name: str, shape: torch.Size) -> TensorStorageMetadata:
        """Tell torch which rows of a tensor each part holds."""
        chunks = []
        for part in self._parts_by_tensor[name]:
            first, stop = part.rows[name]
            # Truncate both lists to `len(shape)` entries, so that they are empty for a scalar tensor.
            offsets = torch.Size([first, *[0] * len(shape)][: len(shape)])
            sizes = torch.Size([stop - first, *shape[1:]][: len(shape)])
            chunks.append(ChunkStorageMetadata(offsets, sizes))
        return TensorStorageMetadata(TensorProperties(torch.float32), shape, chunks)


def _as_file(tensors: dict[str, Tensor]) -> bytes:
    """Serialise as safetensors. Training waits for this, so copy the data once, not three times as the library does."""
    specs = [
        TensorSpec(name=name, dtype=DTYPE_NAMES[tensor.dtype], shape=tensor.shape) for name, tensor in tensors.items()
    ]
    bits = (tensor.detach().reshape(-1).view(torch.uint8).numpy().data for tensor in tensors.values())
    return b"".join([header_for(specs), *bits])


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
